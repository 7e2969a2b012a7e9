"""The kernels' limits, and the choice of kernel for every GPU, with none at hand."""

import itertools

import pytest

from tests.ops.linear_forms import COOPERATIVE_M

SIMT, MMA, WGMMA, DECODE, TCGEN05, SPLIT_K = range(6)
GEMV = DECODE
OWN_KERNELS = {90: WGMMA, 100: TCGEN05}
FP16, BF16, FP32 = range(3)
# arch: (KB of shared memory for a block, multiprocessors)
GPUS = {
    75: (64, 40),
    80: (163, 108),
    86: (99, 82),
    89: (99, 128),
    90: (227, 132),
    100: (227, 148),
    103: (227, 160),
    110: (227, 20),
    120: (99, 170),
}
STATIC_SHARED_BYTES = 256
LIMITS = {
    "attention.max_head_dim": 256,
    "conv.channel_multiple": 8,
    "conv.max_channels": 2048,
    "conv.max_taps": 27,
    "decode.head_dim_multiple": 16,
    "decode.max_k": 2**30,
    "gemm.max_gemv_m": 16,
    "rowwise.max_backward_elements": 2**32,
    "rowwise.max_backward_row_bytes": 16384,
    "rowwise.max_quantized_width": 32768,
    "rowwise.max_stacked_matrices": 8,
    "vector_bytes": 16,
}


def test_limits(k):
    assert {name: k._ops.ops.limit(name) for name in LIMITS} == LIMITS


@pytest.mark.parametrize("name", ["", "attention", "vector_bytes "])
def test_an_unknown_limit_is_an_error(k, name):
    with pytest.raises((RuntimeError, ValueError), match="name is not that of a limit"):
        k._ops.ops.limit(name)


def plan(k, arch, queries, head_dim=128, dtype=FP16, batch=1, keys=8192):
    return k._ops.ops.attention_plan(batch, queries, keys, 32, 8, head_dim, dtype, arch, GPUS[arch][1])


@pytest.mark.parametrize("arch", GPUS)
def test_plans_fit_the_shared_memory(k, arch):
    for queries, head_dim, dtype in itertools.product((1, 4096), range(8, 257, 8), (FP16, BF16, FP32)):
        kernel, shared_bytes, _ = plan(k, arch, queries, head_dim, dtype)
        assert 0 < shared_bytes + STATIC_SHARED_BYTES * (kernel == DECODE) <= GPUS[arch][0] * 1024


@pytest.mark.parametrize("arch", GPUS)
def test_int8_plans_fit_the_shared_memory(k, arch):
    ops, card = k._ops.ops, (FP16, arch, GPUS[arch][1], True)
    plans = [ops.attention_plan(1, 4096, 4096, 32, 8, head_dim, *card) for head_dim in (64, 128)]
    plans += [ops.linear_plan(m, 2048, inner, *card) for m in range(1, 9000, 97) for inner in (2048, 16384)]
    for kernel, shared_bytes, _ in plans:
        assert kernel == (WGMMA if arch == 90 else MMA)
        assert 0 < shared_bytes <= GPUS[arch][0] * 1024


@pytest.mark.parametrize("arch", GPUS)
def test_kernels_by_arch(k, arch):
    assert plan(k, arch, 4096)[0] == OWN_KERNELS.get(arch, MMA)
    assert plan(k, arch, 4096, head_dim=160)[0] == MMA
    assert plan(k, arch, 1)[0] == DECODE
    assert plan(k, arch, 1, dtype=BF16)[0] == (SIMT if arch == 75 else DECODE)
    assert plan(k, arch, 4096, dtype=FP32)[0] == SIMT


@pytest.mark.parametrize("arch", GPUS)
def test_decode_splits_fill_the_gpu_only_where_the_batch_does_not(k, arch):
    assert GPUS[arch][1] * 0.89 <= 8 * plan(k, arch, 1)[2] <= 2 * GPUS[arch][1]
    assert plan(k, arch, 1, batch=64)[2] == 1
    assert plan(k, arch, 1, keys=60)[2] == 1


def gemm_plan(k, arch, m, n=2048, inner=2048, dtype=FP16):
    return k._ops.ops.linear_plan(m, n, inner, dtype, arch, GPUS[arch][1])


@pytest.mark.parametrize("arch", GPUS)
def test_gemm_kernels_by_arch_fit_the_shared_memory(k, arch):
    for m in range(17, 9000, 97):
        kernel, shared_bytes, _ = gemm_plan(k, arch, m)
        assert kernel == OWN_KERNELS.get(arch, MMA) or (kernel, arch, m <= 1024) == (SPLIT_K, 90, True)
        assert 0 < shared_bytes <= GPUS[arch][0] * 1024
    assert gemm_plan(k, arch, 1)[0] == gemm_plan(k, arch, 16, n=203)[0] == GEMV
    assert gemm_plan(k, arch, 512, n=203)[0] == MMA
    assert gemm_plan(k, arch, 512, inner=769)[0] == SIMT
    assert gemm_plan(k, arch, 512, dtype=FP32)[0] == SIMT
    assert (gemm_plan(k, arch, 512, dtype=BF16)[0] == SIMT) == (arch == 75)


def test_the_gemv_takes_m_up_to_its_limit(k):
    largest = k._ops.ops.limit("gemm.max_gemv_m")
    assert [gemm_plan(k, 90, m)[0] for m in (largest, largest + 1)] == [GEMV, SPLIT_K]


def test_hopper_splits_k_where_tiles_are_few(k):
    assert [gemm_plan(k, 90, m, 4096, 4096)[::2] for m in (17, 64, 256)] == [
        (SPLIT_K, tile) for tile in (32, 64, 128)
    ]
    assert gemm_plan(k, 90, 5376, 64, 2048)[0] == SPLIT_K  # an adapter's down-projection
    assert gemm_plan(k, 90, 1024, 14336, 4096)[0] == gemm_plan(k, 90, 2048, 2048, 2048)[0] == WGMMA


def test_hopper_gemm_tiles_fill_the_last_wave(k):
    assert [gemm_plan(k, 90, m)[2] for m in (3000, 5376, 5632, 6144)] == [192, 168, 176, 192]
    assert gemm_plan(k, 90, 1000)[2] == 128


def test_blackwell_gemm_tiles_are_legal_and_fill_the_last_wave(k):
    assert {gemm_plan(k, 100, m)[2] for m in range(17, 9000, 7)} <= set(range(16, 257, 16))
    # 74 pairs of blocks, and 8 units along N: 9 tiles along M fill one wave, and 27 three.
    tiles_m = [gemm_plan(k, 100, m)[2] for m in (9 * 48, 9 * 256, 27 * 208, 27 * 256)]
    assert tiles_m == [48, 256, 208, 256]


def test_hopper_is_cooperative_for_a_long_k(k):
    units = [gemm_plan(k, 90, 2 * m, 2184, 4104)[2] for m in COOPERATIVE_M]
    assert units == [2 * 168, 2 * 176, 2 * 192, 2 * 208]
    assert all(gemm_plan(k, 90, 2 * m, 2184, 1024)[2] <= 192 for m in COOPERATIVE_M)
