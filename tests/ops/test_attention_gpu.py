"""What only a GPU can get wrong in attention. Run as a module, this is the sanitizers' workload."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.accuracy import assert_accurate
from tests.gpu_checks import assert_repeats, assert_replays, assert_sanitizer_clean
from tests.ops.attention_oracle import check, make_inputs, written_out
from tools.local import load_kernels

pytestmark = pytest.mark.gpu

# (forced arch, dtype, queries, head_dim, dimensions of the mask)
PATHS = [
    *((0, torch.bfloat16, 200, size, mask) for size in (40, 128) for mask in (0, 1)),
    *((arch, torch.float16, queries, 72, 0) for arch in (75, 80) for queries in (1, 200)),
    *((80, torch.bfloat16, queries, size, 2) for size in (64, 256) for queries in (3, 200)),
    (0, torch.float32, 20, 40, 2),
]
each_path = pytest.mark.parametrize("path", PATHS, ids=str)
each_arch = pytest.mark.parametrize("arch", [0, 80, 70])


def inputs_of(path):
    _, dtype, queries, size, mask_dims = path
    lengths = torch.randint(280, 401, (2,), device="cuda", dtype=torch.int32)
    masks = [torch.randn((queries, 400)[-mask_dims:], device="cuda")] if mask_dims else []
    return [*make_inputs(2, queries, 400, 4, 2, size, dtype, "cuda"), lengths, *masks]


def caller(k, path):
    def call(q, key, value, lengths, mask=None):
        with k.dispatch.arch.force(path[0]):
            return k.attention(q, key, value, causal=True, kv_lengths=lengths, mask=mask, return_lse=True)

    return call


@each_path
def test_one_graph_serves_new_inputs_and_lengths(k, path):
    assert_replays(caller(k, path), inputs_of(path), inputs_of(path))


@each_path
def test_repeats_are_bitwise_equal(k, path):
    assert_repeats(caller(k, path), inputs_of(path))


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("form", ["full", "causal", "bias"])
def test_each_block_takes_many_tiles_of_queries(k, size, form, require_memory):
    require_memory(8)  # for the oracle's scores
    inputs = make_inputs(3, 1100, 1100, 44, 11, size, torch.bfloat16, "cuda")
    mask = torch.randn(3, 44, 1, 1100, device="cuda").bfloat16() if form == "bias" else None
    options = {"causal": form == "causal", "mask": mask}
    check(k, *inputs, **options)
    assert_repeats(lambda *t: k.attention(*t, **options), inputs)


@each_arch
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
@pytest.mark.parametrize("queries", [1, 17])
def test_more_samples_or_heads_than_a_grid_dimension_holds(k, arch, batch, heads, queries):
    with k.dispatch.arch.force(arch):
        check(k, *make_inputs(batch, queries, 5, heads, heads, 8, torch.float16, "cuda"))


@each_arch
def test_offsets_past_2_to_the_31(k, arch, require_memory):
    require_memory(12)
    qkv = torch.empty(2**13 + 8, 64, 32, 128, device="cuda", dtype=torch.bfloat16).normal_()
    for q in (qkv, qkv[:, :1]):
        with k.dispatch.arch.force(arch):
            ours = k.attention(q, qkv, qkv)[-2:].clone()
        tails = (q[-2:], qkv[-2:], qkv[-2:])
        assert_accurate(ours, written_out(*tails)[0], written_out(*(each.double() for each in tails))[0], 128)


@each_arch
def test_a_fused_qkv_needs_no_copy_and_memory_is_the_output_alone(k, arch):
    views = torch.randn(1, 8192, 3, 2, 64, device="cuda", dtype=torch.float16).unbind(2)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with k.dispatch.arch.force(arch):
        out = k.attention(*views, causal=True)
        assert torch.cuda.max_memory_allocated() - before == out.nbytes
        assert torch.equal(out, k.attention(*(each.contiguous() for each in views), causal=True))


def test_a_thread_that_has_not_used_the_gpu(k):
    inputs = make_inputs(1, 200, 200, 2, 2, 64, torch.bfloat16, "cuda")
    expected = k.attention(*inputs)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(k.attention, *inputs).result(), expected)


def test_a_gpu_that_is_not_current(k):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for queries in (1, 200):
        check(k, *make_inputs(1, queries, 300, 2, 2, 64, torch.float16, "cuda:1"))


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer(tool):
    assert_sanitizer_clean(tool, "tests.ops.test_attention_gpu")


if __name__ == "__main__":
    kernels = load_kernels()
    for each in PATHS:
        caller(kernels, each)(*inputs_of(each))
    torch.cuda.synchronize()
    print("workload done")
