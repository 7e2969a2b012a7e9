"""LTX-2.5's diffusion decoder. The stock one runs FlexAttention, uncompiled, at a size where that fits."""

import copy
import functools
from unittest import mock

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, LTX2VideoDiffusionDecodePipeline
from diffusers.models.autoencoders import ltx2_diffusion_decoder as source
from peft import LoraConfig, inject_adapter_in_model
from torch.nn.attention import flex_attention

from tests.accuracy import assert_model_accurate
from tests.models.subjects import assert_matches, counted, patched_copy
from tools.random_models import family_model

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
LAYERS = 6


@pytest.fixture(autouse=True)
def dense_stock_attention(request, monkeypatch):
    """FlexAttention's own eager form traces for seconds at each size. One test keeps it."""

    def attend(query, key, value, block_mask, scale, **_):
        tokens = torch.arange(query.shape[2], device=query.device)
        mask = block_mask.mask_mod(0, 0, tokens[:, None], tokens)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)

    if "flexattention" not in request.node.name:
        monkeypatch.setattr(flex_attention, "flex_attention", attend)


def build(device="cpu", dtype=torch.float32, **config):
    model = family_model("ltx2-decoder", device, dtype, tiny=True, **config)
    for block in model.decoder.diff_blocks:
        block.scale_shift_table.data.normal_(0, 0.3)
    return model


@torch.no_grad()
def decode(model, size=(2, 2, 3), batch=1, **options):
    latents = torch.randn(batch, 8, *size, generator=torch.Generator().manual_seed(1)).bfloat16()
    return model.decode(
        latents.to(model.device, model.dtype), generator=torch.Generator().manual_seed(2), **options
    ).sample


def test_it_is_the_stock_model_with_flexattention(k):
    stock = build()
    ours = patched_copy(k, stock)
    with mock.patch.object(flex_attention, "create_block_mask", side_effect=AssertionError):
        result, ops = counted(lambda: decode(ours))
    assert_matches(result, decode(stock))
    assert (ops["neighborhood_attention"], ops["norm_rope_qk"], ops["adaln"] + ops["add_adaln"]) == (
        LAYERS,
        LAYERS,
        4,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bits(k, device, dtype, monkeypatch):
    stock = build(device, dtype)
    noise = source.randn_tensor
    monkeypatch.setattr(
        source, "randn_tensor", lambda *a, dtype, **kw: noise(*a, dtype=torch.bfloat16, **kw).to(dtype)
    )
    models = patched_copy(k, stock), stock, copy.deepcopy(stock).float()
    assert_model_accurate(*(decode(each, batch=2) for each in models))


def test_several_steps_tiled(k, device):
    stock = build(device, decoder_model_output_type="v")
    stock.enable_tiling(48, 64, 8, 32, 48, 6)
    result, ops = counted(lambda: decode(patched_copy(k, stock), num_inference_steps=2))
    assert_matches(result, decode(stock, num_inference_steps=2))
    assert ops["neighborhood_attention"] == 3 + 2 * (1 + 2 * 2)  # the last two stages run on two tiles


def test_the_pipeline(k):
    stock = build()
    pipes = [
        LTX2VideoDiffusionDecodePipeline(diffusion_decoder=each, scheduler=FlowMatchEulerDiscreteScheduler())
        for each in (copy.deepcopy(stock), stock)
    ]
    k.patch(pipes[0], strict=True)
    latents = torch.randn(1, 8, 2, 2, 3)
    assert_matches(
        *(
            each(latents, generator=torch.Generator().manual_seed(0), output_type="pt").frames
            for each in pipes
        )
    )


def test_a_grid_smaller_than_the_box_gives_the_stock_error(k):
    stock = build()
    for model in (patched_copy(k, stock), stock):
        with pytest.raises(ValueError, match="at least its kernel size"):
            decode(model, (2, 2, 2))


def test_a_processor_of_the_users_is_kept_and_gets_its_mask(k):
    class Halving(source.LTX2VideoVaeNeighborhoodAttnProcessor):
        def __call__(self, attn, hidden_states, block_mask=None):
            assert block_mask is not None
            return super().__call__(attn, hidden_states, block_mask) / 2

    stock = build()
    ours = patched_copy(k, stock)
    for model in (ours, stock):
        model.set_attn_processor(Halving())
    result, ops = counted(lambda: decode(ours))
    assert_matches(result, decode(stock))
    assert not ops["neighborhood_attention"]


def test_hooks_see_the_stock_shapes_and_take_effect(k):
    def halve(seen, module, inputs, output):
        seen.append((inputs[0].shape, output.shape))
        return output / 2

    stock = build()
    ours, seen = patched_copy(k, stock), ([], [])
    for names in (
        ["attn", "mlp", "norm2", "context_proj"],
        ["attn.rope", "attn.to_v", "mlp.w_down"],
        ["attn.norm_k", "attn.to_out.0"],
    ):
        handles = [
            model.decoder.diff_blocks[1]
            .get_submodule(name)
            .register_forward_hook(functools.partial(halve, own))
            for model, own in zip((ours, stock), seen, strict=True)
            for name in names
        ]
        result, ops = counted(lambda: decode(ours))
        assert_matches(result, decode(stock))
        assert (seen[0], ops["neighborhood_attention"]) == (seen[1], LAYERS)
        for handle in handles:
            handle.remove()


def test_a_lora_gradients_and_unpatch(k):
    stock = build()
    inject_adapter_in_model(LoraConfig(r=4, target_modules=["to_k", "w_up"], init_lora_weights=False), stock)
    ours, expected = patched_copy(k, stock), decode(stock)
    assert_matches(decode(ours), expected)
    for model in (ours, stock):
        decode.__wrapped__(model).square().mean().backward()
    assert_matches(
        *([each.grad for each in model.parameters() if each.requires_grad] for model in (ours, stock))
    )
    k.unpatch(ours)
    assert torch.equal(decode(ours), expected)


@pytest.mark.gpu
def test_768_by_512_by_49_fits_a_small_card(k, require_memory):
    require_memory(12)
    model = family_model("ltx2-decoder", "cuda", torch.float16, tiny=False)
    k.patch(model, strict=True)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with torch.no_grad():
        video = model.decode(torch.randn(1, 128, 7, 16, 24, dtype=torch.float16, device="cuda")).sample
    assert video.shape == (1, 3, 49, 512, 768)
    assert video.isfinite().all()
    assert torch.cuda.max_memory_allocated() - before < 8e9
