"""When the backward ops run, what they keep, and how they get on with the rest of PyTorch."""

import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.accuracy import as_tuple
from tests.backward_kernels import ON_A_GPU, running
from tests.gpu_checks import assert_same, gpu_major
from tests.ops.backward_forms import FORM, FORMS, backward_ops, gradients_of_some
from tests.ops.probes import Calls
from tests.ops.row_ops import EXACT

each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.op.name)


@pytest.fixture(params=["reference", ON_A_GPU])
def device(k, request):
    with running(k, request.param) as device:
        yield device


@each_form
def test_odd_widths_and_empty_inputs_are_left_to_the_reference(k, device, form):
    for sizes in [(2, 3, 1), (2, 5, 769), (3, 0, 2520)]:
        assert form.check(k, form.op.inputs(sizes, torch.bfloat16, device)) == []


@pytest.mark.parametrize(
    ("name", "width", "parameter_dtype"),
    [("rmsnorm", 8200, None), ("adaln-sample", 16, torch.float32), ("rope", 16, torch.float16)],
)
def test_wide_rows_and_some_mixed_dtypes_are_left_to_the_reference(k, device, name, width, parameter_dtype):
    inputs = FORM[name].op.inputs((2, 3, width), torch.bfloat16, device, parameter_dtype=parameter_dtype)
    assert FORM[name].check(k, inputs) == []


@pytest.mark.parametrize("form", [form for form in FORMS if form.frozen], ids=lambda form: form.op.name)
def test_gradients_that_no_kernel_has_are_left_to_the_reference(k, device, form):
    inputs = form.op.inputs((2, 3, 16), torch.bfloat16, device)
    assert form.check(k, inputs, trained=range(len(inputs))) == []


def test_a_modulation_of_one_column_is_left_to_the_reference(k, device):
    form = FORM["adaln-one-row"]
    x, scale, shift = form.op.inputs((2, 3, 16), torch.float32, device)
    assert form.check(k, [x, scale[:1], shift]) == form.check(k, [x, scale, shift[..., :1]]) == []


@each_form
def test_a_device_that_does_not_take_the_path_recomputes(k, form, monkeypatch):
    monkeypatch.setattr(k.dispatch.paths, "takes", lambda path, device: path != "backward")
    assert form.check(k, form.op.inputs((2, 3, 16), torch.bfloat16, "cpu")) == []


@pytest.mark.gpu
def test_a_gpu_takes_the_path_only_where_it_is_proven(k):
    form = FORM["rmsnorm"]
    is_proven = gpu_major() in k.dispatch.paths.PROVEN_ON["backward"]
    assert form.check(k, form.op.inputs((2, 3, 16), torch.bfloat16, "cuda")) == ["norm"] * is_proven


@each_form
def test_second_derivatives(k, device, form):
    def second(function, inputs):
        def first(*tensors):
            outputs = as_tuple(function(*tensors))
            loss = sum(each.sin().sum() for each in outputs)
            return torch.autograd.grad(loss, [tensors[index] for index in trained], create_graph=True)

        return [each.double() for each in gradients_of_some(first, inputs, seeds, trained)]

    inputs, trained = form.op.inputs((2, 3, 16), torch.float32, device), form.trained()
    seeds = [torch.randn_like(inputs[index]) for index in trained]
    ours = second(lambda *t: form.op.call(k, *t), inputs)
    exact = second(lambda *t: form.op.formula(EXACT, *t), [each.double() for each in inputs])
    for got, expected in zip(ours, exact, strict=True):
        assert (got - expected).norm() <= 1e-5 * expected.norm()


def test_a_vectorized_jacobian(k, device):
    x, weight = FORM["rmsnorm"].op.inputs((1, 2, 8), torch.float32, device)
    ours, exact = (
        torch.autograd.functional.jacobian(function, (x, weight), vectorize=True)
        for function in (lambda *t: k.rmsnorm(*t, 1e-5), lambda x, weight: EXACT.rms(x) * weight)
    )
    torch.testing.assert_close(ours, exact)


