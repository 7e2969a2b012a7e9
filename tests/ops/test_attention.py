"""`attention` on the CPU, and on every kernel that the GPU can run."""

import math

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.accuracy import assert_accurate
from tests.ops.attention_oracle import check, make_inputs, written_out
from tests.ops.row_ops import LAYOUTS

# (queries, keys): tiles of queries, and the decode kernel with its keys split.
BOTH_KERNELS = pytest.mark.parametrize(("queries", "keys"), [(213, 403), (2, 403)], ids=["prefill", "decode"])


@pytest.fixture
def new(path):
    """Makes q, k and v for the path that is forced."""
    return lambda *sizes, **options: make_inputs(*sizes, *path, **options)


def test_every_head_size(k, new):
    for size in range(8, 257, 8):
        check(k, *new(1, 113, 203, 2, 1, size), causal=size % 16 == 0)
        check(k, *new(1, 1, 300, 4, 2, size))


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 200}], ids=str)
def test_many_tiles(k, new, size, options):
    check(k, *new(2, 700, 700, 4, 2, size), **options)
    check(k, *new(2, 1, 9000, 8, 2, size), **options)


@settings(max_examples=60)
@given(
    batch=st.integers(1, 3),
    queries=st.integers(1, 17) | st.integers(1, 420),
    keys=st.integers(1, 20) | st.integers(1, 600),
    heads=st.sampled_from([(1, 1), (3, 3), (6, 2), (20, 1)]),
    size=st.sampled_from([16, 40, 64, 72, 128, 160]),
    layout=st.sampled_from(["contiguous"] * 3 + LAYOUTS),
    causal=st.booleans(),
    window=st.none() | st.integers(1, 300),
    mask_dtype=st.sampled_from([None, None, torch.bool, torch.float32, "same"]),
    mask_spans=st.tuples(*[st.booleans()] * 4),
    has_lengths=st.booleans(),
)
def test_any_combination(
    k, new, batch, queries, keys, heads, size, layout, causal, window, mask_dtype, mask_spans, has_lengths
):
    torch.manual_seed(0)
    q, key, value = new(batch, queries, keys, *heads, size, layout=layout)
    options = {"causal": causal, "window": window}
    if mask_dtype is not None:
        shape = [
            full if spans else 1
            for full, spans in zip((batch, heads[0], queries, keys), mask_spans, strict=True)
        ]
        noise = torch.randn(shape, device=q.device).to(q.dtype)
        additive = noise.masked_fill(noise < -1, -math.inf)
        options["mask"] = {torch.bool: noise > -0.5, torch.float32: additive.float(), "same": additive}[
            mask_dtype
        ]
    if has_lengths:
        options["kv_lengths"] = torch.randint(keys + 1, (batch, 2), device=q.device, dtype=torch.int32)[:, 0]
    check(k, q, key, value, **options)


@BOTH_KERNELS
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("slope", [-0.5, -0.05, 0.05, 0.5])
def test_scores_that_climb_or_fall_from_tile_to_tile(k, new, queries, keys, size, slope):
    """These overflow, or underflow, any reference that is not kept up to date."""
    q, key, value = new(1, queries, 3 * keys, 2, 2, size)
    q[:, ::2, :, 0] = math.sqrt(size)
    key[..., 0] = slope * torch.arange(3 * keys, device=q.device)[:, None]
    check(k, q, key, value)


@pytest.mark.parametrize("queries", [1, 1500])
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("magnitude", [1e3, 4e3, 3e4, 1e7])
def test_huge_scores_give_one_hot_rows(k, new, queries, size, magnitude):
    q, key, value = new(1, queries, 1500, 2, 2, size)
    magnitude = min(magnitude, torch.finfo(q.dtype).max / 12)
    q, key = q * magnitude, key * magnitude
    everything = torch.ones(1500, dtype=torch.bool, device=q.device)
    for options in ({}, {"causal": True}, {"mask": everything}):
        out, lse = k.attention(q, key, value, return_lse=True, **options)
        exact_out, exact_lse = written_out(q.double(), key.double(), value.double(), **options)
        assert out.isfinite().all()
        # fp32 may rank a row's two best scores the other way, once in some ten thousand rows.
        assert (~out.double().isclose(exact_out, rtol=2**-6, atol=2**-9).all(-1)).sum() <= queries // 1000
        torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=1e-4 * magnitude**2)


