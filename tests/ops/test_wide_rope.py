"""A norm over all of a token's heads, then each head's RoPE: as the reference, emulated and on a GPU."""

import pytest
import torch

from tests.accuracy import assert_accurate, poison_next_outputs
from tests.emulator import Emulated
from tests.ops.probes import Calls
from tests.ops.row_ops import LAYOUTS, random_tensor

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
WIDE = Emulated(
    ["wide_norm_rope"],
    [
        *("torch-ext/bindings/wide_rope.cpp", "torch-ext/bindings/row_layout.cpp"),
        *("kernel_src/rowwise/wide_rope.cu", "kernel_src/rowwise/plan.cpp"),
    ],
)


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, k):
    if request.param != "emulated":
        yield request.param
        return
    with WIDE.running(k):
        yield "cpu"


def written_out(x, weight, cos, sin, interleaved):
    normed = (x / (x.square().mean((2, 3), keepdim=True) + 1e-6).sqrt()) * weight.view(x.shape[2:])
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    first, second = normed.unflatten(-1, pairs).unbind(axis)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2).to(x.dtype)


def check(k, shape, dtype, table_shape, table_dtype, interleaved, device, layout="contiguous"):
    heads = [random_tensor(shape, dtype, device, layout) for _ in "qk"]
    weights = [random_tensor((shape[2] * shape[3],), dtype, device, layout) for _ in "qk"]
    tables = [random_tensor((*table_shape, shape[3] // 2), table_dtype, device, layout) for _ in "cs"]
    operands = [(x, weight, *tables) for x, weight in zip(heads, weights, strict=True)]
    plain = [written_out(*each, interleaved) for each in operands]
    exact = [written_out(*(tensor.double() for tensor in each), interleaved) for each in operands]
    poison_next_outputs(plain)
    both = k.ops.rope.wide_norm_rope(*heads, *weights, *tables, 1e-6, interleaved)
    assert_accurate(both, plain, exact, shape[2] * shape[3])
    alone, nothing = k.ops.rope.wide_norm_rope(heads[1], None, weights[1], None, *tables, 1e-6, interleaved)
    assert torch.equal(alone, both[1]) and not nothing.numel()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("heads", "head_dim"), [(1, 16), (3, 48), (40, 128), (64, 128)])
def test_widths(k, where, heads, head_dim, interleaved):
    check(k, (2, 5, heads, head_dim), BF16, (2, 5, heads), FP32, interleaved, where)
    check(k, (3, 2, heads, head_dim), FP16, (1, 2, 1), FP16, interleaved, where)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(k, where, layout):
    check(k, (2, 3, 5, 32), BF16, (1, 3, 5), FP32, False, where, layout)


def test_no_tokens_and_no_weights(k, where):
    check(k, (2, 0, 2, 16), BF16, (1, 0, 1), FP32, True, where)
    x, table = torch.full((1, 1, 2, 16), 26000.0, device=where).half(), torch.ones(8, device=where)
    assert (k.ops.rope.wide_norm_rope(x, None, None, None, table, 0 * table, 1e-6, False)[0] == 1).all()


@pytest.mark.parametrize(("shape", "dtype"), [((2, 24), BF16), ((65, 128), BF16), ((2, 16), FP32)])
def test_heads_that_it_does_not_take(k, where, shape, dtype):
    x, table = torch.ones(1, 1, *shape, dtype=dtype, device=where), torch.ones(shape[1] // 2, device=where)
    with pytest.raises(ValueError, match=r"^q must"):
        k.ops.rope.wide_norm_rope(x, None, None, None, table, table, 1e-6, False)


def test_its_fake(k):
    x, table = torch.ones(1, 3, 2, 16, dtype=BF16), torch.ones(8)
    with Calls() as calls:
        for key in (x, None):
            k.ops.rope.wide_norm_rope(x, key, None, None, table, table, 1e-6, False)
    assert len(calls.seen) == 2
    for function, args in calls.seen:
        torch.library.opcheck(function, args, test_utils=("test_faketensor",))
