"""The training benchmarks, at their tiny sizes."""

import pytest
import torch

from benchmarks import backward
from benchmarks.case import Setting

CASES = {case.name: case for case in backward.cases()}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_both_passes_are_timed_beside_a_peer_and_a_copy(k, name):
    result = CASES[name].prepare(Setting(k, "cpu"))()
    assert set(result.seconds) == {"ours", "inductor", "eager", "copy"}


@torch.no_grad()
def test_a_wrong_gradient_is_not_timed(k, monkeypatch):
    monkeypatch.setattr(k.ops.activations, "swiglu_backward", lambda grad, gate, up: (grad, grad))
    with pytest.raises(AssertionError, match="wrong result"):
        CASES["training swiglu 256x4096"].prepare(Setting(k, "cpu"))