@BOTH_KERNELS
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_that_tie_give_the_mean(k, new, queries, keys, sign):
    q, key, value = new(1, queries, keys, 2, 2, 64)
    q, key = torch.full_like(q, 3000 * sign), torch.full_like(key, 2048)
    expected = value.float().mean(1, keepdim=True).expand(q.shape)
    torch.testing.assert_close(k.attention(q, key, value).float(), expected, rtol=0.01, atol=1e-3)


def test_any_integer_is_a_window_and_any_real_number_a_scale(k, new):
    inputs = new(1, 20, 30, 2, 1, 64)
    expected = k.attention(*inputs, causal=True, scale=0.25)
    for window in (2**63 - 1, 2**63, 10**30, numpy.int64(30)):
        assert torch.equal(k.attention(*inputs, window=window, scale=numpy.float32(0.25)), expected)


@BOTH_KERNELS
@pytest.mark.parametrize("scale", [1.0, 0.0, -0.1])
def test_scales(k, new, queries, keys, scale):
    check(k, *new(1, queries, keys, 2, 1, 64), scale=scale, causal=True)


@BOTH_KERNELS
def test_a_query_that_sees_no_key_gets_zeros(k, new, queries, keys):
    q, key, value = new(2, queries, keys, 2, 2, 64)
    mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
    mask[1] = False
    check(k, q, key, value, mask=mask)
    check(k, q, key, value, mask=torch.tensor([True, False], device=q.device).view(2, 1, 1, 1))
    check(k, q, key[:, :1], value[:, :1], causal=True)
    check(k, q, key[:, :0], value[:, :0])


@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("form", ["boolean", "ltx", "lowest"])
def test_masked_keys_do_not_reach_the_output(k, new, queries, form):
    q, key, value = new(2, queries, 128, 4, 4, 64)
    valid = torch.arange(128, device=q.device) % 20 == 3
    penalty = -10000 if form == "ltx" else torch.finfo(q.dtype).min
    mask = valid if form == "boolean" else (~valid).to(q.dtype) * penalty
    before = k.attention(q, key, value, mask=mask)
    check(k, q, key, value, mask=mask)
    key[:, ~valid], value[:, ~valid] = 7, -3000
    assert valid.sum() == 7
    assert torch.equal(k.attention(q, key, value, mask=mask), before)


@BOTH_KERNELS
@pytest.mark.parametrize("size", [64, 128])
def test_a_cache_may_hold_nan_past_its_length(k, new, queries, keys, size):
    q, key, value = new(6, queries, keys, 2, 1, size)
    lengths = torch.tensor([-5, 0, 1, 256, 301, keys + 9], dtype=torch.int32, device=q.device)
    stale = torch.arange(keys, device=q.device) >= lengths[:, None]
    key[stale], value[stale] = math.nan, math.nan
    for causal in (False, True):
        check(k, q, key, value, kv_lengths=lengths, causal=causal)


@BOTH_KERNELS
def test_nan_in_a_key_is_not_lost(k, new, queries, keys):
    q, key, value = new(1, queries, keys, 2, 2, 64)
    key[0, 7, 0, 0] = math.nan
    out = k.attention(q, key, value, return_lse=True)[0]
    assert out[:, :, 0].isnan().all()
    assert out[:, :, 1].isfinite().all()


def test_the_last_query_sees_the_last_key(k, new):
    q, key, value = new(1, 2, 5, 1, 1, 8)
    value[:] = torch.arange(5, device=q.device)[:, None, None]
    assert k.attention(q * 0, key, value, causal=True)[0, :, 0, 0].tolist() == pytest.approx([1.5, 2])
    assert k.attention(q * 0, key, value, window=2)[0, :, 0, 0].tolist() == pytest.approx([2.5, 3.5])


