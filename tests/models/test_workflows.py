"""What users do to a model before and after `patch`. Each gives the stock result, on our ops."""

import copy
import functools
import io
import pickle

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_module
from diffusers.hooks import apply_group_offloading, apply_layerwise_casting
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from transformers.activations import SiLUActivation

from tests.accuracy import assert_model_accurate
from tests.models.subjects import Llama, Ltx, assert_matches, counted, patched_copy

pytestmark = pytest.mark.parametrize("subject", [Ltx(), Llama("qwen3")], ids=["ltx", "qwen3"])


def add_lora(subject, model, device):
    torch.manual_seed(2)
    config = LoraConfig(r=4, target_modules=list(subject.lora_targets), init_lora_weights=False)
    inject_adapter_in_model(config, model)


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


def offload_sequentially(subject, model, device):
    cpu_offload(model, execution_device=torch.device(device))


def offload_in_groups(subject, model, device):
    apply_group_offloading(model, torch.device(device), offload_type="block_level", num_blocks_per_group=1)


def cast_layerwise(subject, model, device):
    apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32)


@pytest.mark.parametrize("patch_first", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    "change",
    [
        add_lora,
        fuse_lora,
        load_other_weights,
        hook_children,
        replace_a_norm,
        offload_sequentially,
        offload_in_groups,
        cast_layerwise,
    ],
)
@torch.no_grad()
def test_workflow(k, device, subject, change, patch_first):
    stock, ours = subject.build(device), subject.build(device)
    change(subject, stock, device)
    expected = subject.run(stock, device)

    if patch_first:
        k.patch(ours, strict=True)
    change(subject, ours, device)
    if not patch_first:
        k.patch(ours, strict=True)
    result, ops = counted(lambda: subject.run(ours, device))
    assert_matches(result, expected)
    assert ops.total() >= 8

    k.unpatch(ours)
    assert not counted(lambda: subject.run(ours, device))[1]
    assert torch.equal(subject.run(ours, device), expected)


@pytest.mark.parametrize("patch_first", [False, True], ids=["before", "after"])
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
def test_the_patch_outlives_removed_hooks(k, device, subject):
    model = subject.build(device)
    twin = patched_copy(k, model)
    usual = counted(lambda: subject.run(twin, device))[1]
    offload_sequentially(subject, model, device)
    k.patch(model)
    remove_hook_from_module(model, recurse=True)
    assert counted(lambda: subject.run(model.to(device), device))[1] == usual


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
    assert b"ltx_kernels" not in file.getvalue()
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


@pytest.mark.parametrize("checkpointing", [False, True])
def test_every_parameter_gets_the_stock_gradient(k, device, subject, checkpointing):
    def gradients(model):
        if checkpointing:
            (getattr(model, "enable_gradient_checkpointing", None) or model.gradient_checkpointing_enable)()
        subject.run(model.train(), device).sin().mean().backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    stock = subject.build(device)
    torch.testing.assert_close(gradients(patched_copy(k, stock)), gradients(stock), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@torch.no_grad()
def test_compiles_whole_at_two_lengths(k, device, subject, backend):
    torch.compiler.reset()
    stock = subject.build(device)
    compiled = torch.compile(patched_copy(k, stock), fullgraph=True, backend=backend)
    for length in (2, 3):
        assert_matches(subject.run(compiled, device, length), subject.run(stock, device, length))
