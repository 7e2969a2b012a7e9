"""The blocks fit models that are not shaped like LTX-Video."""

import copy

import pytest
import torch
from diffusers.models.normalization import RMSNorm
from diffusers.models.transformers import transformer_qwenimage, transformer_wan

from tests.accuracy import assert_model_accurate
from tests.models.family_subjects import FLUX2
from tests.models.subjects import Llama, Ltx, assert_matches, counted, patched_copy


@pytest.mark.parametrize("per_token", [False, True])
@torch.no_grad()
def test_a_modulation_in_fp32(k, device, per_token):
    def run(block, dtype):
        return block(x.to(dtype), text.to(dtype), temb, None)

    stock = transformer_wan.WanTransformerBlock(64, 128, 2, cross_attn_norm=True).to(device, torch.bfloat16)
    stock.scale_shift_table.data = torch.randn(1, 6, 64, device=device)
    x, text = torch.randn(2, 2, 40, 64, device=device).bfloat16()
    temb = torch.randn((2, 40, 6, 64) if per_token else (2, 6, 64), device=device)
    ours = copy.deepcopy(stock)
    k.patch(ours, strict=True)
    result, ops = counted(lambda: run(ours, torch.bfloat16))
    assert ops["adaln"] + ops["add_adaln"] == 3
    assert_model_accurate(result, run(stock, torch.bfloat16), run(stock.float(), torch.float32))


@torch.no_grad()
def test_a_complex_rope(k, device):
    blocks, norm = k.fused.qk_norm_rope, RMSNorm(32, eps=1e-6).to(device)
    torch.nn.init.normal_(norm.weight)
    heads = torch.randn(2, 2, 21, 3, 32, device=device)
    frequencies = torch.polar(torch.ones(21, 16), torch.randn(21, 16)).to(device)
    expected = [
        transformer_qwenimage.apply_rotary_emb_qwen(norm(each), frequencies, use_real=False) for each in heads
    ]
    patch, marks = k.models.diffusers.layers.RMS_NORM, k.patching.marks
    marks.set_mark(
        norm, marks.PatchMark(patch, norm, *marks.vet(patch, norm), k.patching.precision.Precision())
    )
    result, ops = counted(
        lambda: blocks.qk_norm_rope([norm, norm], *heads, blocks.rope_of_complex(frequencies, 32))
    )
    assert ops == {"norm_rope_qk": 1}
    assert_matches(list(result), expected)


@pytest.mark.parametrize("subject", [Ltx(), Llama(), FLUX2], ids=["ltx", "llama", "flux2"])
@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
@torch.no_grad()
def test_a_bias_that_broadcasts(k, where, subject, shape):
    stock = subject.build(where)
    ours = patched_copy(k, stock)
    subject.run(ours, where)
    for model in (ours, stock):
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.bias = torch.nn.Parameter(torch.full(shape, 0.125, device=where))
    assert_matches(subject.run(ours, where), subject.run(stock, where))
    if isinstance(subject, Llama):
        tokens = [each.generate(subject.prompt(where), max_new_tokens=3) for each in (ours, stock)]
        assert torch.equal(*tokens)
