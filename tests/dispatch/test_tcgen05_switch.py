"""Which kernels the ops ask for on a made-up B200, whose tensors have no data."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.gpu_checks import make_up_gpus
from tests.ops.probes import Calls

GPU = torch.device("cuda", 0)
OWN, MMA = 0, 80


@pytest.fixture
def card(k, monkeypatch):
    card = SimpleNamespace(name="B200", major=10, minor=0, uuid="first")
    make_up_gpus(k, monkeypatch, card)
    return card


def archs(k):
    """What the gemms, and what attention, give the binding."""
    private = k.ops.gemm
    with FakeTensorMode(), torch.no_grad():
        x, heads = (torch.empty(each, device=GPU, dtype=torch.float16) for each in ((64, 64), (1, 64, 2, 64)))
        with Calls() as calls:
            k.linear(x, x)
            private.linear_kv(x, *(x, None) * 2, None, None)
            private.linear_qkv(x, *(x, None) * 3, None, None)
            private.linear_glu(x, *(x, None) * 2, 1, None, None)
            k.attention(heads, heads, heads)
    *gemms, attention = (args[-1] for op, args in calls.seen if op.namespace != "prim")
    assert len(gemms) == 4
    return {*gemms}, attention


def apply(k, **speeds):
    module = k.diagnostics.result
    outcomes = [module.Outcome(path, "", "passed", seconds=(1, speed)) for path, speed in speeds.items()]
    module.Selftest(module.Origin.of(GPU), {}, tuple(outcomes)).apply()


@pytest.mark.usefixtures("card")
def test_only_a_win_in_selftest_switches_each_kernel_on(k):
    assert archs(k) == ({MMA}, MMA)
    assert not k.dispatch.paths.takes("product", GPU)
    assert not k.dispatch.paths.takes("attention", GPU)
    apply(k, product=1.1, attention=0.9)
    assert archs(k) == ({OWN}, MMA)
    apply(k, attention=1.1)
    assert archs(k) == ({MMA}, OWN)


@pytest.mark.usefixtures("card")
def test_the_probes_run_the_new_kernels(k):
    with k.dispatch.paths.force(*k.dispatch.paths.PROVEN_ON):
        assert archs(k) == ({OWN}, OWN)


@pytest.mark.parametrize("major", [8, 9, 12])
def test_other_cards_keep_their_own_kernels_whatever_the_choice(k, card, major):
    card.major = major
    apply(k, product=0.5, attention=0.5)
    assert archs(k) == ({OWN}, OWN)
