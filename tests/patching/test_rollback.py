"""A `patch` that fails at any step, and `unpatch`, leave no trace."""

import gc
import itertools

import pytest
import torch
from accelerate import cpu_offload
from diffusers.hooks import apply_layerwise_casting

from tests.models.subjects import Llama, Ltx, counted
from tests.models.workflows import each_subject


def attributes(model):
    return {name: set(vars(module)) for name, module in model.named_modules()}


def interrupt(k, monkeypatch, after):
    """Call number `after` does its work, and then raises."""
    forwards, calls = k.patching.marks, itertools.count()
    original = forwards.set_mark

    def interrupted(*arguments):
        original(*arguments)
        if next(calls) == after:
            raise KeyboardInterrupt

    monkeypatch.setattr(forwards, "set_mark", interrupted)


@each_subject
@pytest.mark.filterwarnings("ignore:FP8 is skipped")
@pytest.mark.parametrize("step", [0, 5, 10])
@pytest.mark.parametrize(
    "hook",
    [
        torch.nn.Module.eval,
        lambda model: cpu_offload(model, torch.device("cpu")),
        lambda model: apply_layerwise_casting(model, torch.float8_e4m3fn, torch.bfloat16),
    ],
    ids=["bare", "accelerate", "diffusers"],
)
def test_an_interrupted_patch_leaves_stock(k, monkeypatch, subject, step, hook):
    model = subject.build("cpu", torch.bfloat16)
    hook(model)
    expected, before = counted(lambda: subject.run(model, "cpu"))[0], attributes(model)
    with monkeypatch.context() as scope:
        interrupt(k, scope, step)
        with pytest.raises(KeyboardInterrupt):
            k.patch(model, fp8=True)
    result, ops = counted(lambda: subject.run(model, "cpu"))
    assert not ops
    assert torch.equal(result, expected)
    assert attributes(model) == before
    k.patch(model, strict=True)
    assert counted(lambda: subject.run(model, "cpu"))[1]


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("step", [0, 9])
def test_an_interrupted_second_patch_leaves_the_first(k, monkeypatch, step, fp8):
    subject = Ltx()
    pipe = subject.pipeline().to(torch.bfloat16)
    k.patch(pipe, fp8=fp8, strict=True)
    expected, usual = counted(lambda: subject.denoise(pipe))
    interrupt(k, monkeypatch, step)
    with pytest.raises(KeyboardInterrupt):
        k.patch(pipe, fp8=not fp8)
    result, ops = counted(lambda: subject.denoise(pipe))
    assert ops == usual
    assert torch.equal(result, expected)


def test_a_model_that_was_hooked_while_another_was_patched_can_be_patched_later(k):
    subject = Ltx()
    other, model = subject.build("cpu"), subject.build("cpu")
    k.patch(other)
    cpu_offload(model, torch.device("cpu"))
    gc.collect()
    k.unpatch(other)
    assert not k.patch(model, strict=True).skipped
    assert counted(lambda: subject.run(model, "cpu"))[1]


@pytest.mark.parametrize("subject", [Ltx(), Llama()], ids=["ltx", "llama"])
def test_unpatch_leaves_no_attribute(k, subject):
    model = subject.build("cpu")
    before = attributes(model)
    k.patch(model), k.patch(model)
    k.unpatch(model)
    assert attributes(model) == before
