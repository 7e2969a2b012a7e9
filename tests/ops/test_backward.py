"""The backward ops' values against fp64 oracles: as references, as emulated kernels, and on a GPU."""

import pytest
import torch

from tests.backward_kernels import ON_A_GPU, running
from tests.gpu_checks import assert_same
from tests.ops.backward_forms import FORM, FORMS, backward_ops
from tests.ops.probes import Calls
from tests.ops.row_ops import DTYPES, EXACT, LAYOUTS, random_tensor

each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.op.name)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def forms(*names):
    return pytest.mark.parametrize("form", [FORM[name] for name in names], ids=names)


# One of each kernel.
each_norm = forms("add_rmsnorm", "layernorm", "adaln-sample", "add_adaln-gated-sample", "gated_add")


@pytest.fixture(params=["reference", "emulated", "reversed", ON_A_GPU])
def device(k, request):
    with running(k, request.param, multiprocessors=2) as device:
        yield device


@pytest.fixture(params=["emulated", "reversed", ON_A_GPU])
def kernel_device(k, request):
    with running(k, request.param, multiprocessors=2) as device:
        yield device


@each_form
@each_dtype
def test_rows_within_a_warp_and_of_several(k, device, form, dtype):
    for sizes in [(2, 3, 8), (3, 5, 72), (2, 3, 1096)]:
        assert form.check(k, form.op.inputs(sizes, dtype, device)) == form.kernels


@each_norm
@pytest.mark.parametrize(
    "sizes", [(1, 1, 4096), (2, 5, 3072), (1, 3, 8192), (3, 70, 128), (1, 1100, 8), (9, 2, 1536)], ids=str
)
def test_blocks_that_take_one_row_or_many(k, kernel_device, form, sizes):
    assert form.check(k, form.op.inputs(sizes, torch.bfloat16, kernel_device)) == form.kernels


@forms("layernorm")
def test_more_partial_sums_than_one_round_of_loads(k, form):
    with running(k, "emulated", multiprocessors=132):
        assert form.check(k, form.op.inputs((1, 203, 2080), torch.float32, "cpu")) == form.kernels


@each_form
def test_views_of_inputs_and_of_gradients(k, device, form):
    for layout, seed_layout in zip(LAYOUTS, LAYOUTS[1:] + LAYOUTS[:1], strict=True):
        inputs = form.op.inputs((2, 3, 24), torch.bfloat16, device, layout)
        assert form.check(k, inputs, form.seeds(inputs, seed_layout)) == form.kernels


@each_form
def test_the_expanded_gradient_of_a_sum(k, device, form):
    inputs = form.op.inputs((2, 3, 40), torch.float16, device)
    ones = [seed.new_ones(()).expand_as(seed) for seed in form.seeds(inputs)]
    assert form.check(k, inputs, ones) == form.kernels


@forms("rmsnorm-bare", "gelu", "geglu")
@pytest.mark.parametrize("order", [(0,), (2, 0, 1, 3), (4, 2, 0, 3, 1, 5), (5, 4, 3, 2, 1, 0)], ids=str)
def test_any_number_of_dimensions_in_any_order(k, device, form, order):
    x = random_tensor([16, 2, 3, 2, 2, 16][-len(order) :], torch.bfloat16, device).permute(order)
    assert form.check(k, [x]) == form.kernels


@each_form
def test_each_input_trained_alone(k, device, form):
    inputs = form.op.inputs((2, 3, 16), torch.bfloat16, device)
    for index in form.trained():
        assert form.check(k, inputs, trained=[index]) == form.kernels


@forms("rmsnorm", "add_rmsnorm", "layernorm", "rope", "rope-pairs", "rope_qk-compact", "norm_rope_qk-compact")
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_fp32_weights_and_tables(k, device, form, dtype):
    for layout in ("sliced", "misaligned"):
        assert form.check(k, form.op.inputs((2, 3, 40), dtype, device, layout, torch.float32)) == form.kernels


@forms("layernorm", "adaln-sample")
@each_dtype
def test_a_weight_of_any_dtype(k, device, form, dtype):
    inputs = form.op.inputs((2, 3, 40), dtype, device)
    for weight_dtype in DTYPES:
        mixed = [each.to(weight_dtype) if each.dim() == 1 else each for each in inputs]
        assert form.check(k, mixed) == form.kernels


@forms("rope-pairs", "rope_qk-compact")
def test_a_head_with_an_odd_number_of_vectors(k, device, form):
    for dtype, half in [(torch.bfloat16, 4), (torch.bfloat16, 12), (torch.float32, 2), (torch.float32, 10)]:
        assert form.check(k, form.op.inputs((2, 3, half), dtype, device)) == form.kernels


@each_norm
def test_no_sum_is_spoiled_by_the_rows_past_the_end(k, kernel_device, form):
    """They repeat the last row, which here is far larger than the others."""
    inputs = form.op.inputs((2, 3, 24), torch.float32, kernel_device)
    seeds = form.seeds(inputs)
    seeds[0][:, -1] *= 1000
    assert form.check(k, inputs, seeds) == form.kernels


