"""Neighbourhood attention against an fp64 oracle with a mask. As a module, it is the sanitizer's workload."""

import math

import pytest
import torch

from tests.accuracy import assert_accurate, poison_next_outputs
from tests.emulator import Emulated
from tests.gpu_checks import assert_repeats, assert_replays, assert_sanitizer_clean
from tools.local import load_kernels

SOURCES = (
    "forward.cpp",
    "plan.cpp",
    "int8/plan.cpp",
    *(f"neighborhood/{each}.cu" for each in ("simt", "sm80", "sm90")),
)
EMULATED = Emulated(
    ["neighborhood_attention"],
    [
        *(f"torch-ext/bindings/{each}.cpp" for each in ("attention", "quantize", "row_layout")),
        *(f"kernel_src/attention/{each}" for each in SOURCES),
        *(f"kernel_src/rowwise/{each}" for each in ("plan.cpp", "norm.cu", "quantize_int8.cu")),
        "tests/emulator/tensor_map.cpp",
    ],
)
SHAPES = [  # batch, heads, grid, box
    (1, 1, (1, 1, 1), (1, 1, 1)),
    (2, 2, (3, 5, 5), (3, 5, 5)),
    (1, 3, (9, 7, 13), (3, 7, 7)),
    (2, 1, (5, 9, 8), (2, 4, 6)),
    (1, 1, (19, 13, 17), (11, 11, 11)),
    (1, 2, (3, 23, 7), (1, 19, 3)),
]


def inputs(batch, heads, grid, dtype, device, size=1.0):
    q, key, value = torch.randn(3, batch, math.prod(grid), heads, 64, device=device)
    return (size * q).to(dtype), (size * key).to(dtype), value.to(dtype)


def sees(grid, box, queries):
    """As diffusers defines it."""
    places = torch.cartesian_prod(*(torch.arange(size, device=queries.device) for size in grid))
    mask = True
    for axis, (size, own) in enumerate(zip(grid, box, strict=True)):
        starts = (places[queries, axis, None] - own // 2).clamp(0, size - own)
        mask = mask & (places[:, axis] >= starts) & (places[:, axis] < starts + own)
    return mask


def plain(q, key, value, mask):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, key) / 8
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~mask, -math.inf).softmax(-1), value)


def check(k, batch, heads, grid, box, dtype, device, size=1.0, queries=None):
    q, key, value = inputs(batch, heads, grid, dtype, device, size)
    queries = torch.arange(q.shape[1], device=device) if queries is None else queries
    poison_next_outputs([q])
    ours = k.ops.neighborhood.neighborhood_attention(q, key, value, grid, box, 1 / 8)[:, queries]
    mask, given = sees(grid, box, queries), (q[:, queries], key, value)
    assert_accurate(
        ours, plain(*given, mask), plain(*(each.double() for each in given), mask), math.prod(box)
    )


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_reference(k, shape):
    check(k, *shape, torch.float32, "cpu")


@pytest.mark.parametrize(
    ("arch", "dtype"), [(90, torch.bfloat16), (80, torch.float16), (90, torch.float32)], ids=str
)
@pytest.mark.parametrize(
    ("shape", "reverse"),
    [((2, 1, (3, 5, 7), (2, 5, 4)), False), ((1, 1, (9, 9, 2), (3, 8, 1)), True)],
    ids=str,
)
def test_the_kernels_emulated(k, arch, dtype, shape, reverse):
    with EMULATED.running(k, arch=arch, reverse=reverse, multiprocessors=1):
        check(k, *shape, dtype, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [0, 80, 75])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_kernels(k, arch, dtype):
    with k.dispatch.arch.force(arch):
        for shape in SHAPES:
            check(k, *shape, dtype, "cuda")
        check(k, *SHAPES[2], dtype, "cuda", size=4.0)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [0, 80])
@pytest.mark.parametrize("size", [3e4, 1e7])
def test_huge_scores_give_one_hot_rows(k, arch, size):
    grid, box = SHAPES[2][2:]
    q, key, value = inputs(1, 2, grid, torch.bfloat16, "cuda", size)
    with k.dispatch.arch.force(arch):
        ours = k.ops.neighborhood.neighborhood_attention(q, key, value, grid, box, 1 / 8)
    exact = plain(
        q.double(), key.double(), value.double(), sees(grid, box, torch.arange(q.shape[1], device="cuda"))
    )
    assert (ours == exact).all(-1).double().mean() > 0.999


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [0, 80])
def test_sampled_queries_at_full_size(k, arch, require_memory):
    require_memory(24)
    grid = (49, 128, 192)
    queries = torch.cat(
        [torch.randint(math.prod(grid), (30,)), torch.tensor([0, math.prod(grid) - 1])]
    ).cuda()
    with k.dispatch.arch.force(arch):
        check(k, 1, 4, grid, (11, 11, 11), torch.float16, "cuda", queries=queries)


@pytest.mark.gpu
def test_offsets_past_2_to_the_31(k, require_memory):
    require_memory(16)
    grid, box = (2, 64, 64), (2, 3, 3)
    x = torch.randn(1025, math.prod(grid), 4, 64, dtype=torch.float16, device="cuda")
    attend = k.ops.neighborhood.neighborhood_attention
    assert torch.equal(
        attend(x, x, x, grid, box, 1 / 8)[-1:], attend(*[x[-1:].clone()] * 3, grid, box, 1 / 8)
    )


@pytest.mark.gpu
def test_graphs_repeats_and_views(k):
    batch, heads, grid, box = SHAPES[4]
    first, second = (inputs(batch, heads, grid, torch.float16, "cuda") for _ in range(2))

    def call(*tensors):
        return k.ops.neighborhood.neighborhood_attention(*tensors, grid, box, 1 / 8)

    assert_replays(call, first, second)
    assert_repeats(call, first)
    assert torch.equal(call(*torch.stack(first, dim=3).unbind(3)), call(*first))


@pytest.mark.parametrize(
    ("argument", "grid", "box", "head_dim"),
    [
        ("box", (2, 3, 4), (3, 3, 3), 64),
        ("box", (1, 2, 12), (1, 1, 12), 64),
        ("grid", (2, 3, 3), (1, 1, 1), 64),
        ("q", (2, 3, 4), (1, 1, 1), 32),
    ],
)
def test_a_wrong_argument_is_named(k, device, argument, grid, box, head_dim):
    x = torch.ones(1, 24, 1, head_dim, dtype=torch.float16, device=device)
    with pytest.raises(ValueError, match=f"^{argument} "):
        k.ops.neighborhood.neighborhood_attention(x, x, x, grid, box, 1.0)


@pytest.mark.gpu
def test_sanitizer():
    assert_sanitizer_clean("memcheck", "tests.ops.test_neighborhood")


if __name__ == "__main__":
    kernels = load_kernels()
    for forced in (0, 80, 70):
        for *sizes, own_box in SHAPES[:4]:
            with kernels.dispatch.arch.force(forced):
                kernels.ops.neighborhood.neighborhood_attention(
                    *inputs(*sizes, torch.float16, "cuda"), sizes[2], own_box, 1.0
                )
    torch.cuda.synchronize()
    print("workload done")
