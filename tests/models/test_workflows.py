"""What users do to a model before and after `patch`. Each gives the stock result, on our ops."""

import copy
import functools
import io
import pickle

import pytest
import torch
from diffusers.hooks import apply_layerwise_casting
from peft.tuners.lora import LoraLayer
from torch.nn.utils import parametrizations, prune
from transformers.activations import SiLUActivation

from tests.accuracy import assert_model_accurate
from tests.models.subjects import assert_matches, counted, patched_copy
from tests.models.workflows import (
    add_lora,
    assert_gradients_match,
    before_and_after,
    check_change,
    check_workflow,
    each_subject,
    gradients,
)

pytestmark = each_subject


def fuse_lora(subject, model, device):
    add_lora(subject, model, device)
    subject.run(model, device)  # anything cached here would be stale
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.merge()


def load_other_weights(subject, model, device):
    subject.run(model, device)
    model.load_state_dict({name: weight * 0.9 for name, weight in model.state_dict().items()})


def hook_children(subject, model, device):
    def shrink(module, inputs, output):
        return output * 0.75 if torch.is_tensor(output) else (output[0] * 0.75, *output[1:])

    for name in subject.hookable:
        model.get_submodule(name).register_forward_hook(shrink)


def replace_a_norm(subject, model, device):
    model.set_submodule(subject.norm, torch.nn.Tanh())


def cast_layerwise(subject, model, device):
    apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32)


def assign_other_weights(subject, model, device):
    subject.run(model, device)
    model.load_state_dict({name: weight * 0.9 for name, weight in model.state_dict().items()}, assign=True)


def reparametrize(subject, model, device):
    first, second = (
        [module for name, module in model.named_modules() if name.endswith(target)]
        for target in subject.lora_targets[:2]
    )
    for layer in first:
        parametrizations.weight_norm(layer).parametrizations.weight.original0.mul_(2)
    for module in (*second, model.get_submodule(subject.norm)):
        prune.l1_unstructured(module, "weight", 0.5)
        module.weight_orig.mul_(2)  # `weight` is stale until the module's hook has run


@before_and_after
@pytest.mark.parametrize(
    "change", [add_lora, fuse_lora, load_other_weights, hook_children, replace_a_norm, cast_layerwise]
)
def test_workflow(k, device, subject, change, patch_first):
    check_change(k, subject, device, change, patch_first)


@before_and_after
@pytest.mark.parametrize("change", [assign_other_weights, reparametrize])
def test_new_parameters(k, subject, change, patch_first):
    check_change(k, subject, "cpu", change, patch_first)


@before_and_after
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_to_dtype(k, subject, dtype, patch_first):
    def cast(subject, model, device):
        subject.run(model, device)
        model.to(dtype)

    fp32 = subject.run(subject.build("cpu").to(dtype).float(), "cpu")
    check_change(
        k, subject, "cpu", cast, patch_first, compare=lambda *results: assert_model_accurate(*results, fp32)
    )


@before_and_after
@pytest.mark.parametrize(
    "kind", [torch.nn.Linear, torch.nn.Dropout, SiLUActivation], ids=lambda kind: kind.__name__
)
@torch.no_grad()
def test_a_child_whose_class_was_changed_is_still_called(k, subject, monkeypatch, kind, patch_first):
    """Some front ends apply their adapters this way."""
    stock, ours, original = subject.build("cpu"), subject.build("cpu"), kind.forward
    if patch_first:
        k.patch(ours)
    monkeypatch.setattr(kind, "forward", functools.wraps(original)(lambda self, x: original(self, x) * 0.75))
    k.patch(ours)
    assert_matches(subject.run(ours, "cpu"), subject.run(stock, "cpu"))


@torch.no_grad()
def test_a_deep_copy_uses_its_own_weights(k, device, subject):
    stock = subject.build(device)
    original = patched_copy(k, stock)
    before = subject.run(original, device)
    twin = copy.deepcopy(original)
    for model in (twin, stock):
        load_other_weights(subject, model, device)
    result, ops = counted(lambda: subject.run(twin, device))
    assert ops
    assert_matches(result, subject.run(stock, device))
    k.unpatch(twin)
    assert torch.equal(subject.run(original, device), before)


