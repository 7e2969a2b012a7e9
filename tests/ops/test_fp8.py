"""The FP8 ops, on the CPU and on Hopper."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.accuracy import as_tuple
from tests.ops.fp8_forms import (
    BY_NAME,
    FORMS,
    Inputs,
    assert_quantized,
    attention_inputs,
    check_attention,
    restored,
    to_fp8,
    uneven,
)
from tests.ops.probes import Calls
from tests.ops.row_ops import LAYOUTS, random_tensor

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)


def normalized(x, weight):
    return x.double() / (x.double().square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight.double()


@each_dtype
@pytest.mark.parametrize("width", [16, 48, 576, 1040, 2048, 14336, 32768])
def test_quantize(k, fp8_device, dtype, width):
    x = uneven((3, 7, width), dtype, fp8_device)
    assert_quantized(k.ops.quantized.FP8.quantize(x), x.double())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_quantize_reads_any_layout(k, fp8_device, layout):
    x = random_tensor((2, 5, 80), torch.bfloat16, fp8_device, layout)
    assert_quantized(k.ops.quantized.FP8.quantize(x), x.double())


def test_a_row_does_not_depend_on_its_neighbours(k, fp8_device):
    x = uneven((600, 576), torch.bfloat16, fp8_device)
    parts = zip(*map(k.ops.quantized.FP8.quantize, x.split(255)), strict=True)
    for whole, pieces in zip(k.ops.quantized.FP8.quantize(x), parts, strict=True):
        assert torch.equal(whole.float(), torch.cat([each.float() for each in pieces]))


def test_rows_of_zeros_tiny_huge_and_broken_values(k, fp8_device):
    x = torch.linspace(-1, 1, 32) * torch.tensor([0, 6e-38, 1000, 3e38, 1, 1])[:, None]
    x[4, 3], x[5, 3] = math.nan, math.inf
    x = x.to(fp8_device, torch.bfloat16)
    values, scales, _ = k.ops.quantized.FP8.quantize(x)
    back = restored(values, scales)
    assert not back[0].any()
    assert values[2:4].float().abs().amax(-1).tolist() == [448, 448]
    torch.testing.assert_close(back[1:4], x[1:4].double(), rtol=2**-4, atol=0)
    assert back[4:, 3].isnan().all()


# Past 8,192 values, or on a strided row, the kernels take two steps and round to 16 bits between them.
@each_dtype
@pytest.mark.parametrize(
    ("width", "layout"),
    [
        (16, "contiguous"),
        (576, "contiguous"),
        (2048, "contiguous"),
        (8208, "contiguous"),
        *((64, each) for each in LAYOUTS),
    ],
)
@pytest.mark.parametrize("per_token", [False, True])
def test_norms(k, fp8_device, dtype, width, layout, per_token):
    def new(*shape):
        return random_tensor((*shape, width), dtype, fp8_device, layout)

    ops, x, residual, weight = k.ops.quantized.FP8, new(2, 5), new(2, 5), new()
    slack = 2**-18 if layout == "contiguous" and width <= 8192 else torch.finfo(dtype).eps
    assert_quantized(ops.rmsnorm(x, weight, 1e-6), normalized(x, weight), slack)

    *rows, total = ops.add_rmsnorm(x, residual, weight, 1e-6)
    assert torch.equal(total, x + residual)
    assert_quantized(rows, normalized(total, weight), slack)

    scale, shift = (new(2, 5 if per_token else 1) for _ in range(2))
    scale_table, shift_table = new(), new()
    exact = normalized(x, torch.ones(())) * (1 + scale.double() + scale_table) + shift.double() + shift_table
    assert_quantized(ops.adaln(x, scale, scale_table, shift, shift_table, None, 1e-6, False), exact, slack)
    exact += (
        normalized(x - x.double().mean(-1, keepdim=True), torch.ones(())) - normalized(x, torch.ones(()))
    ) * (1 + scale.double() + scale_table)
    assert_quantized(ops.adaln(x, scale, scale_table, shift, shift_table, None, 1e-6, True), exact, slack)
    exact = normalized(x, torch.ones(())) * (1 + scale.double()) + shift.double()
    assert_quantized(ops.adaln(x, scale, None, shift, None, None, 1e-6, False), exact, slack)


@each_dtype
def test_a_norm_whose_many_rows_share_their_modulation(k, fp8_device, dtype):
    x, scale, shift = (random_tensor((2, rows, 1104), dtype, fp8_device) for rows in (2001, 1, 1))
    table = x[0, 0]
    exact = normalized(x, torch.ones(())) * (1 + scale.double() + table) + shift.double() + table
    assert_quantized(
        k.ops.quantized.FP8.adaln(x, scale, table, shift, table, None, 1e-6, False), exact, 2**-18
    )
    exact = normalized(x, torch.ones(())) * (1 + scale.double()) + shift.double()
    assert_quantized(k.ops.quantized.FP8.adaln(x, scale, None, shift, None, None, 1e-6, False), exact, 2**-18)


# A head_dim of 24 or 256, or a single query, takes two steps on the GPU.
@each_dtype
@pytest.mark.parametrize("head_dim", [16, 24, 64, 80, 128, 256])
@pytest.mark.parametrize(
    ("queries", "keys", "form"),
    [(203, 113, "plain"), (401, 401, "causal"), (200, 40, "mask"), (1, 300, "plain")],
)
def test_attention(k, fp8_device, dtype, head_dim, queries, keys, form):
    inputs = attention_inputs((3, queries, keys, head_dim), dtype, fp8_device)
    mask = torch.rand(3, 1, 1, keys, device=fp8_device) < 0.7 if form == "mask" else None
    check_attention(k, *inputs, mask, form == "causal")


def test_attention_takes_a_samples_scale_from_its_own_values(k, fp8_device):
    q, key, v = attention_inputs((4, 70, 300, 64), torch.bfloat16, fp8_device)
    v = v.clamp(-1, 1).transpose(1, 2).contiguous().transpose(1, 2)
    v[0], v[1, 299, 1, 63], v[2, 128, 0, 0], v[3, 5, 1, 7] = 0, -448, 450, math.inf
    values, scales = k.ops.fp8.attention_fp8(q, key, v, None, 0.125, False)
    assert scales.tolist() == [[each] * 70 for each in (2**-126, 1, 2, math.inf)]
    back = restored(values, scales)
    assert not back[0].any() and back[1:3].isfinite().all() and back[3].isnan().all()


def test_a_later_token_changes_no_rounding_of_causal_attention(k, fp8_device):
    q, key, v = attention_inputs((1, 90, 90, 64), torch.bfloat16, fp8_device)
    v = 1 + v.abs().clamp(max=3)
    before = restored(*k.ops.fp8.attention_fp8(q, key, v, None, 0.125, True))
    v[:, -1] = 1e9
    after = restored(*k.ops.fp8.attention_fp8(q, key, v, None, 0.125, True))
    assert torch.equal(after[:, :-1], before[:, :-1])


@pytest.mark.parametrize("form", ["boolean", "ltx"])
def test_values_under_a_mask_have_no_effect(k, fp8_device, form):
    q, key, v = attention_inputs((2, 70, 128, 64), torch.bfloat16, fp8_device)
    valid = (torch.arange(128, device=fp8_device) < 7).view(1, 1, 1, -1)
    mask = valid if form == "boolean" else ~valid * q.new_tensor(-10000)
    before = restored(*k.ops.fp8.attention_fp8(q, key, v, mask, 0.125, False))
    v[:, 7:] *= 1e6
    assert torch.equal(restored(*k.ops.fp8.attention_fp8(q, key, v, mask, 0.125, False)), before)


@each_dtype
@pytest.mark.parametrize("width", [16, 2048, 8208])
@pytest.mark.parametrize("rows", [[5], [8, 0, 3, 1, 200, 7, 64, 9]])
def test_a_stack_of_matrices_has_the_bits_of_each_alone(k, fp8_device, dtype, width, rows):
    matrices = [torch.randn(count, width, device=fp8_device).to(dtype) for count in rows]
    alone = zip(*map(k.ops.quantized.FP8.quantize, matrices), strict=True)
    for stacked, parts in zip(k.ops.quantized.FP8.quantize_stack(matrices), alone, strict=True):
        assert torch.equal(stacked.float(), torch.cat([each.float() for each in parts]))


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (40, 0)])
def test_attention_of_nothing(k, fp8_device, queries, keys):
    inputs = attention_inputs((2, queries, keys, 64), torch.bfloat16, fp8_device)
    back = restored(*k.ops.fp8.attention_fp8(*inputs, None, 0.125, False))
    assert back.shape == (2, queries, 256) and not back.any()


@each_dtype
@each_form
def test_products(k, fp8_device, form, dtype):
    for sizes in ((2, 113, 336, 208), (1, 1, 16, 16), (3, 70, 144, 784)):
        form.check(k, Inputs.draw(k, sizes, dtype, fp8_device))


@settings(max_examples=25)
@given(
    form=st.sampled_from(FORMS[:-1]),
    sizes=st.tuples(
        st.integers(1, 3),
        st.integers(1, 250),
        st.integers(1, 40).map(lambda n: 8 * n),
        st.integers(1, 40).map(lambda n: 16 * n),
    ),
)
def test_products_of_any_size(k, fp8_device, form, sizes):
    torch.manual_seed(0)
    form.check(k, Inputs.draw(k, sizes, torch.bfloat16, fp8_device))


@each_form
def test_factors_without_scales_are_quantized_by_the_gemm(k, fp8_device, form):
    inputs = Inputs.draw(k, (2, 37, 48, 80), torch.bfloat16, fp8_device)

    def given_as(make):
        def factor(rows):
            return make(restored(*rows).bfloat16())

        return inputs._replace(
            x=factor(inputs.x), layers=[(factor(each), bias) for each, bias in inputs.layers]
        )

    ahead = form.call(k, given_as(k.ops.quantized.FP8.quantize))
    inside = form.call(k, given_as(lambda rows: (rows, None, None)))
    for first, second in zip(as_tuple(ahead), as_tuple(inside), strict=True):
        assert torch.equal(first.float(), second.float())


def test_an_output_that_reaches_its_bound_is_not_clamped(k, fp8_device):
    inputs = Inputs.draw(k, (1, 32, 32, 64), torch.bfloat16, fp8_device)
    # Every token is a row of the weights, and all its values but one round upwards.
    rows = torch.full((32, 64), 272.5, device=fp8_device).fill_diagonal_(448).bfloat16() / 64
    parallel = inputs._replace(
        x=k.ops.quantized.FP8.quantize(rows[None]),
        layers=[(k.ops.quantized.FP8.quantize(rows), inputs.layers[0][1])] * 3,
    )
    BY_NAME["to-fp8"].check(k, parallel)
    assert 256 < to_fp8(k, parallel)[0].float().max() < 448


def test_the_bound_loses_next_to_nothing_to_underflow(k, fp8_device):
    inputs = Inputs.draw(k, (1, 16, 256, 2048), torch.bfloat16, fp8_device)
    plain, exact = BY_NAME["to-fp8"].expected(inputs)
    values, scales = to_fp8(k, inputs)
    # The same grid of values, moved down by powers of two until the row just fits.
    tight = scales * 2 ** (plain.float().abs().amax(-1) / 448 / scales).log2().ceil()
    best = restored((plain / tight[..., None]).to(values.dtype), tight)
    assert (restored(values, scales) - exact).norm() < 1.02 * (best - exact).norm()


@each_form
def test_no_tokens(k, fp8_device, form):
    result = form.call(k, Inputs.draw(k, (3, 0, 16, 32), torch.bfloat16, fp8_device))
    assert as_tuple(result)[0].shape == (3, 0, 16)


def test_fakes_and_schemas(k, fp8_device):
    ops, x = k.ops.quantized.FP8, uneven((2, 3, 32), torch.float16, fp8_device)
    inputs, row = Inputs.draw(k, (2, 3, 16, 32), torch.float16, fp8_device), x[0, 0]
    with Calls() as calls:
        ops.quantize(x), ops.rmsnorm(x, row, 1e-6), ops.add_rmsnorm(x, x, row, 1e-6)
        ops.adaln(x, x, row, x, row, None, 1e-6, False)
        k.ops.fp8.attention_fp8(
            *attention_inputs((2, 40, 9, 16), torch.float16, fp8_device), None, 0.25, False
        )
        for form in FORMS:
            form.call(k, inputs)
    ours = [(function, args) for function, args in calls.seen if function.namespace != "aten"]
    assert len(ours) == 5 + len(FORMS)
    for function, args in ours:
        torch.library.opcheck(function, args, test_utils=("test_faketensor", "test_aot_dispatch_dynamic"))


@pytest.mark.parametrize(
    ("width", "dtype"), [(24, torch.bfloat16), (32784, torch.bfloat16), (32, torch.float32)]
)
def test_rows_that_cannot_be_quantized(k, fp8_device, width, dtype):
    with pytest.raises(ValueError, match=r"^x must"):
        k.ops.quantized.FP8.quantize(torch.ones(2, width, dtype=dtype, device=fp8_device))


def test_there_is_no_gradient(k, fp8_device):
    x = torch.ones(2, 16, dtype=torch.bfloat16, device=fp8_device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="quantize_fp8 has no gradient"):
        k.ops.quantized.FP8.quantize(x)[1].sum().backward()
