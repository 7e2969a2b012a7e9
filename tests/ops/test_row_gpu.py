"""What only a GPU can get wrong. Run as a module, this is the sanitizers' workload."""

import pytest
import torch

from tests.accuracy import as_tuple, assert_accurate
from tests.gpu_checks import (
    assert_repeats,
    assert_replays,
    assert_same,
    assert_sanitizer_clean,
)
from tests.ops.row_ops import BY_NAME, DTYPES, EXACT, OPS, PLAIN
from tools.local import load_kernels

pytestmark = pytest.mark.gpu
each_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)

# (width, parameter dtype): within a warp, several warps, mixed dtypes, scalar.
PATHS = [(24, None), (1096, None), (1096, torch.float32), (769, None)]
GROUPED = ("adaln-sample-layer", "adaln-tables")  # from 8 MB on, a thread takes several of their rows


def inputs_of_each_path(op):
    inputs = [
        op.inputs((2, 5, width), torch.bfloat16, "cuda", parameter_dtype=dtype) for width, dtype in PATHS
    ]
    if op.name in GROUPED:
        inputs.append(op.inputs((2, 2001, 1096), torch.bfloat16, "cuda"))
    return inputs


@each_op
def test_graph_replay_on_new_inputs(k, op):
    for inputs, new_inputs in zip(inputs_of_each_path(op), inputs_of_each_path(op), strict=True):
        assert_replays(lambda *t: op.call(k, *t), inputs, new_inputs)


@each_op
def test_repeats_are_bitwise_equal(k, op):
    for inputs in inputs_of_each_path(op):
        assert_repeats(lambda *t: op.call(k, *t), inputs)


def test_overlapped_launches_wait_for_their_inputs(k):
    """A graph runs the kernels back to back, and the allocator reuses each block at once."""

    def chain(x, between=lambda: None):
        for _ in range(20):
            for step in (k.rmsnorm, k.gelu, k.layernorm, lambda t: k.rope_3d(t, (8, 8, 8))):
                x = step(x)
                between()
        return x

    x = torch.randn(4, 512, 8, 128, device="cuda", dtype=torch.bfloat16)
    expected = chain(x, torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(x)
    for _ in range(10):
        graph.replay()
        assert_same(result, expected)


@pytest.mark.parametrize("op", [op for op in OPS if op.name != "rope_3d"], ids=lambda op: op.name)
@pytest.mark.parametrize("width", [64, 769, 2048])
def test_a_row_does_not_depend_on_its_batch(k, op, width):
    inputs = op.inputs((1, 4096, width), torch.bfloat16, "cuda")

    def chunk(start):
        words = op.shapes.split()
        size = min(255, 4096 - start)
        return [
            t.narrow(w.index("S"), start, size) if "S" in w else t for t, w in zip(inputs, words, strict=True)
        ]

    parts = [as_tuple(op.call(k, *chunk(start))) for start in range(0, 4096, 255)]
    assert_same(op.call(k, *inputs), [torch.cat(each, dim=1) for each in zip(*parts, strict=True)])


@pytest.mark.parametrize("name", GROUPED)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [(3, 3001, 512), (5, 1002, 1096), (33, 35, 4096)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "sliced", "permuted"])
def test_groups_of_rows(k, name, dtype, sizes, layout):
    BY_NAME[name].check(k, BY_NAME[name].inputs(sizes, dtype, "cuda", layout))


def test_offsets_past_2_to_the_31(k, require_memory):
    require_memory(24)
    x = torch.empty(2**23 + 16, 256, device="cuda", dtype=torch.bfloat16).normal_()
    table = torch.randn(1, 1, 1, 256, device="cuda", dtype=torch.bfloat16)
    far_apart = x[:: 2**23 + 15]  # a row stride of more than 2^32 bytes
    for rows in (x, x[:, 1:-1], far_apart):
        heads, turns = rows[:, None, None], table[..., : rows.shape[1]]
        for name, inputs in [
            ("rmsnorm-bare", [rows]),
            ("add_rmsnorm", [rows, rows, turns.flatten()]),
            ("gelu", [rows]),
            ("geglu", [rows]),
            ("rope", [heads, turns, turns]),
            ("rope_3d", [heads]),
        ]:
            op = BY_NAME[name]
            ours = [each[-16:].clone() for each in as_tuple(op.call(k, *inputs))]
            tails = [each[-16:] if each.dim() > 1 else each for each in inputs]
            assert_accurate(
                ours, op.formula(PLAIN, *tails), op.formula(EXACT, *(t.double() for t in tails)), 256
            )
    del x, far_apart, rows, heads, inputs, tails
    torch.cuda.empty_cache()


@pytest.mark.parametrize("sizes", [(65536, 1, 8), (1, 70000, 8), (3, 1501, 2048), (90001, 3, 24)])
@each_op
def test_more_rows_than_a_grid_dimension_holds(k, op, sizes):
    op.check(k, op.inputs(sizes, torch.float16, "cuda"))


@each_op
def test_a_gpu_that_is_not_current(k, op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    op.check(k, op.inputs((2, 5, 256), torch.bfloat16, "cuda:1"))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer(tool):
    assert_sanitizer_clean(tool, "tests.ops.test_row_gpu")


if __name__ == "__main__":
    kernels = load_kernels()
    for row_op in OPS:
        for path_inputs in inputs_of_each_path(row_op):
            row_op.call(kernels, *path_inputs)
    torch.cuda.synchronize()
    print("workload done")
