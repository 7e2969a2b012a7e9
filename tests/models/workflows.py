"""The check that every workflow gets, and the changes that several files make."""

import contextlib
import gc

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from peft import LoraConfig, inject_adapter_in_model

from tests.models.subjects import Llama, Ltx, assert_matches, counted

each_subject = pytest.mark.parametrize("subject", [Ltx(), Llama("qwen3")], ids=["ltx", "qwen3"])
before_and_after = pytest.mark.parametrize("patch_first", [False, True], ids=["before", "after"])


def check_workflow(k, build, change, run, patch_first, *, strict=True, compare=assert_matches):
    """`change` is made before or after `patch`; `run` gives the stock result. Returns our ops in it."""
    stock, ours = build(), build()
    change(stock)
    expected = counted(lambda: run(stock))[0]

    if patch_first:
        k.patch(ours, strict=True)
    change(ours)
    if not patch_first:
        k.patch(ours, strict=strict)
    result, ops = counted(lambda: run(ours))
    compare(result, expected)
    assert ops.total() >= 8, ops

    k.unpatch(ours)
    result, leftovers = counted(lambda: run(ours))
    assert not leftovers
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    return ops


def check_change(k, subject, device, change, patch_first, **options):
    """For a `change(subject, model, device)`, and one forward pass."""
    return check_workflow(
        k,
        lambda: subject.build(device),
        torch.no_grad()(lambda model: change(subject, model, device)),
        lambda model: subject.run(model, device),
        patch_first,
        **options,
    )


def lora_config(subject, **options):
    torch.manual_seed(2)
    return LoraConfig(r=4, target_modules=list(subject.lora_targets), init_lora_weights=False, **options)


def add_lora(subject, model, device):
    inject_adapter_in_model(lora_config(subject), model)


def gradients(subject, model, device):
    model.zero_grad()
    with torch.enable_grad():
        subject.run(model.train(), device).sin().mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_gradients_match(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)


@contextlib.contextmanager
def without_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def prepare_and_unwrap(model, device, keep_fp32_wrapper):
    try:
        accelerator = Accelerator(mixed_precision="bf16", cpu=device == "cpu")
        return accelerator.unwrap_model(accelerator.prepare(model), keep_fp32_wrapper=keep_fp32_wrapper)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


class Shrinking(torch.overrides.TorchFunctionMode):
    def __init__(self, *functions):
        super().__init__()
        self.functions = functions

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 0.75 if function in self.functions else result