def test_saved_files_are_the_stock_files(k, subject, tmp_path):
    stock = subject.build("cpu")
    ours = patched_copy(k, stock)
    stock.save_pretrained(tmp_path / "stock"), ours.save_pretrained(tmp_path / "ours")
    contents = [
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("stock", "ours")
    ]
    assert contents[0] == contents[1]


def test_a_pickled_model_opens_without_the_package(k, subject):
    stock = subject.build("cpu")
    try:
        torch.save(stock, io.BytesIO())
    except (AttributeError, pickle.PicklingError):
        pytest.skip("beside kernels 0.16, a stock transformers model does not pickle")
    file = io.BytesIO()
    torch.save(patched_copy(k, stock), file)
    assert k.__name__.encode() not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(subject.run(loaded, "cpu"), subject.run(stock, "cpu"))


@torch.no_grad()
def test_autocast(k, device, subject):
    stock = subject.build(device)
    ours = patched_copy(k, stock)
    with torch.autocast(device, torch.bfloat16):
        results = [subject.run(model, device) for model in (ours, stock)]
    assert_model_accurate(*results, subject.run(stock, device))


@torch.no_grad()
def test_fp64_runs_the_stock_arithmetic(k, device, subject):
    stock = subject.build(device).double()
    assert torch.equal(subject.run(patched_copy(k, stock), device), subject.run(stock, device))


def checkpoint(subject, model, device):
    (getattr(model, "enable_gradient_checkpointing", None) or model.gradient_checkpointing_enable)()


def checkpoint_a_lora(subject, model, device):
    add_lora(subject, model, device)
    checkpoint(subject, model, device)


def train_all(subject, model, device):
    model.requires_grad_()


@before_and_after
@pytest.mark.parametrize("change", [train_all, checkpoint, checkpoint_a_lora])
def test_every_parameter_gets_the_stock_gradient(k, subject, change, patch_first):
    check_workflow(
        k,
        lambda: subject.build("cpu"),
        lambda model: change(subject, model, "cpu"),
        lambda model: gradients(subject, model, "cpu"),
        patch_first,
        compare=assert_gradients_match,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("change", [train_all, checkpoint])
def test_gradients_on_a_gpu(k, subject, change):
    """Apart, since PyTorch's backward kernels do not repeat bit for bit."""
    stock = subject.build("cuda")
    ours = patched_copy(k, stock)
    change(subject, stock, "cuda"), change(subject, ours, "cuda")
    assert_gradients_match(gradients(subject, ours, "cuda"), gradients(subject, stock, "cuda"))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@torch.no_grad()
def test_compiles_whole_at_two_lengths(k, device, subject, backend):
    torch.compiler.reset()
    stock = subject.build(device)
    compiled = torch.compile(patched_copy(k, stock), fullgraph=True, backend=backend)
    for length in (2, 3):
        assert_matches(subject.run(compiled, device, length), subject.run(stock, device, length))


@before_and_after
@torch.no_grad()
def test_a_compiled_model_follows_patch_and_unpatch(k, device, subject, patch_first):
    def run():
        ran.clear()
        return subject.run(compiled, device)

    def noting_our_ops(graph, inputs):
        ours = [node for node in graph.graph.nodes if "_ltx_kernels" in str(node.target)]
        return lambda *arguments: (ran.extend(ours), graph(*arguments))[1]

    torch.compiler.reset()
    model, other, ran = subject.build(device), subject.build(device), []
    k.patch(other)  # so that the classes do not change
    expected = subject.run(model, device)
    if patch_first:
        k.patch(model, strict=True)
    compiled = torch.compile(model, fullgraph=True, backend=noting_our_ops)
    if not patch_first:
        run()
        k.patch(compiled, strict=True)
    assert_matches(run(), expected)
    assert len(ran) >= 8
    k.unpatch(compiled)
    stock = torch.compile(subject.build(device), fullgraph=True, backend=noting_our_ops)
    assert torch.equal(run(), subject.run(stock, device))  # compiled, transformers builds other masks
    assert not ran