@pytest.mark.parametrize("used", [0, 1])
def test_one_of_two_results_is_used_and_the_inputs_get_gradients_of_their_own(k, device, used):
    def accumulated(function):
        leaves = [each.clone().requires_grad_() for each in inputs]
        function(*leaves)[used].square().sum().backward()
        leaves[0].square().sum().backward()  # adds to the first gradient in place
        return [torch.zeros_like(each) if each.grad is None else each.grad for each in leaves]

    op = FORM["add_rmsnorm"].op
    inputs = op.inputs((2, 3, 16), torch.float32, device)
    torch.testing.assert_close(
        accumulated(lambda *t: op.call(k, *t)), accumulated(lambda *t: op.formula(EXACT, *t))
    )


@pytest.mark.parametrize("name", ["rope_qk", "add_adaln-gated-sample", "gated_add"])
def test_activations_that_no_gradient_needs_are_not_kept(k, device, name):
    inputs = FORM[name].op.inputs((2, 3, 16), torch.float32, device)
    inputs[:2] = [each.requires_grad_() * 2 for each in inputs[:2]]
    storages = [weakref.ref(each.untyped_storage()) for each in inputs[:2]]
    outputs = as_tuple(FORM[name].op.call(k, *inputs))
    del inputs
    assert outputs[0].grad_fn is not None
    assert [each() for each in storages] == [None, None]


def test_the_sum_may_be_changed_in_place(k, device):
    x = torch.randn(2, 16, device=device, requires_grad=True)
    normed, total = k.add_rmsnorm(x, x, eps=1e-5)
    total += 1
    ours, exact = (
        torch.autograd.grad((first.sin() + second.square()).sum(), x)
        for first, second in ((normed, total), (EXACT.rms(2 * x), 2 * x + 1))
    )
    torch.testing.assert_close(ours, exact)


@each_form
def test_the_backward_ops_pass_opcheck(k, device, form):
    inputs = form.op.inputs((2, 3, 16), torch.bfloat16, device, "permuted")
    for trained in (form.trained(), [0]):
        with Calls() as calls:
            form.gradients(k, inputs, form.seeds(inputs, "permuted"), trained)
        op, args = next(each for each in calls.seen if each[0].__name__.endswith("_backward.default"))
        args = [each.detach() if torch.is_tensor(each) else each for each in args]
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


@each_form
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(k, device, form, reentrant):
    inputs = form.op.inputs((2, 3, 16), torch.bfloat16, device)
    seeds = form.seeds(inputs)
    leaves = [each.clone().requires_grad_(index not in form.frozen) for index, each in enumerate(inputs)]
    outputs = checkpoint(lambda *t: form.op.call(k, *t), *leaves, use_reentrant=reentrant)
    with Calls() as calls:
        torch.autograd.backward(outputs, seeds)
    assert backward_ops(calls) == form.kernels
    assert_same([each.grad for each in leaves if each.requires_grad], form.gradients(k, inputs, seeds))


COMPILED = ["add_rmsnorm", "add_adaln-gated-sample", "add_adaln-gated-layer", "geglu", "norm_rope_qk-compact"]


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_whole_at_two_lengths(k, device, name, backend):
    torch.compiler.reset()
    form = FORM[name]
    compiled = torch.compile(lambda *t: form.op.call(k, *t), fullgraph=True, backend=backend)
    for tokens in (6, 10):
        inputs = form.op.inputs((2, tokens, 32), torch.bfloat16, device)
        seeds = form.seeds(inputs)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            ours = gradients_of_some(compiled, inputs, seeds, form.trained())
        assert any(event.name.endswith(f"::{form.kernels[0]}_backward") for event in profile.events())
        assert_same(ours, form.gradients(k, inputs, seeds))
