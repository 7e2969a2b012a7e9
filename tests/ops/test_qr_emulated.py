"""The QR kernels and their binding, run on the CPU."""

import pytest
import torch

from benchmarks.qr import unpacked
from tests.emulator import Emulated
from tests.gpu_checks import assert_same
from tests.ops.qr_gates import (
    FAMILIES,
    HARDEST,
    KERNEL_PATHS,
    LAYOUTS,
    assert_empty,
    assert_factors,
    assert_gates,
    assert_isolated,
    mixed_batch,
)

SOURCES = ("plan.cpp", "factor.cpp", "fill.cu", "small.cu", "tall_panel.cu", "sm75.cu", "sm80.cu", "sm90.cu")
QR = Emulated(["geqrf", "qr"], ["torch-ext/bindings/qr.cpp", *(f"kernel_src/qr/{each}" for each in SOURCES)])


@pytest.mark.parametrize("name", KERNEL_PATHS)
def test_each_path_meets_the_gates_and_gives_the_same_bits_in_both_thread_orders(k, name):
    arch, m, n = KERNEL_PATHS[name]
    a = mixed_batch(m, n, FAMILIES if m * n < 3000 else HARDEST)
    with QR.running(k, arch=arch):
        q, r = k.qr(a)
    with QR.running(k, arch=arch, reverse=True):
        packed, tau = k.geqrf(a)
        assert_same(k.qr(a), (q, r))
    assert_gates(a, q, r)
    assert_gates(a, *unpacked(packed, tau))
    assert torch.equal(r, packed[:, : min(m, n)].triu())


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (_, m, n) in KERNEL_PATHS.items() if m * n >= 3000])
def test_every_family_on_the_larger_paths(k, name):
    arch, m, n = KERNEL_PATHS[name]
    a = mixed_batch(m, n)
    with QR.running(k, arch=arch):
        assert_gates(a, *k.qr(a))


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (1, 2), (2, 2), (3, 3), (4, 2)])
def test_many_seeds_where_the_gates_are_tightest(k, shape):
    with QR.running(k):
        assert_factors(k, torch.cat([mixed_batch(*shape) for _ in range(50)]))


@pytest.mark.parametrize(("arch", "m", "n"), [(90, 20, 13), (90, 70, 40), (75, 270, 33)])
def test_signs_and_values_are_lapacks(k, arch, m, n):
    a = torch.randn(m, n)
    with QR.running(k, arch=arch):
        ours = k.geqrf(a)
    for got, exact in zip(ours, torch.geqrf(a.double()), strict=True):
        torch.testing.assert_close(got.double(), exact, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("arch", "m", "n"), [(90, 12, 5), (90, 70, 33), (75, 260, 3)])
def test_complete_and_r(k, arch, m, n):
    a = torch.randn(2, m, n)
    with QR.running(k, arch=arch):
        assert_factors(k, a, "complete")
        q, r = k.qr(a, "r")
        assert q.shape == (0,)
        assert torch.equal(r, k.geqrf(a).a[:, :n].triu())


def test_a_tall_update_split_over_blocks(k):
    with QR.running(k, arch=75, multiprocessors=16):
        assert_factors(k, torch.randn(2, 600, 66))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_dtypes(k, layout):
    for arch, m, n in ((90, 6, 8), (75, 40, 36), (75, 260, 4)):
        with QR.running(k, arch=arch):
            assert_factors(k, LAYOUTS[layout](m, n, "cpu"))


def test_empty(k):
    with QR.running(k):
        assert_empty(k, "cpu")


@pytest.mark.parametrize(("arch", "m", "n"), [(90, 5, 5), (90, 40, 36), (90, 520, 3), (75, 260, 3)])
def test_one_matrix_never_affects_another(k, arch, m, n):
    with QR.running(k, arch=arch):
        assert_isolated(k, m, n, "cpu")


def test_the_binding_checks_what_python_would(k):
    with QR.running(k):
        for a, mode in ((torch.ones(3), 0), (torch.ones(3, 3).double(), 0), (torch.ones(3, 3), 3)):
            with pytest.raises(ValueError, match=r"^(a|mode) "):
                k.ops.qr.qr_op(a, mode, 0)
        with pytest.raises(ValueError, match=r"^a has too many"):
            k.geqrf(torch.ones(1, 1).expand(2**31, 1))