def test_empty_batches_and_no_queries(k, new):
    for sizes in ((3, 0, 5), (0, 4, 5)):
        out, lse = k.attention(*new(*sizes, 2, 1, 40), return_lse=True)
        assert (out.shape, lse.shape) == ((*sizes[:2], 2, 40), (sizes[0], 2, sizes[1]))
    check(k, *new(1, 3, 5, 2, 1, 40))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("with_lse", [False, True])
@pytest.mark.parametrize("form", ["plain", "causal", "window", "bias", "lengths"])
def test_gradients(k, device, dtype, with_lse, form):
    inputs = make_inputs(2, 40, 40 if form == "causal" else 33, 4, 2, 32, dtype, device)
    if form == "bias":
        inputs.append(torch.randn(2, 1, 1, 33, device=device, dtype=dtype))
    lengths = torch.tensor([0, 20], dtype=torch.int32, device=device)
    options = {"causal": {"causal": True}, "window": {"window": 5}, "lengths": {"kv_lengths": lengths}}.get(
        form, {}
    )
    seed = torch.randn_like(inputs[0])

    def gradients(attend, tensors):
        leaves = [each.detach().requires_grad_() for each in tensors]
        out, lse = attend(*leaves[:3], mask=leaves[3] if form == "bias" else None, **options)
        loss = (out * seed).sum() + (lse.nan_to_num(neginf=0).sum() if with_lse else 0)
        return torch.autograd.grad(loss, leaves)

    def ours(*tensors, **arguments):
        result = k.attention(*tensors, return_lse=with_lse, **arguments)
        return result if with_lse else (result, None)

    oracle = gradients(written_out, [each.double() for each in inputs])
    assert_accurate(gradients(ours, inputs), gradients(written_out, inputs), oracle, longest_sum=160)


@pytest.mark.parametrize("return_lse", [False, True])
def test_opcheck(k, device, return_lse):
    inputs = [
        each.requires_grad_() for each in make_inputs(2, 9, 12, 4, 2, 16, torch.float32, device, "permuted")
    ]
    lengths = torch.tensor([12, 10], dtype=torch.int32, device=device)
    torch.library.opcheck(
        k._ops.ops.attention.default, (*inputs, None, lengths, 0.25, True, 0, return_lse, 0)
    )


def test_compiles_whole_at_two_lengths(k, device):
    torch.compiler.reset()
    compiled = torch.compile(k.attention, fullgraph=True, backend="aot_eager")
    for length in (20, 50):
        inputs = make_inputs(2, length, length, 4, 2, 64, torch.bfloat16, device)
        assert torch.equal(compiled(*inputs, window=length // 2), k.attention(*inputs, window=length // 2))


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("q must be float16, bfloat16 or float32", lambda t: {"q": t["q"].long()}),
        (r"q must be \[B, S, H, D\]", lambda t: {"q": t["q"][0]}),
        ("q must have a head_dim that is a multiple of 8, up to 256", lambda t: {"q": t["q"][..., :12]}),
        ("q must have a head_dim", lambda t: {"q": t["q"].repeat(1, 1, 1, 17)}),
        ("k is torch.float16", lambda t: {"k": t["k"].half()}),
        ("k is on meta", lambda t: {"k": t["k"].to("meta")}),
        ("k must have shape", lambda t: {"k": t["k"][:1]}),
        ("k must have a number of heads that divides", lambda t: {"q": t["q"][:, :, :3]}),
        ("v must have shape", lambda t: {"v": t["v"][..., :8]}),
        ("mask must be a bool", lambda t: {"mask": t["q"].new_ones(3, 5).long()}),
        ("mask has shape", lambda t: {"mask": t["q"].new_ones(2, 5)}),
        ("kv_lengths must be an int32", lambda t: {"kv_lengths": t["q"].new_ones(2).long()}),
        ("kv_lengths must have shape", lambda t: {"kv_lengths": t["q"].new_ones(3).int()}),
        ("window must be a positive integer", lambda t: {"window": 0}),
        ("scale must be a number", lambda t: {"scale": "auto"}),
    ],
)
def test_errors_name_the_argument(k, device, message, change):
    tensors = dict(zip("qkv", make_inputs(2, 3, 5, 4, 2, 16, torch.float32, device), strict=True))
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        k.attention(**{**tensors, **change(tensors)})
    check(k, *tensors.values())
