"""The INT8 ops from their definitions. The references, the emulator and the GPU take the same checks."""

import math

import torch
from torch.nn.functional import linear, pad

from tests.accuracy import assert_accurate, poison_next_outputs
from tests.ops.attention_oracle import written_out
from tests.ops.fp8_forms import FORMS, Inputs, exact_gemm, plain_gemm, restored, uneven
from tests.ops.row_ops import EXACT, PLAIN

GEMMS = {form.name: form for form in FORMS if form.name != "to-fp8"}
LAYERS = {"bias": 1, "gated": 1, "swiglu": 2, "qkv": 3}
# Of Gaussian inputs, in L2. An e4m3 value is off by 2.6% on average, and P V has two such factors. An INT8
# one is off by 1%, and Q K^T has two of those.
ERROR_WITH_E4M3, ERROR_WITHOUT = 0.045, 0.016


def distance(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def rotated(x):
    signs = [[(-1) ** (row & column).bit_count() for column in range(64)] for row in range(64)]
    return (x.double().unflatten(-1, (-1, 64)) @ x.new_tensor(signs).double() / 8).flatten(-2)


def assert_quantized(rows, exact, relative_slack=2**-18):
    """Each value is within half a step of the rotated row, whose largest becomes 127."""
    (values, scales, _), wanted = rows, rotated(exact)
    largest = wanted.abs().amax(-1)
    assert (values.dtype, values.shape, scales.dtype) == (torch.int8, exact.shape, torch.float32)
    torch.testing.assert_close(scales.double(), largest / 127, rtol=relative_slack, atol=0)
    allowed = scales.double() / 2 + 2 * relative_slack * largest
    assert ((restored(values, scales) - wanted).abs() <= allowed[..., None]).all()


def normalized(x, centered=False):
    x = x.double() - centered * x.double().mean(-1, keepdim=True)
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def check_rows(k, shape, dtype, device, per_token=False):
    """Very narrow and very wide rows take two steps, and are rounded to 16 bits between them."""
    ops, width = k.ops.quantized.INT8, shape[-1]
    x, residual = uneven(shape, dtype, device), uneven(shape, dtype, device)
    weight, table = torch.randn(2, width, device=device).to(dtype)
    scale, shift = torch.randn(2, shape[0], shape[1] if per_token else 1, width, device=device).to(dtype)
    slack = 2**-18 if 64 < width <= 8192 else torch.finfo(dtype).eps
    assert_quantized(ops.quantize(x), x)
    assert_quantized(ops.rmsnorm(x, weight, 1e-6), normalized(x) * weight, slack)
    *rows, total = ops.add_rmsnorm(x, residual, weight, 1e-6)
    assert torch.equal(total, x + residual)
    assert_quantized(rows, normalized(total) * weight, slack)
    for centered in (False, True):
        exact = normalized(x, centered) * (1 + scale.double() + table) + shift.double() + weight
        assert_quantized(ops.adaln(x, scale, table, shift, weight, None, 1e-6, centered), exact, slack)
        exact = normalized(x, centered) * (1 + scale.double()) + shift.double()
        assert_quantized(ops.adaln(x, scale, None, shift, None, None, 1e-6, centered), exact, slack)


def check_odd_rows(k, device):
    x = torch.linspace(-1, 1, 192) * torch.tensor([0, 6e-38, 1000, 1e36, 1, 1, 1])[:, None]
    x[4, 150], x[5, 3], x[6, 77] = math.nan, -math.inf, 1000
    x = x.to(device, torch.bfloat16)
    rows = k.ops.quantized.INT8.quantize(x)
    back = rotated(restored(*rows))
    assert not back[0].any()
    assert back[1].isfinite().all()
    assert all(distance(back[row], x[row]) < 0.03 for row in (2, 3, 6))
    assert not rows[1][4:6].isfinite().any()


def check_gemm(k, name, sizes, dtype, device, rank=0):
    """Sizes are samples, tokens, N and K."""
    form, inputs = GEMMS[name], Inputs.draw(k, sizes, dtype, device, "INT8")
    layers = inputs.layers[: LAYERS[name]]
    plain = [plain_gemm(inputs.x, *layer) for layer in layers]
    exact = [exact_gemm(inputs.x, *layer) for layer in layers]
    if rank:
        widths = [len(bias) for _, bias in layers]
        x = torch.randn(*sizes[:2], len(widths) * rank, device=device).to(dtype)
        weight = (torch.randn(sum(widths), rank, device=device) / rank**0.5).to(dtype)
        inputs = inputs._replace(lora=(x, weight))
        for i, pair in enumerate(zip(x.split(rank, dim=-1), weight.split(widths), strict=True)):
            plain[i] += linear(*pair)
            exact[i] += linear(*(each.double() for each in pair))
    poison_next_outputs(plain)
    result = form.call(k, inputs)
    plain = form.formula(PLAIN, plain, *inputs.extras)
    assert_accurate(
        result, plain, form.formula(EXACT, exact, *(each.double() for each in inputs.extras)), sizes[3]
    )


def attention_inputs(batch, queries, keys, heads, kv_heads, head_dim, dtype, device):
    """K and V have means, and every channel of V and every query has a size of its own."""
    q = torch.randn(batch, queries, heads, head_dim, device=device)
    key, v = torch.randn(2, batch, keys, kv_heads, head_dim, device=device)
    means = 3 * torch.randn(batch, 1, kv_heads, head_dim, device=device)
    sizes = 2 ** (2 * torch.rand_like(means) - 1)
    return (
        (q * (0.5 + torch.rand_like(q[..., :1]) / 2)).to(dtype),
        (key + means).to(dtype),
        (v * sizes + means / 30).to(dtype),
    )


def reference(k, q, key, v, causal=False, scale=None, mask=None, kv_lengths=None):
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return k.ops.attention_int8.attention_int8.reference(q, key, v, mask, kv_lengths, scale, causal, 0)


def check_attention(k, q, key, v, has_e4m3, **options):
    """Near the exact result, row by row; with e4m3, far nearer to the reference, which rounds alike."""
    exact, lse = written_out(q.double(), key.double(), v.double(), **options)
    poison_next_outputs([q])
    out = k.attention(q, key, v, int8=True, **options)
    assert (out.shape, out.dtype, out.is_contiguous()) == (q.shape, q.dtype, True)
    assert not out.transpose(1, 2)[lse.isneginf()].any()
    limit = ERROR_WITH_E4M3 if has_e4m3 else ERROR_WITHOUT
    assert distance(out, exact) < limit
    assert ((out - exact).norm(dim=-1) <= 4 * limit * exact.norm(dim=-1)).all()
    if has_e4m3:
        assert distance(out, reference(k, q, key, v, **options)) < limit / 4


def check_options(k, head_dim, dtype, device, has_e4m3, queries=70, keys=300):
    inputs = attention_inputs(2, queries, keys, 2, 1, head_dim, dtype, device)
    lengths = torch.tensor([keys - 171, 0], dtype=torch.int32, device=device)
    seen = torch.rand(2, 2, 1, keys, device=device) < 0.6
    seen[0, 0], seen[1, ..., :128], seen[1, ..., 128:256] = False, False, True
    bias = pad(torch.randn(keys - 128, device=device), (128, 0))
    for options in (
        {"causal": True},
        {"kv_lengths": lengths, "causal": True, "scale": -0.05},
        {"mask": seen},
        {"mask": bias, "scale": 0.0},
    ):
        check_attention(k, *inputs, has_e4m3, **options)


def check_hidden_keys(k, head_dim, dtype, device):
    q, key, v = attention_inputs(1, 20, 280, 2, 1, head_dim, dtype, device)
    valid = torch.arange(280, device=device) < 135
    lengths = torch.tensor([135], dtype=torch.int32, device=device)
    for options, stale in (
        ({"mask": valid}, 6e4),
        ({"mask": ~valid * -10000.0}, 6e4),
        ({"kv_lengths": lengths}, math.nan),
    ):
        spoiled = [each.masked_fill(~valid[:, None, None], stale) for each in (key, v)]
        assert torch.equal(*(k.attention(q, *each, int8=True, **options) for each in ((key, v), spoiled)))


def check_huge_scores(k, head_dim, device, size):
    """Each query is a multiple of one key, which takes all of its weight."""
    key, v = torch.randn(2, 1, 300, 1, head_dim, device=device).bfloat16()
    key = key / key.norm(dim=-1, keepdim=True) * head_dim**0.5 * size
    chosen = torch.randperm(300, device=device)[:40]
    out = k.attention(key[:, chosen], key, v, int8=True)
    assert ((out - v[:, chosen]).norm(dim=-1) < 0.05 * v[:, chosen].norm(dim=-1)).all()


def check_nans(k, device):
    q, key, v = attention_inputs(1, 20, 260, 4, 4, 64, torch.float16, device)
    q[0, 7, 0, 33], key[0, 200, 1, 5], v[0, 130, 2, 9] = math.nan, math.nan, math.nan
    expected = torch.zeros_like(q, dtype=torch.bool)
    expected[0, 7, 0], expected[0, :, 1], expected[0, :, 2, 9] = True, True, True
    assert torch.equal(k.attention(q, key, v, int8=True).isnan(), expected)
