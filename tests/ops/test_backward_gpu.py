"""What only a GPU can get wrong in the backward pass. Run as a module, this is the sanitizers' workload."""

import pytest
import torch

from tests.accuracy import assert_accurate
from tests.gpu_checks import (
    assert_repeats,
    assert_replays,
    assert_same,
    assert_sanitizer_clean,
)
from tests.ops.backward_forms import FORM, FORMS, gradients_of_some
from tests.ops.row_ops import EXACT, PLAIN
from tools.local import load_kernels

pytestmark = pytest.mark.gpu
each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.op.name)

# Rows within a warp, and of several warps; then so many that each block takes one after another.
SIZES = [(2, 5, 24), (2, 5, 1096), (2, 601, 1096)]


@pytest.fixture(autouse=True)
def forced(k):
    with k.dispatch.paths.force("backward"):
        yield


def tensors(form, sizes):
    inputs = form.op.inputs(sizes, torch.bfloat16, "cuda")
    return [*inputs, *form.seeds(inputs)]


def both_passes(k, form):
    count = len(form.op.shapes.split())
    return lambda *given: form.gradients(k, given[:count], given[count:])


@each_form
def test_graph_replay_on_new_inputs(k, form):
    for sizes in SIZES:
        both_passes(k, form)(*tensors(form, sizes))  # autograd starts its threads outside the capture
        assert_replays(both_passes(k, form), tensors(form, sizes), tensors(form, sizes))


@each_form
def test_repeats_are_bitwise_equal(k, form):
    assert_repeats(both_passes(k, form), tensors(form, SIZES[-1]))


@each_form
@pytest.mark.parametrize("sizes", [(2, 1201, 2048), (70000, 2, 24), (1, 20001, 128)], ids=str)
def test_many_rows_and_many_samples(k, form, sizes):
    assert form.check(k, form.op.inputs(sizes, torch.bfloat16, "cuda")) == form.kernels


def test_overlapped_launches_wait_for_their_inputs(k):
    """A graph runs the kernels back to back, and the allocator reuses each workspace at once."""

    def chain(between=lambda: None):
        grad, sums = seed, []
        for _ in range(20):
            grad, grad_weight, _ = k.ops.norms.norm_backward(grad, None, x, weight, None, 1e-5, False, 1)
            sums.append(grad_weight)
            between()
            grad = k.ops.activations.silu_backward(grad, x)
            between()
        return grad, *sums

    x, weight, seed = tensors(FORM["rmsnorm"], (4, 512, 1024))
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = chain(torch.cuda.synchronize)
        with torch.cuda.graph(graph):
            result = chain()
    for _ in range(10):
        graph.replay()
        assert_same(result, expected)


def test_offsets_past_2_to_the_31(k, require_memory):
    """Only the last rows have a gradient, so they alone make the weight's."""
    require_memory(32)
    x = torch.empty(2**23 + 16, 256, device="cuda", dtype=torch.bfloat16).normal_()
    seed = torch.zeros_like(x)
    seed[-16:].normal_()
    row = torch.randn(256, device="cuda", dtype=torch.bfloat16)
    table = row.view(1, 1, 1, -1)
    for step in (1, 2**23 + 15):  # then a row stride of more than 2^32 bytes
        rows, seeds = x[::step], seed[::step]
        for name, inputs, given in [
            ("rmsnorm", [rows, row], seeds),
            ("gelu", [rows], seeds),
            ("rope", [rows[:, None, None], table, table], seeds[:, None, None]),
        ]:
            form = FORM[name]
            ours = [tail(each).clone() for each in form.gradients(k, inputs, [given])]
            plain, oracle = (
                gradients_of_some(
                    lambda *t, f=f, form=form: form.op.formula(f, *t),
                    [tail(each).to(dtype) for each in inputs],
                    [tail(given)],
                    form.trained(),
                )
                for f, dtype in ((PLAIN, x.dtype), (EXACT, torch.float64))
            )
            assert_accurate(ours, plain, oracle, 256)
    del x, seed, rows, seeds, inputs, given
    torch.cuda.empty_cache()


def tail(tensor):
    return tensor[-16:] if tensor.dim() > 1 else tensor


@each_form
def test_a_gpu_that_is_not_current(k, form):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert form.check(k, form.op.inputs((2, 5, 256), torch.bfloat16, "cuda:1")) == form.kernels


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer(tool):
    assert_sanitizer_clean(tool, "tests.ops.test_backward_gpu")


if __name__ == "__main__":
    kernels = load_kernels()
    # Autograd's own thread aborts the process if it wants the GIL while Python exits (pytorch#38228).
    with kernels.dispatch.paths.force("backward"), torch.autograd.set_multithreading_enabled(False):
        for each in FORMS:
            # The last size is for the norms' loop, which reuses its shared memory.
            for each_size in SIZES if each.kernels in (["norm"], ["adaln"]) else SIZES[:-1]:
                both_passes(kernels, each)(*tensors(each, each_size))
    torch.cuda.synchronize()
    print("workload done")
