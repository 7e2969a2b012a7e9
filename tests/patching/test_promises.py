"""What a patch promises, in every family: a patched model does whatever the stock one would."""

import copy
import gc
import inspect
import sys
import weakref

import pytest
import torch
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from torch.nn import functional

from tests.accuracy import assert_model_accurate
from tests.models.family_subjects import DIT, EVERY_FAMILY, SD15, SDXL, VAE
from tests.models.subjects import Llama, Ltx, assert_matches, counted, mark_of, patched_copy
from tests.models.workflows import Shrinking, before_and_after, prepare_and_unwrap, without_collector
from tests.patching.test_foreign_code import shrinking

SUBJECTS = {"ltx": Ltx(), "llama": Llama(), "qwen3": Llama("qwen3"), "vae": VAE}
SUBJECTS |= {repr(each): each for each in EVERY_FAMILY}
each_family = pytest.mark.parametrize("subject", SUBJECTS.values(), ids=SUBJECTS)


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """cuDNN would round fp32 convolutions to TF32, and take seconds to plan them."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


def pair(k, subject, device):
    stock = subject.build(device)
    return patched_copy(k, stock), stock


@each_family
def test_checkpointing_saves_as_much_memory_as_in_stock(k, device, subject):
    def saved_bytes(model):
        (getattr(model, "enable_gradient_checkpointing", None) or model.gradient_checkpointing_enable)()
        storages = {}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            subject.run(model.train(), device)
        return sum(each.nbytes() for each in storages.values())

    ours, stock = map(saved_bytes, pair(k, subject, device))
    assert 0 < ours <= stock


FUNCTIONS = ("linear", "scaled_dot_product_attention", "layer_norm", "group_norm", "gelu", "silu", "conv3d")


@each_family
@torch.no_grad()
def test_a_function_mode_is_obeyed(k, device, subject):
    models = pair(k, subject, device)
    usual = subject.run(models[1], device)
    with Shrinking(*(getattr(functional, name) for name in FUNCTIONS)):
        ours, stock = (subject.run(model, device) for model in models)
    assert not torch.allclose(stock, usual, atol=1e-3)
    assert_matches(ours, stock)


@pytest.mark.parametrize("subject", [DIT, SD15, SDXL], ids=repr)  # diffusers cannot perturb the others so
@before_and_after
@torch.no_grad()
def test_perturbed_attention(k, device, subject, patch_first):
    ours, stock = subject.build(device), subject.build(device)
    usual = subject.run(stock, device)
    blocks = next(name for name, _ in stock.named_modules() if name.endswith("transformer_blocks"))
    if patch_first:
        k.patch(ours, strict=True)
    for model in (ours, stock):
        skip = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}
        apply_layer_skip(model, LayerSkipConfig([0], blocks, **skip))
    k.patch(ours, strict=True)
    expected = subject.run(stock, device)
    result, ops = counted(lambda: subject.run(ours, device))
    assert not torch.equal(expected, usual)
    assert_matches(result, expected)
    assert ops


def replaceable(model):
    """(holder, name) of each forward, method and helper that a patched module's stock code names."""
    found = {}
    for module in filter(mark_of, model.modules()):
        functions = [(type(module), "forward")]
        functions += [(type(module.processor), "__call__")] if hasattr(module, "processor") else []
        functions += [(type(child), "forward") for child in module.children() if not list(child.children())]
        for cls, method in functions:
            found[cls, method] = True
            source = sys.modules[cls.__module__]
            for name in inspect.unwrap(getattr(cls, method)).__code__.co_names:
                if name.startswith(("apply_", "dispatch_")) and hasattr(source, name):
                    found[source, name] = True
                if name in ("gelu", "_norm", "_conv_forward") and hasattr(cls, name):
                    found[cls, name] = True
    return [*found, *((functional, name) for name in FUNCTIONS)]


@pytest.mark.parametrize(
    "subject",
    [each for each in SUBJECTS.values() if each is not SD15],
    ids=[name for name in SUBJECTS if name != "sd15"],
)
@torch.no_grad()
def test_code_that_is_replaced_after_patch_runs_until_it_is_put_back(k, device, monkeypatch, subject):
    ours, stock = pair(k, subject, device)
    usual = counted(lambda: subject.run(ours, device))[1]
    for holder, name in replaceable(ours):
        with monkeypatch.context() as scope:
            scope.setattr(holder, name, shrinking(getattr(holder, name)))
            torch.testing.assert_close(
                subject.run(ours, device),
                subject.run(stock, device),
                rtol=1e-4,
                atol=1e-4,
                msg=f"{holder}.{name}",
            )
    assert counted(lambda: subject.run(ours, device))[1] == usual