def test_a_nan_stays_in_its_row_and_its_sample(k, device):
    form = FORM["adaln-sample"]
    inputs = form.op.inputs((2, 3, 24), torch.bfloat16, device)
    inputs[0][0, -1, 5] = torch.nan
    grad_x, grad_scale, grad_shift, _ = form.gradients(k, inputs, form.seeds(inputs))
    assert grad_x.isnan().any(-1).tolist() == [[False, False, True], [False] * 3]
    assert grad_scale.isnan().any(-1).tolist() == [[True], [False]]
    assert grad_shift.isfinite().all()


def test_large_values_neither_overflow_nor_cancel(k, device):
    x = 26000 + 64 * random_tensor([2, 2048], torch.float16, device)
    assert FORM["rmsnorm-bare"].check(k, [x], [1000 * torch.randn_like(x)]) == ["norm"]
    assert FORM["layernorm-bare"].check(k, [torch.randn(16, 768, device=device) + 1000]) == ["norm"]


@forms("gelu", "gelu-tanh", "silu")
@each_dtype
def test_slopes_saturate(k, device, form, dtype):
    largest = torch.finfo(dtype).max
    x = torch.tensor([-largest, -6e4, -300, -120, 120, 300, 6e4, largest], dtype=dtype, device=device)
    assert torch.equal(form.gradients(k, [x], [torch.ones_like(x)])[0], (x > 0).to(dtype))


@forms("gelu", "gelu-tanh", "silu")
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_the_slope_at_every_16_bit_input_is_within_an_ulp(k, device, form, dtype):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    [ours] = form.gradients(k, [x], [torch.ones_like(x)])
    assert ours[x.isnan()].isnan().all()
    moderate = x.abs() < 300
    wide = x[moderate].double().requires_grad_()
    [exact] = torch.autograd.grad(form.op.formula(EXACT, wide).sum(), wide)
    torch.testing.assert_close(ours[moderate].double(), exact, rtol=torch.finfo(dtype).eps, atol=2e-7)


@each_norm
def test_sums_do_not_depend_on_the_order_of_threads_and_blocks(k, form):
    inputs = form.op.inputs((2, 23, 264), torch.float32, "cpu")
    seeds, results = form.seeds(inputs), []
    for runner in ("emulated", "reversed"):
        with running(k, runner):
            results.append(form.gradients(k, inputs, seeds))
    assert_same(*results)


@forms("rmsnorm", "layernorm")
def test_a_rows_gradient_does_not_depend_on_its_batch(k, kernel_device, form):
    x, *parameters = form.op.inputs((1, 20, 1096), torch.bfloat16, kernel_device)
    seed = torch.randn_like(x)
    parts = [
        form.gradients(k, [rows, *parameters], [seeds])[0]
        for rows, seeds in zip(x.split(7, 1), seed.split(7, 1), strict=True)
    ]
    assert_same(form.gradients(k, [x, *parameters], [seed])[0], torch.cat(parts, 1))


def test_the_bindings_refuse_what_would_leave_their_memory(k, kernel_device):
    def new(*shape, dtype=torch.bfloat16):
        return torch.ones(shape, dtype=dtype, device=kernel_device)

    def adaln(gate=None, scale=None, weight=None, update=None, wanted=0):
        scale = new(16) if scale is None else scale
        return ops.adaln_backward(
            x, None, x, update, gate, None, scale, None, x, None, weight, 0.1, False, wanted
        )

    ops, x, heads = k._ops.ops, new(2, 3, 16), new(1, 2, 3, 16)
    for message, call in [
        ("grad must have rows of whole", lambda: ops.silu_backward(new(2, 12), new(2, 12))),
        ("grad must have rows of whole", lambda: ops.silu_backward(new(0, 8), new(0, 8))),
        ("x has the wrong last dimension", lambda: ops.silu_backward(x, new(2, 3, 1))),
        ("x has the wrong last dimension", lambda: ops.geglu_backward(x, x, False)),
        ("up has a shape that does not", lambda: ops.swiglu_backward(x, x, new(2, 2, 16))),
        ("x must have the dtype", lambda: ops.gelu_backward(x, x.float(), False)),
        ("bias must be given", lambda: ops.norm_backward(x, None, x, None, None, 0.1, True, 2)),
        ("do not fit", lambda: ops.norm_backward(new(8200), None, new(8200), None, None, 0.1, True, 0)),
        ("scale must have the leading sizes", lambda: adaln(scale=new(3, 16), wanted=4)),
        ("update must be given", lambda: adaln(gate=x, wanted=1)),
        ("no kernel has all", lambda: adaln(gate=x, weight=new(16), wanted=64)),
        ("sin must have the dtype of cos", lambda: ops.rope_backward(heads, heads, heads.float(), False)),
        ("cos has the wrong last", lambda: ops.rope_backward(heads, heads[..., :8], heads, False)),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
    assert FORM["silu"].check(k, [x]) == ["silu"]


def test_the_probes_of_selftest_pass_on_the_kernels(k, kernel_device):
    for probe in k.diagnostics.gradients.PROBES:
        with Calls() as calls:
            k.diagnostics.trial.Trial(probe, torch.empty(0, device=kernel_device).device).run()
        assert backward_ops(calls)
