"""A hook on any module sees what it would in the stock model, as often, and whatever it does takes effect."""

import copy
import re

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.models.family_subjects import EVERY_FAMILY, LTX2, LTX2_IN_FULL, QWEN_IMAGE, SD15, WAN
from tests.models.subjects import DECODERS, Llama, Ltx, assert_matches, patched_copy

SUBJECTS = {
    "ltx": Ltx(),
    "qwen3": Llama("qwen3"),
    **{name: Llama(**config) for name, config in DECODERS.items()},
    **{each.name: each for each in EVERY_FAMILY if each is not SD15},
    "ltx2-in-full": LTX2_IN_FULL,
}


def floats_in(*values):
    tensors = filter(torch.is_tensor, tree_leaves(values))
    return [each for each in tensors if each.is_floating_point() or each.is_complex()]


def run_with_hooks(subject, model, name):
    """They change the input and the output in place, and then replace the output."""

    def before(module, args, kwargs):
        inputs = floats_in(args, sorted(kwargs.items()))
        seen.append([len(args), *(each.clone() for each in inputs)])
        for each in floats_in(args[:1]) or floats_in(kwargs.get("hidden_states")):
            if 0 not in each.stride():
                each.mul_(0.75)

    def after(module, args, output):
        seen.append(floats_in(output))  # no copies: nothing may overwrite them later
        seen[-1][0].mul_(0.75)
        if isinstance(output, dict):
            output[next(iter(output))] = output[0] * 0.5
            return output
        return output * 0.5 if torch.is_tensor(output) else (output[0] * 0.5, *output[1:])

    module, seen = model.get_submodule(name), []
    with module.register_forward_pre_hook(before, with_kwargs=True), module.register_forward_hook(after):
        return subject.run(model, "cpu"), seen


@pytest.mark.parametrize("subject", SUBJECTS.values(), ids=SUBJECTS)
@torch.no_grad()
def test_a_hook_on_any_module(k, subject):
    """One at a time, so that no hook hides behind the fallback that another one causes."""
    stock = subject.build("cpu")
    ours = copy.deepcopy(stock)
    kinds = {}  # the same module of another block has nothing new to show
    for root in (entry.name for entry in k.patch(ours, strict=True).patched):
        for name, module in stock.get_submodule(root).named_modules(prefix=root):
            if not isinstance(module, torch.nn.ModuleList):
                kind = re.sub(
                    r"^.*?(single_|vace_)?(transformer_)?(blocks|layers)\.\d(?!.*blocks)", r"\1", name
                )
                kinds.setdefault(kind, name)
    assert len(kinds) >= 3
    for name in kinds.values():
        assert_matches(*({name: run_with_hooks(subject, model, name)} for model in (ours, stock)))


@pytest.mark.parametrize(
    ("subject", "block", "attention"),
    [
        (Ltx(), "transformer_blocks.0", "attn1"),
        (LTX2, "transformer_blocks.0", "attn1"),
        (WAN, "blocks.0", "attn1"),
        (QWEN_IMAGE, "transformer_blocks.0", "attn"),
    ],
    ids=["ltx", "ltx2", "wan", "qwen-image"],
)
@pytest.mark.parametrize("on_attention", [False, True])
def test_a_hook_changes_the_rope_tables_in_place(k, subject, block, attention, on_attention):
    def halve(module, args, kwargs):
        for tables in (*args, *kwargs.values()):
            for each in tables if isinstance(tables, tuple) else ():
                each.mul_(0.5)

    stock = subject.build("cpu")
    ours, usual = patched_copy(k, stock), subject.run(copy.deepcopy(stock), "cpu")
    for model in (ours, stock):
        name = f"{block}.{attention}" if on_attention else block
        model.get_submodule(name).register_forward_pre_hook(halve, with_kwargs=True)
    expected = subject.run(stock, "cpu")
    assert (expected - usual).abs().max() > 1e-3
    assert_matches(subject.run(ours, "cpu"), expected)
