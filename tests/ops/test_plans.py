"""The choice of kernel for every GPU, with none at hand."""

import itertools

import pytest

from tests.ops.linear_forms import ABREAST_TOKENS

SIMT, MMA, WGMMA, DECODE, TCGEN05 = range(5)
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


def plan(k, arch, queries, size=128, dtype=FP16, batch=1, keys=8192):
    return k._ops.ops.attention_plan(batch, queries, keys, 32, 8, size, dtype, arch, GPUS[arch][1])


@pytest.mark.parametrize("arch", GPUS)
def test_plans_fit_the_shared_memory(k, arch):
    for queries, size, dtype in itertools.product((1, 4096), range(8, 257, 8), (FP16, BF16, FP32)):
        kernel, shared_bytes, _ = plan(k, arch, queries, size, dtype)
        assert 0 < shared_bytes + STATIC_SHARED_BYTES * (kernel == DECODE) <= GPUS[arch][0] * 1024


@pytest.mark.parametrize("arch", GPUS)
def test_kernels_by_arch(k, arch):
    assert plan(k, arch, 4096)[0] == OWN_KERNELS.get(arch, MMA)
    assert plan(k, arch, 4096, size=160)[0] == MMA
    assert plan(k, arch, 1)[0] == DECODE
    assert plan(k, arch, 1, dtype=BF16)[0] == (SIMT if arch == 75 else DECODE)
    assert plan(k, arch, 4096, dtype=FP32)[0] == SIMT


@pytest.mark.parametrize("arch", GPUS)
def test_decode_splits_fill_the_gpu_only_where_the_batch_does_not(k, arch):
    assert GPUS[arch][1] * 0.89 <= 8 * plan(k, arch, 1)[2] <= 2 * GPUS[arch][1]
    assert plan(k, arch, 1, batch=64)[2] == 1
    assert plan(k, arch, 1, keys=60)[2] == 1


def product_plan(k, arch, tokens, features=2048, depth=2048, dtype=FP16):
    return k._ops.ops.linear_plan(tokens, features, depth, dtype, arch, GPUS[arch][1])


@pytest.mark.parametrize("arch", GPUS)
def test_product_kernels_by_arch_fit_the_shared_memory(k, arch):
    for tokens in range(17, 9000, 97):
        kernel, shared_bytes, _ = product_plan(k, arch, tokens)
        assert kernel == OWN_KERNELS.get(arch, MMA)
        assert 0 < shared_bytes <= GPUS[arch][0] * 1024
    assert product_plan(k, arch, 1)[0] == product_plan(k, arch, 16, features=203)[0] == DECODE
    assert product_plan(k, arch, 512, features=203)[0] == MMA
    assert product_plan(k, arch, 512, depth=769)[0] == SIMT
    assert product_plan(k, arch, 512, dtype=FP32)[0] == SIMT
    assert (product_plan(k, arch, 512, dtype=BF16)[0] == SIMT) == (arch == 75)


def test_hopper_product_tiles_fill_the_last_round(k):
    assert [product_plan(k, 90, tokens)[2] for tokens in (3000, 5376, 5632, 6144)] == [192, 168, 176, 192]
    assert product_plan(k, 90, 1000)[2] == 128


def test_blackwell_product_tiles_are_legal_and_fill_the_last_round(k):
    assert {product_plan(k, 100, tokens)[2] for tokens in range(17, 9000, 7)} <= set(range(16, 257, 16))
    # 74 pairs of blocks, and 8 units across the features: 9 tiles of tokens fill one round, and 27 three.
    widths = [product_plan(k, 100, tokens)[2] for tokens in (9 * 48, 9 * 256, 27 * 208, 27 * 256)]
    assert widths == [48, 256, 208, 256]


def test_hopper_takes_two_tiles_abreast_for_long_sums(k):
    units = [product_plan(k, 90, 2 * tokens, 2184, 4104)[2] for tokens in ABREAST_TOKENS]
    assert units == [2 * 168, 2 * 176, 2 * 192, 2 * 208]
    assert all(product_plan(k, 90, 2 * tokens, 2184, 1024)[2] <= 192 for tokens in ABREAST_TOKENS)
