"""Code that another library has put where a patch would skip it."""

import functools

import pytest
import torch
from diffusers.models.activations import GELU
from diffusers.models.transformers import transformer_ltx
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers.models.glm import modeling_glm
from transformers.models.llama import modeling_llama

from tests.models.subjects import Llama, Ltx, assert_matches, counted, patched_copy
from tests.models.workflows import before_and_after, check_workflow

LTX, LLAMA = Ltx(), Llama()


def shrinking(function):
    @functools.wraps(function, updated=())
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda each: each * 0.5, result)

    return wrapper


def check_skipped(k, subject, change, reason):
    model = subject.build("cpu")
    change(model)
    assert {entry.detail for entry in k.patch(model).skipped} == {reason}
    check_workflow(
        k, lambda: subject.build("cpu"), change, lambda model: subject.run(model, "cpu"), False, strict=False
    )


@pytest.mark.parametrize(
    ("subject", "holder", "name"),
    [
        (LLAMA, modeling_llama, "apply_rotary_pos_emb"),
        (LLAMA, modeling_llama.LlamaMLP, "forward"),
        (LLAMA, modeling_llama.LlamaRMSNorm, "forward"),
        (LTX, transformer_ltx, "apply_rotary_emb"),
        (LTX, transformer_ltx, "dispatch_attention_fn"),
        (LTX, transformer_ltx.LTXVideoAttnProcessor, "__call__"),
        (LTX, transformer_ltx.LTXVideoTransformerBlock, "forward"),
        (LTX, GELU, "gelu"),
    ],
)
def test_a_replaced_function_keeps_running(k, monkeypatch, subject, holder, name):
    monkeypatch.setattr(holder, name, shrinking(getattr(holder, name)))
    is_forward = name in ("forward", "__call__")
    reason = "its class has been modified" if is_forward else f"{name} has been replaced"
    check_skipped(k, subject, lambda model: model, reason)


@pytest.mark.parametrize(
    ("holder", "name", "replacement"),
    [
        (modeling_llama, "apply_rotary_pos_emb", shrinking(modeling_llama.apply_rotary_pos_emb)),
        (modeling_llama, "rotate_half", modeling_glm.rotate_half),
        (modeling_llama.LlamaMLP, "forward", lambda self, x: x),
    ],
)
@before_and_after
def test_strict_notices_a_replacement(k, monkeypatch, holder, name, replacement, patch_first):
    stock = LLAMA.build("cpu")
    ours = patched_copy(k, stock) if patch_first else LLAMA.build("cpu")
    monkeypatch.setattr(holder, name, replacement)
    with pytest.raises(ValueError, match=r"cannot be patched: .* has been (replaced|modified)"):
        k.patch(ours, strict=True)
    assert_matches(LLAMA.run(ours, "cpu"), LLAMA.run(stock, "cpu"))


@pytest.mark.parametrize("child", [None, "mlp", "mlp.up_proj"])
@torch.no_grad()
def test_a_compiled_model_follows_a_replacement(k, device, monkeypatch, child):
    torch.compiler.reset()
    stock = Llama(num_hidden_layers=1).build(device)
    ours = patched_copy(k, stock)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    LLAMA.run(compiled, device)
    if child is None:
        monkeypatch.setattr(modeling_llama, "rotate_half", modeling_glm.rotate_half)
    else:
        for model in (ours, stock):
            module = model.model.layers[0].get_submodule(child)
            module.forward = lambda x, inner=module.forward: inner(x) / 2
    assert_matches(LLAMA.run(compiled, device), LLAMA.run(stock, device))


@pytest.mark.parametrize(
    ("subject", "path", "name"),
    [
        (LLAMA, "model.layers.0.mlp", "__call__"),
        (LLAMA, LLAMA.norm, "__call__"),
        (LTX, "transformer_blocks.0", "__call__"),
        (LTX, "transformer_blocks.0.ff.net.0", "gelu"),
    ],
)
def test_a_subclass_that_overrides_more_than_forward_keeps_running(k, subject, path, name):
    def subclass(model):
        module = model.get_submodule(path)
        module.__class__ = type("Shrunk", (type(module),), {name: shrinking(getattr(type(module), name))})

    check_skipped(k, subject, subclass, f"{name} has been replaced")


@pytest.mark.parametrize("subject", [LTX, LLAMA])
def test_sdpa_that_is_replaced_after_patch_keeps_running(k, monkeypatch, subject):
    def run(model):
        if subject is LTX:
            return subject.run(model, "cpu")
        options = {"pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(subject.prompt("cpu"), max_new_tokens=3, **options).logits

    stock = subject.build("cpu")
    ours, name = patched_copy(k, stock), "scaled_dot_product_attention"
    monkeypatch.setattr(functional, name, shrinking(getattr(functional, name)))
    result, ops = counted(lambda: run(ours))
    assert_matches(result, run(stock))
    assert not ops["attention"]  # the reference calls the function too; a CUDA kernel would not


def test_a_transformer_forward_that_is_replaced_after_patch_keeps_running(k, monkeypatch):
    stock = LTX.build("cpu")
    ours = patched_copy(k, stock)
    monkeypatch.setattr(type(stock), "forward", shrinking(type(stock).forward))
    assert_matches(*(LTX.run(model, "cpu", return_dict=False) for model in (ours, stock)))
