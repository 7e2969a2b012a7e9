"""What only a GPU can get wrong in the FP8 ops. Run as a module, this is the sanitizers' workload."""

import pytest
import torch

from tests.accuracy import as_tuple
from tests.gpu_checks import assert_repeats, assert_replays, assert_sanitizer_clean, is_hopper
from tests.ops.fp8_forms import (
    BY_NAME,
    FORMS,
    Inputs,
    assert_quantized,
    attention_inputs,
    check_attention,
    uneven,
)
from tests.ops.linear_forms import COOPERATIVE_M
from tools.local import load_kernels

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and not is_hopper(),
        reason="needs a Hopper GPU",
    ),
]
each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)


def widened(result):
    return [each.float() for each in as_tuple(result)]


def row_ops(ops, x):
    row = x[0, 0]
    return (
        *ops.quantize(x),
        *ops.rmsnorm(x, row, 1e-6),
        *ops.add_rmsnorm(x, x, row, 1e-6),
        *ops.adaln(x, x, row, x, row, None, 1e-6, False),
    )


def test_row_ops_replay_and_repeat(k):
    def call(x):
        return widened(row_ops(k.ops.quantized.FP8, x))

    x, new_x = (uneven((2, 37, 2064), torch.bfloat16, "cuda") for _ in range(2))
    assert_replays(call, [x], [new_x])
    assert_repeats(call, [x])


@pytest.mark.parametrize("head_dim", [64, 128])
def test_attention_over_many_tiles_replays_and_repeats(k, head_dim):
    def call(*heads):
        return widened(k.ops.fp8.attention_fp8(*heads, None, 0.125, False))

    inputs, new_inputs = (
        attention_inputs((3, 2500, 2500, head_dim), torch.bfloat16, "cuda") for _ in range(2)
    )
    check_attention(k, *inputs, None, False)
    assert_replays(call, inputs, [100 * each for each in new_inputs])
    assert_repeats(call, inputs)


@each_form
def test_gemms_replay_and_repeat(k, form):
    inputs, new_inputs = (Inputs.draw(k, (2, 1500, 1040, 400), torch.float16, "cuda") for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = form.call(k, inputs)
    for old, new in zip(inputs.tensors(), new_inputs.tensors(), strict=True):
        old.copy_(new)
    graph.replay()
    torch.testing.assert_close(widened(captured), widened(form.call(k, new_inputs)), rtol=0, atol=0)
    assert_repeats(lambda: widened(form.call(k, inputs)), [])


@each_form
@pytest.mark.parametrize("tokens", [1500, 2688, 2816, 4321])
def test_each_block_takes_many_tiles_of_each_size(k, form, tokens):
    form.check(k, Inputs.draw(k, (2, tokens, 2048, 912), torch.bfloat16, "cuda"))


@each_form
@pytest.mark.parametrize("tokens", COOPERATIVE_M[:3])
def test_cooperative_tiles(k, form, tokens):
    form.check(k, Inputs.draw(k, (2, tokens, 2192, 16400), torch.bfloat16, "cuda"))


def test_long_sums(k):
    BY_NAME["bias"].check(k, Inputs.draw(k, (1, 16, 16, 16384), torch.bfloat16, "cuda"))


def test_offsets_past_2_to_the_31(k, require_memory):
    require_memory(12)
    inputs = Inputs.draw(k, (1, 16, 128, 128), torch.float16, "cuda")
    x = torch.empty(1, 2**24 + 16, 128, device="cuda", dtype=torch.float16).normal_()
    rows = k.ops.quantized.FP8.quantize(x)
    tail = tuple(each[:, -16:].clone() for each in rows)
    assert_quantized(tail, x[:, -16:].double())
    del x
    form = BY_NAME["to-fp8"]
    whole = form.call(k, inputs._replace(x=rows))
    last = tuple(each[:, -16:] for each in whole)
    form._replace(call=lambda *_: last).check(k, inputs._replace(x=tail))


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer(tool):
    assert_sanitizer_clean(tool, "tests.ops.test_fp8_gpu")


if __name__ == "__main__":
    kernels = load_kernels()
    for width in (48, 2064):
        row_ops(kernels.ops.quantized.FP8, uneven((2, 3, width), torch.float16, "cuda"))
    many = uneven((2, 2001, 1104), torch.float16, "cuda")
    kernels.ops.quantized.FP8.adaln(many, many[:, :1], many[0, 0], many[:, :1], many[0, 0], None, 1e-6, False)
    for size in (48, 128):
        kernels.ops.fp8.attention_fp8(
            *attention_inputs((2, 70, 130, size), torch.float16, "cuda"), None, 0.1, False
        )
    drawn = Inputs.draw(kernels, (2, 70, 144, 400), torch.float16, "cuda")
    for each in FORMS:
        each.call(kernels, drawn)
    torch.cuda.synchronize()
    print("workload done")
