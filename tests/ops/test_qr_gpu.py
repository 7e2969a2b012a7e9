"""The QR kernels on a GPU."""

import pytest
import torch

from benchmarks.qr import SHAPES, unpacked
from tests.accuracy import poison_next_outputs
from tests.gpu_checks import assert_repeats, assert_replays, assert_sanitizer_clean
from tests.ops.probes import Calls
from tests.ops.qr_gates import (
    HARDEST,
    KERNEL_PATHS,
    assert_factors,
    assert_gates,
    assert_isolated,
    mixed_batch,
)
from tools.local import load_kernels

pytestmark = pytest.mark.gpu

PATHS = {
    **KERNEL_PATHS,
    "steps": (90, 352, 352),
    "clusters of 3 to 1": (90, 1100, 1000),
    **{f"cluster of {blocks}": (90, 512 * blocks - 7, 200) for blocks in range(4, 9)},
    "tall, then clusters": (90, 4200, 300),
    "tall and thin": (90, 20_000, 40),
    "sm80 tall, then steps": (80, 600, 700),
}


@pytest.fixture(autouse=True)
def our_kernels(k):
    with k.dispatch.paths.force("qr"):
        yield


@pytest.fixture(params=PATHS)
def shape(request, k):
    arch, *sizes = PATHS[request.param]
    with k.dispatch.arch.force(arch):
        yield sizes


def test_gates(k, shape):
    a = mixed_batch(*shape).cuda()
    poison_next_outputs([a])
    assert_factors(k, a)


def test_one_matrix_never_affects_another(k, shape):
    assert_isolated(k, *shape, "cuda")


def test_repeats_and_replays(k, shape):
    a, other = torch.randn(2, 3, *shape, device="cuda")
    assert_repeats(k.qr, [a])
    assert_replays(k.qr, [a], [other])


@pytest.mark.parametrize(("m", "n"), [(12, 5), (300, 70), (1100, 40), (4200, 40)])
def test_complete(k, m, n):
    assert_factors(k, mixed_batch(m, n, HARDEST).cuda(), "complete")


@pytest.mark.parametrize("sizes", SHAPES, ids=str)
def test_the_target_shapes_and_their_workspace(k, sizes):
    a = torch.randn(sizes, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    q, r = k.qr(a)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 2 * a.nbytes
    packed, tau = k.geqrf(a)
    assert torch.equal(r, packed.triu())
    ends = [0, -1]
    assert_gates(a[ends], q[ends], r[ends])
    assert_gates(a[ends], *unpacked(packed[ends], tau[ends]))


@pytest.mark.parametrize(("batch", "rows", "is_ours"), [(1, 512, True), (1, 2**20, False), (8, 9000, True)])
def test_by_default_only_a_few_tall_matrices_go_to_pytorch(k, monkeypatch, batch, rows, is_ours):
    monkeypatch.setattr(k.dispatch.paths, "_forced", frozenset())
    a = torch.randn(batch, rows, 40, device="cuda")
    with Calls() as calls:
        (packed, _), (_, r) = k.geqrf(a), k.qr(a)
    ours = [function.__name__ for function, _ in calls.seen if function.namespace != "aten"]
    assert ours == ["geqrf.default", "qr.default"] * is_ours
    torch.testing.assert_close(packed[:, :40].triu(), r)


@pytest.mark.parametrize("side", [8, 64])
def test_offsets_past_2_to_the_31(k, side, require_memory):
    require_memory(20)
    a = torch.randn(2**31 // side**2 + 3, side, side, device="cuda")
    packed, tau = k.geqrf(a)
    assert_gates(a[-4:], *unpacked(packed[-4:], tau[-4:]))


def test_a_gpu_that_is_not_current(k):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_factors(k, torch.randn(2, 600, 200, device="cuda:1"))


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer(tool):
    assert_sanitizer_clean(tool, "tests.ops.test_qr_gpu")


if __name__ == "__main__":
    kernels = load_kernels()
    for forced, rows, columns in KERNEL_PATHS.values():
        with kernels.dispatch.paths.force("qr"), kernels.dispatch.arch.force(forced):
            kernels.qr(torch.randn(2, rows, columns, device="cuda"))
    torch.cuda.synchronize()
    print("workload done")
