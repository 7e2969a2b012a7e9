"""The workflows that only diffusers has."""

import pytest
import torch
from diffusers import LTXPipeline
from diffusers.hooks import FirstBlockCacheConfig, PyramidAttentionBroadcastConfig
from diffusers.models.transformers.transformer_ltx import LTXVideoAttnProcessor
from peft import get_peft_model_state_dict

from tests.models.subjects import Ltx, counted
from tests.models.workflows import before_and_after, check_change, check_workflow, lora_config

LTX = Ltx()
pytestmark = before_and_after


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("lora"), LTX.build("cpu")
    model.add_adapter(lora_config(LTX))
    LTXPipeline.save_lora_weights(folder, transformer_lora_layers=get_peft_model_state_dict(model))
    return folder


def fuse_and_unload(pipe):
    pipe.fuse_lora(lora_scale=0.5)
    pipe.unload_lora_weights()


# What is done to a loaded LoRA, the pipeline's arguments, and whether the adapter is still to be applied.
LORA_USES = {
    "scaled by the call": (lambda pipe: None, {"attention_kwargs": {"scale": 0.5}}, True),
    "scaled": (lambda pipe: pipe.set_adapters("style", 0.5), {}, True),
    "disabled": (LTXPipeline.disable_lora, {}, False),
    "fused": (LTXPipeline.fuse_lora, {}, False),
    "unfused": (lambda pipe: (pipe.fuse_lora(), LTX.denoise(pipe), pipe.unfuse_lora()), {}, True),
    "fused and unloaded": (fuse_and_unload, {}, False),
    "unloaded": (LTXPipeline.unload_lora_weights, {}, False),
}


@pytest.mark.parametrize(("use", "arguments", "is_applied"), LORA_USES.values(), ids=LORA_USES)
def test_lora(k, lora, use, arguments, is_applied, patch_first):
    def change(pipe):
        pipe.load_lora_weights(lora, weight_name="pytorch_lora_weights.safetensors", adapter_name="style")
        LTX.denoise(pipe)
        use(pipe)

    ops = check_workflow(k, LTX.pipeline, change, lambda pipe: LTX.denoise(pipe, **arguments), patch_first)
    assert (ops["norm_rope_qk"], ops["linear_qkv"], bool(ops["pack_lora"])) == (4, 4, is_applied)


def test_fuse_qkv_projections(k, patch_first):
    def fuse(subject, model, device):
        model.fuse_qkv_projections()
        model.transformer_blocks[0].attn1.to_q.weight.mul_(2)  # tells the packed copy from the layers

    assert check_change(k, LTX, "cpu", fuse, patch_first)["linear_qkv"] == 2


@pytest.mark.parametrize("reset", [False, True], ids=["set", "reset"])
def test_set_attention_backend(k, reset, patch_first):
    def choose(subject, model, device):
        model.set_attention_backend("_native_math")
        if reset:
            model.reset_attention_backend()

    ops = check_change(k, LTX, "cpu", choose, patch_first)
    assert (ops["attention"], ops["norm_rope_qk"]) == (4 if reset else 0, 2)


class Halving(LTXVideoAttnProcessor):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs) / 2


def halve_attention(subject, model, device):
    model.set_attn_processor(Halving())


def test_a_custom_processor_keeps_running(k, device, patch_first):
    ops = check_change(k, LTX, device, halve_attention, patch_first, strict=False)
    assert (ops["rmsnorm"], ops["norm_rope_qk"], ops["adaln"] + ops["add_adaln"]) == (8, 0, 5)


def first_block_cache(pipe):
    pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=100))


def pyramid_attention_broadcast(pipe):
    config = PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        spatial_attention_timestep_skip_range=(-1, 1001),
        current_timestep_callback=lambda: pipe.current_timestep,
    )
    pipe.transformer.enable_cache(config)


# Of the eight self-attentions in four steps, one skips the second block from the second step on, and the
# other every second step.
@pytest.mark.parametrize(("cache", "computed"), [(first_block_cache, 5), (pyramid_attention_broadcast, 4)])
@pytest.mark.parametrize("disable", [False, True], ids=["enabled", "disabled"])
def test_caches(k, cache, computed, disable, patch_first):
    def change(pipe):
        cache(pipe)
        if disable:
            pipe.transformer.disable_cache()

    ops = check_workflow(k, LTX.pipeline, change, lambda pipe: LTX.denoise(pipe, steps=4), patch_first)
    assert ops["norm_rope_qk"] == (8 if disable else computed)


@pytest.mark.parametrize("cache", [first_block_cache, pyramid_attention_broadcast])
def test_a_cache_that_is_disabled_after_unpatch_leaves_stock(k, cache, patch_first):
    pipe = LTX.pipeline()
    expected = LTX.denoise(pipe)
    for step in (k.patch, cache) if patch_first else (cache, k.patch):
        step(pipe)
    k.unpatch(pipe)
    pipe.transformer.disable_cache()
    result, ops = counted(lambda: LTX.denoise(pipe))
    assert not ops
    assert torch.equal(result, expected)
    k.patch(pipe, strict=True)
    assert counted(lambda: LTX.denoise(pipe))[1]["linear_qkv"] == 4
