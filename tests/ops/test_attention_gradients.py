"""Our backward kernel of attention, against autograd through the formula in fp64."""

import pytest
import torch

from tests.accuracy import assert_accurate, poison_next_outputs
from tests.emulator import Emulated
from tests.gpu_checks import assert_repeats, assert_replays, on_the_gpu
from tests.ops.attention_oracle import make_inputs, written_out

EMULATED = Emulated(
    ["attention_backward"],
    [
        *(f"torch-ext/bindings/{each}.cpp" for each in ("attention", "quantize", "row_layout")),
        *(
            f"kernel_src/attention/{each}"
            for each in ("forward.cpp", "plan.cpp", "int8/plan.cpp", "backward/sm90.cu")
        ),
        *(f"kernel_src/rowwise/{each}" for each in ("plan.cpp", "norm.cu", "quantize_int8.cu")),
        "tests/emulator/tensor_map.cpp",
    ],
)
SCALE = 0.17
# Samples, queries, keys and heads. The larger ones split the queries 8, 5 and 2 ways.
SMALL = [(1, 1, 1, 1), (2, 70, 5, 3), (3, 333, 77, 2), (1, 64, 260, 2)]
LARGE = [(1, 5000, 256, 2), (1, 6144, 128, 32), (2, 1100, 128, 32), (3, 1030, 200, 40)]


def backward(k, grad, query, key, values, mask=None):
    with torch.no_grad():  # or the call runs the reference
        out, lse = k.attention(query, key, values, scale=SCALE, mask=mask, return_lse=True)
        poison_next_outputs([query, key])
        return k.ops.attention_backward.attention_backward(grad, query, key, values, mask, out, lse, SCALE)


def by_autograd(grad, inputs, mask, dtype):
    own = [each.detach().to(dtype).requires_grad_() for each in inputs]
    return torch.autograd.grad(written_out(*own, scale=SCALE, mask=mask)[0], own, grad.to(dtype))


def draw(sizes, head_dim, dtype, device):
    batch, queries, keys, heads = sizes
    shape = batch, queries, keys, heads, heads, head_dim
    inputs = make_inputs(*shape, dtype, device)
    return make_inputs(*shape, dtype, device)[0], inputs


def check(k, grad, inputs, mask=None):
    results = backward(k, grad, *inputs, mask)
    assert all(each.is_contiguous() for each in results)
    plain, exact = (by_autograd(grad, inputs, mask, each) for each in (grad.dtype, torch.float64))
    for got, usual, oracle in zip(results, plain, exact, strict=True):
        if oracle.any():
            assert_accurate(got, usual, oracle, max(grad.shape))
        else:  # with one key, dP and delta cancel
            assert got.abs().max() < 1e-4


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", SMALL, ids=str)
def test_accuracy(k, fp8_device, sizes, dtype, head_dim):
    check(k, *draw(sizes, head_dim, dtype, fp8_device))


@on_the_gpu
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("sizes", LARGE, ids=str)
def test_at_a_models_sizes(k, fp8_device, sizes, head_dim):
    check(k, *draw(sizes, head_dim, torch.bfloat16, fp8_device))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("sizes", "multiprocessors"), [((2, 70, 5, 2), 8), ((1, 460, 70, 1), 1)], ids=str)
def test_emulated(k, sizes, multiprocessors, reverse):
    """With splits that have no queries, and with more tiles than stages."""
    with EMULATED.running(k, reverse=reverse, prompt=reverse, multiprocessors=multiprocessors):
        check(k, *draw(sizes, 64, torch.float16, "cpu"), torch.randn(sizes[0], 1, 1, sizes[2]))


@pytest.mark.parametrize("kind", ["bool", "for each head", "-inf", "fp32"])
def test_masks(k, fp8_device, kind):
    """The last sample sees no key, unless its bias is finite."""
    grad, inputs = draw(SMALL[2], 64, torch.bfloat16, fp8_device)
    seen = (torch.arange(77) < torch.tensor([77, 30, 0])[:, None])[:, None, None]
    mask = {
        "bool": seen,
        "for each head": torch.randn(3, 2, 1, 77).bfloat16(),
        "-inf": torch.where(seen, 0, -torch.inf).bfloat16(),
        "fp32": torch.randn(77),
    }[kind]
    check(k, grad, inputs, mask.to(fp8_device))


def test_a_sample_whose_keys_all_have_the_lowest_bias_stays_finite(k, fp8_device):
    grad, inputs = draw(SMALL[1], 64, torch.bfloat16, fp8_device)
    for lowest in (torch.finfo(torch.bfloat16).min, -1e30, -3e12):
        mask = grad.new_full((2, 1, 1, 5), lowest)
        assert all(each.isfinite().all() for each in backward(k, grad, *inputs, mask))


def test_any_strides(k, fp8_device):
    grad, (query, key, values) = draw(SMALL[2], 64, torch.bfloat16, fp8_device)
    shifted = torch.cat([values.new_zeros(1), values.flatten()])[1:].view_as(values)
    check(k, grad[:1].expand_as(grad), [query.mT.contiguous().mT, key[:, :, :1].expand_as(key), shifted])


def test_second_derivatives(k):
    grad, inputs = draw(SMALL[1], 64, torch.bfloat16, "cpu")
    own, exact = (
        [each.to(dtype).requires_grad_() for each in inputs] for dtype in (grad.dtype, torch.float64)
    )
    first = k.ops.attention_backward.attention_backward(grad, *own, None, None, None, SCALE)
    oracle = torch.autograd.grad(written_out(*exact, scale=SCALE)[0], exact, grad.double(), create_graph=True)
    seconds = [
        torch.autograd.grad(sum(each.square().sum() for each in grads), leaves)
        for grads, leaves in ((first, own), (oracle, exact))
    ]
    for got, expected in zip(*seconds, strict=True):
        assert (got - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("words", "options"),
    [("head_dim", {"size": 32}), ("heads of q", {"kv_heads": 1}), ("bfloat16", {"dtype": torch.float32})],
)
def test_what_it_refuses(k, fp8_device, words, options):
    sizes = {"kv_heads": 2, "size": 64, "dtype": torch.float16, **options}
    inputs = make_inputs(1, 20, 8, 2, device=fp8_device, **sizes)
    with pytest.raises(ValueError, match=words):
        backward(k, inputs[0], *inputs)


@on_the_gpu
@pytest.mark.parametrize("head_dim", [64, 128])
def test_it_repeats_and_replays(k, fp8_device, head_dim):
    def call(*inputs):
        with torch.no_grad():
            out, lse = k.attention(*inputs, return_lse=True)
            return k.ops.attention_backward.attention_backward(grad, *inputs, None, out, lse, head_dim**-0.5)

    (grad, inputs), (_, others) = (draw(LARGE[2], head_dim, torch.bfloat16, fp8_device) for _ in range(2))
    assert_repeats(call, inputs)
    assert_replays(call, inputs, others)