@each_family
@torch.no_grad()
def test_a_shallow_copy_runs_its_own_children_and_outlives_the_original(k, device, subject):
    def twin_of(module):
        """Of every module, each with parameters of its own."""
        twin = copy.copy(module)
        twin._modules = {
            name: None if child is None else twin_of(child) for name, child in module._modules.items()
        }
        twin._parameters = {
            name: None if each is None else torch.nn.Parameter(each * 0.9)
            for name, each in module._parameters.items()
        }
        return twin

    ours, stock = pair(k, subject, device)
    usual, ours = counted(lambda: subject.run(ours, device))[1], twin_of(ours)
    gc.collect()
    result, ops = counted(lambda: subject.run(ours, device))
    assert_matches(result, subject.run(twin_of(stock), device))
    assert ops == usual


@each_family
@torch.no_grad()
def test_del_frees_every_weight_at_once(k, device, subject):
    model = subject.build(device)
    gc.collect()
    with without_collector():
        report = k.patch(model, strict=True)
        subject.run(model, device)
        weights = [weakref.ref(each.untyped_storage()) for each in model.parameters()]
        del model
        assert report.patched and not any(each() is not None for each in weights)


@each_family
def test_methods_are_ordinary_bound_methods(k, subject):
    ours, stock = pair(k, subject, "cpu")
    for own, other in zip(ours.modules(), stock.modules(), strict=True):
        for name in ("forward", "generate")[: 1 + hasattr(own, "generate")]:
            method = getattr(own, name)
            assert method.__self__ is own and method.__func__ is getattr(type(own), name)
            assert inspect.signature(method) == inspect.signature(getattr(other, name))


@each_family
@pytest.mark.parametrize("keep_fp32_wrapper", [False, True])
@torch.no_grad()
def test_accelerate_prepares_and_unwraps(k, device, subject, keep_fp32_wrapper):
    ours, stock = pair(k, subject, device)
    exact, usual = subject.run(stock, device), counted(lambda: subject.run(ours, device))[1]
    ours, stock = (prepare_and_unwrap(each, device, keep_fp32_wrapper) for each in (ours, stock))
    result, ops = counted(lambda: subject.run(ours, device))
    if keep_fp32_wrapper and subject is not VAE:  # whose `forward` the subject does not call
        assert_model_accurate(result, subject.run(stock, device), exact)
    else:
        assert_matches(result, subject.run(stock, device))
        assert ops.keys() == usual.keys()


class Runner(torch.nn.Module):
    def __init__(self, subject, model, device):
        super().__init__()
        self.model, self.forward = model, lambda: subject.run(model, device)


@each_family
def test_torch_func(k, device, subject):
    def gradients(model):
        runner = Runner(subject, model, device)
        weights = {name: each.detach() for name, each in runner.named_parameters()}
        return torch.func.grad(lambda each: torch.func.functional_call(runner, each).sin().mean())(weights)

    torch.testing.assert_close(*map(gradients, pair(k, subject, device)), rtol=1e-3, atol=1e-6)


@each_family
def test_unpatch_leaves_every_class_as_it_was(k, subject):
    def code(cls):
        functions = [vars(cls).get(name) for name in ("forward", "generate")]
        for function in functions:  # grows as it goes
            functions += [
                cell.cell_contents
                for cell in getattr(function, "__closure__", None) or ()
                if inspect.isfunction(cell.cell_contents) and cell.cell_contents not in functions
            ]
        return functions

    gc.collect()
    model = subject.build("cpu")
    k.unpatch(model)  # for the sake of earlier tests' models
    classes = list({cls for each in model.modules() for cls in type(each).__mro__})
    before = list(map(code, classes))
    k.patch(model, strict=True)
    k.unpatch(model)
    assert list(map(code, classes)) == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "transform",
    [
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda module: torch.compile(module, fullgraph=True, backend="eager"),
    ],
    ids=["script", "fx", "compile"],
)
def test_pytorchs_own_norms_in_other_models_are_not_disturbed(k, transform):
    torch.compiler.reset()
    other, x = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.GroupNorm(2, 4)), torch.randn(3, 4, 8)
    expected, patched = other(x), patched_copy(k, SD15.build("cpu"))
    assert any(type(each) is torch.nn.LayerNorm and mark_of(each) for each in patched.modules())
    assert torch.equal(transform(other)(x), expected)
