"""e4m3 from its definition, and each form of the 8-bit GEMMs with its fp64 oracle."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from tests.accuracy import as_tuple, assert_accurate, poison_next_outputs
from tests.ops.attention_oracle import written_out
from tests.ops.linear_forms import GELU, SILU
from tests.ops.row_ops import EXACT, PLAIN

GELU_TANH = 2


def restored(values, scales, *_):
    return values.double() * scales.double()[..., None]


def assert_rounded(values, scales, exact, slack):
    """Each value is within half a step of e4m3 of `exact`, give or take `slack`."""
    assert (values.dtype, values.shape) == (torch.float8_e4m3fn, exact.shape)
    assert (scales.dtype, scales.shape) == (torch.float32, exact.shape[:-1])
    wanted = exact / scales.double()[..., None]
    half_step = 2.0 ** (wanted.abs().log2().floor().clamp(min=-6) - 4)
    allowed = half_step + 2 * slack / scales.double()[..., None]
    assert ((values.double() - wanted).abs() <= allowed).all()


def assert_quantized(rows, exact, relative_slack=2**-20):
    values, scales, norms = rows
    largest = exact.abs().amax(-1)
    assert_rounded(values, scales, exact, relative_slack * largest[..., None])
    torch.testing.assert_close(scales.double(), largest / 448, rtol=relative_slack, atol=0)
    torch.testing.assert_close(norms.double(), exact.norm(dim=-1), rtol=max(relative_slack, 1e-5), atol=0)


def uneven(shape, dtype, device):
    """Rows of very different sizes, so that a scale in the wrong place shows."""
    sizes = 2 ** (4 * torch.rand(*shape[:-1], 1, device=device) - 2)
    return (torch.randn(shape, device=device) * sizes).to(dtype)


def attention_inputs(sizes, dtype, device):
    """Four heads on two, and values whose size differs from sample to sample."""
    batch, queries, keys, head_dim = sizes
    q, k, v = (
        torch.randn(batch, tokens, heads, head_dim, device=device)
        for tokens, heads in ((queries, 4), (keys, 2), (keys, 2))
    )
    gains = 9.0 ** torch.arange(batch, device=device)[:, None, None, None]
    return q.to(dtype), k.to(dtype), (v * gains).to(dtype)


def check_attention(k, q, key, v, mask, causal):
    """Before it is rounded to e4m3, a sample meets the accuracy rule."""
    plain = written_out(q, key, v, causal, mask=mask)[0].flatten(2)
    exact = written_out(q.double(), key.double(), v.double(), causal, mask=mask)[0].flatten(2)
    largest = exact.abs().amax((1, 2), keepdim=True)
    slack = (plain.double() - exact).abs().amax((1, 2), keepdim=True) + torch.finfo(q.dtype).eps * largest / 2
    values, scales = k.ops.fp8.attention_fp8(q, key, v, mask, q.shape[-1] ** -0.5, causal)
    assert_rounded(values, scales, exact, slack)
    assert (448 * scales < 2 * v.abs().amax((1, 2, 3))[:, None].float()).all()


def plain_gemm(x, weight, bias):
    """PyTorch's own. On a GPU, FP8 has the same short accumulators as ours."""
    rows = x[0].flatten(0, -2)
    if rows.is_cuda and rows.dtype == torch.float8_e4m3fn:
        one, features = torch.ones((), device=rows.device), len(weight[0])
        padded = pad(weight[0].view(torch.uint8), (0, 0, 0, -features % 16)).view(rows.dtype)
        sums = torch._scaled_mm(rows, padded.T, one, one, out_dtype=torch.float32, use_fast_accum=True)[
            :, :features
        ]
    else:
        sums = rows.float() @ weight[0].float().T
    return (sums.unflatten(0, x[1].shape) * x[1][..., None] * weight[1] + bias).to(bias.dtype)


def exact_gemm(x, weight, bias):
    return restored(*x) @ restored(*weight).T + bias.double()


class Inputs(NamedTuple):
    x: tuple
    layers: list  # of (weight, bias)
    extras: tuple  # a gate for each sample, its table, a residual
    lora: tuple = (None, None)
    format: str = "FP8"

    @classmethod
    def draw(cls, k, sizes, dtype, device, format="FP8"):
        batch, tokens, features, depth = sizes
        quantize = getattr(k.ops.quantized, format).quantize
        layers = [
            (
                quantize(uneven((each, depth), dtype, device) / depth**0.5),
                torch.randn(each, device=device).to(dtype),
            )
            for each in (features, features, features // 24 * 8 + 8)
        ]
        shapes = ((batch, 1, features), (features,), (batch, tokens, features))
        extras = tuple(torch.randn(shape, device=device).to(dtype) for shape in shapes)
        return cls(quantize(uneven((batch, tokens, depth), dtype, device)), layers, extras, format=format)

    @property
    def float16(self):
        return self.extras[0].dtype == torch.float16

    def ops(self, k):
        return getattr(k.ops.quantized, self.format)

    def operands(self, count):
        return [*self.x[:2], *(each for weight, bias in self.layers[:count] for each in (*weight[:2], bias))]

    def tensors(self):
        return [*self.x, *(each for weight, bias in self.layers for each in (*weight, bias)), *self.extras]


class Form(NamedTuple):
    name: str
    call: Callable
    formula: Callable  # of the three layers' outputs, and the extras

    def expected(self, inputs):
        plain = [plain_gemm(inputs.x, *layer) for layer in inputs.layers]
        exact = [exact_gemm(inputs.x, *layer) for layer in inputs.layers]
        extras = [each.double() for each in inputs.extras]
        return self.formula(PLAIN, plain, *inputs.extras), self.formula(EXACT, exact, *extras)

    def check(self, k, inputs):
        plain, exact = self.expected(inputs)
        poison_next_outputs(list(as_tuple(plain)))
        result = self.call(k, inputs)
        if self.name != "to-fp8":
            return assert_accurate(result, plain, exact, longest_sum=inputs.x[0].shape[-1])
        # Before it is rounded to e4m3, a row meets the accuracy rule.
        largest = exact.abs().amax(-1, keepdim=True)
        slack = (plain.double() - exact).abs().amax(-1, keepdim=True) + torch.finfo(plain.dtype).eps * largest
        return assert_rounded(*result, exact, slack)


def to_fp8(k, t):
    weight, bias = t.layers[0]
    return k.ops.fp8.linear_to_fp8(*t.x, *weight, bias, GELU_TANH, *t.lora, t.float16)


FORMS = [
    Form(
        "bias",
        lambda k, t: t.ops(k).linear(*t.operands(1), 0, None, None, None, *t.lora, t.float16),
        lambda f, y, *_: y[0],
    ),
    Form(
        "gated",
        lambda k, t: t.ops(k).linear(*t.operands(1), GELU, *t.extras, *t.lora, t.float16),
        lambda f, y, gate, table, residual: residual + (gate + table) * f.gelu(y[0]),
    ),
    Form("qkv", lambda k, t: t.ops(k).linear_qkv(*t.operands(3), *t.lora, t.float16), lambda f, y, *_: y),
    Form(
        "swiglu",
        lambda k, t: t.ops(k).linear_glu(*t.operands(2), SILU, *t.lora, t.float16),
        lambda f, y, *_: f.silu(y[0]) * y[1],
    ),
    Form("to-fp8", to_fp8, lambda f, y, *_: f.gelu_tanh(y[0])),
]
BY_NAME = {form.name: form for form in FORMS}
