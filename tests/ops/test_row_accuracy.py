"""Values of the row ops against fp64 oracles."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.accuracy import as_tuple, assert_accurate
from tests.ops.row_ops import BY_NAME, DTYPES, EXACT, LAYOUTS, OPS, PLAIN, random_tensor, turn_grid

each_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@each_op
@each_dtype
def test_model_widths_and_odd_widths(k, device, op, dtype):
    for width in (1, 36, 64, 769, 1024, 2048, 3420, 4096, 20480):
        op.check(k, op.inputs((2, 7 if width < 4096 else 2, width), dtype, device))


@each_op
@settings(max_examples=40)
@given(
    sizes=st.tuples(
        st.integers(1, 3), st.integers(1, 40), st.integers(1, 80) | st.integers(1, 150).map(lambda n: 8 * n)
    ),
    dtype=st.sampled_from(DTYPES),
    parameter_dtype=st.sampled_from([None, None, *DTYPES]),
    layout=st.sampled_from(LAYOUTS),
)
def test_any_shape_layout_and_dtypes(k, device, op, sizes, dtype, parameter_dtype, layout):
    torch.manual_seed(0)
    op.check(k, op.inputs(sizes, dtype, device, layout, parameter_dtype))


@each_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_with_fp32_parameters_and_without(k, device, op, layout):
    for parameter_dtype in (None, torch.float32):
        op.check(k, op.inputs((3, 11, 256), torch.bfloat16, device, layout, parameter_dtype))


@each_op
def test_odd_lengths(k, device, op):
    op.check(k, op.inputs((2, 113, 203), torch.float16, device))


@each_op
def test_empty_input_gives_empty_output_and_the_next_op_works(k, device, op):
    for result in as_tuple(op.call(k, *op.inputs((3, 0, 2520), torch.bfloat16, device))):
        assert result.shape[:2] == (3, 0)
    op.check(k, op.inputs((1, 2, 16), torch.bfloat16, device))


@pytest.mark.parametrize("name", ["rmsnorm-bare", "layernorm-bare", "gelu", "geglu"])
@pytest.mark.parametrize("order", [(0,), (1, 0), (2, 0, 1, 3), (4, 2, 0, 3, 1, 5), (5, 4, 3, 2, 1, 0)])
def test_any_number_of_dimensions_in_any_order(k, device, name, order):
    x = random_tensor([4, 2, 6, 2, 4, 16][-len(order) :], torch.bfloat16, device).permute(order)
    BY_NAME[name].check(k, [x])


def test_modulation_that_broadcasts_over_alternate_dimensions(k, device):
    x, scale, shift = (
        random_tensor(shape, torch.float16, device)
        for shape in ([2, 3, 4, 5, 32], [2, 1, 4, 1, 32], [3, 1, 5, 1])
    )
    BY_NAME["adaln-token-layer"].check(k, [x, scale, shift])


def test_scalars_and_rows_of_no_width(k, device):
    assert k.gelu(torch.tensor(1.0, device=device)).item() == pytest.approx(0.8413447)
    assert k.rmsnorm(torch.ones(3, 0, device=device)).shape == (3, 0)
    assert k.geglu(torch.ones(3, 0, device=device)).shape == (3, 0)


def test_fp16_squares_do_not_overflow(k, device):
    x = torch.full((2, 2048), 26000.0, dtype=torch.float16, device=device)
    assert torch.equal(k.rmsnorm(x), torch.ones_like(x))


@pytest.mark.parametrize("width", [768, 769, 3000])
def test_layernorm_of_a_constant_row_is_zero_and_a_large_mean_does_not_cancel(k, device, width):
    assert not k.layernorm(torch.full((2, width), 1000.0, dtype=torch.float16, device=device)).any()
    BY_NAME["layernorm-bare"].check(k, [torch.randn(64, width, device=device) + 1000])


@each_dtype
def test_activations_saturate(k, device, dtype):
    x = torch.tensor([-40.0, -11, 11, 40], dtype=dtype, device=device).repeat(4)
    for approximate in ("tanh", "none"):
        torch.testing.assert_close(k.gelu(x, approximate), x.relu(), rtol=0, atol=1e-20)
    huge = torch.tensor([-6e4, 6e4], dtype=dtype, device=device).repeat(8)
    for result in (k.gelu(huge), k.gelu(huge, "tanh"), k.swiglu(huge, torch.ones_like(huge))):
        assert torch.equal(result, huge.relu())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gelu", "gelu-tanh", "silu"])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_every_16_bit_input_of_an_activation_is_within_an_ulp(k, name, dtype):
    x = torch.arange(-(2**15), 2**15, device="cuda").short().view(dtype)
    ours = BY_NAME[name].call(k, x).double()
    assert ours[x.isnan()].isnan().all()
    finite = x.isfinite()
    exact = BY_NAME[name].formula(EXACT, x[finite].double())
    torch.testing.assert_close(ours[finite], exact, rtol=torch.finfo(dtype).eps, atol=1e-7)


def test_add_rmsnorm_normalises_the_sum_that_it_returns(k, device):
    x, residual, weight = BY_NAME["add_rmsnorm"].inputs((2, 9, 2048), torch.bfloat16, device)
    normed, total = k.add_rmsnorm(x, residual, weight)
    assert torch.equal(total, x + residual)
    assert torch.equal(normed, k.rmsnorm(x + residual, weight))


@each_dtype
@pytest.mark.parametrize(
    ("grid", "axis_dims", "theta"),
    [((7, 16, 24), None, 10000.0), ((16000, 1, 1), (16, 24, 24), 256), ((2, 3, 4), (0, 62, 2), 1e6)],
)
def test_rope_3d_axes_and_large_angles(k, device, dtype, grid, axis_dims, theta):
    x = random_tensor([2, grid[0] * grid[1] * grid[2], 11, 64], dtype, device)
    ours = k.rope_3d(x, grid, axis_dims=axis_dims, theta=theta)
    plain = turn_grid(PLAIN, x, grid, axis_dims, theta)
    assert_accurate(ours, plain, turn_grid(EXACT, x.double(), grid, axis_dims, theta))


@pytest.mark.parametrize("width", [576, 769, 20480])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_rmsnorm_that_rounds_first_is_the_norm_times_its_weight(k, device, dtype, width):
    x, residual, weight = (
        random_tensor(shape, dtype, device) for shape in ((9, width), (9, width), (width,))
    )
    ops, expected = k.ops.norms, weight * k.rmsnorm(x + residual)
    assert torch.equal(ops.rmsnorm_op(x + residual, weight, 1e-6, True), expected)
    assert torch.equal(ops.add_rmsnorm_op(x, residual, weight, 1e-6, True)[0], expected)
    assert not torch.equal(k.rmsnorm(x + residual, weight), expected)


@pytest.mark.parametrize("width", [1536, 771])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_swiglu_that_rounds_first_is_silu_times_up(k, device, dtype, width):
    gate, up = (random_tensor((9, width), dtype, device) for _ in range(2))
    expected = k.ops.activations.silu(gate) * up
    assert torch.equal(k.ops.activations.swiglu_op(gate, up, True), expected)
    assert not torch.equal(k.swiglu(gate, up), expected)


@pytest.mark.parametrize("head_dim", [64, 6])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_rope_that_rounds_first_gives_transformers_bits(k, device, dtype, head_dim):
    query, key, cos, sin = (random_tensor((2, 9, heads, head_dim), dtype, device) for heads in (4, 2, 1, 1))
    results = k.ops.rope.rope_qk(query, key, cos, sin, False, True)
    for result, x in zip(results, (query, key), strict=True):
        first, second = x.chunk(2, dim=-1)
        assert torch.equal(result, x * cos + torch.cat([-second, first], dim=-1) * sin)
    assert not torch.equal(k.rope(query, cos, sin), results[0])
