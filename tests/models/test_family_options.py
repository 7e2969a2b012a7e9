"""The optional arguments and the config branches of each further family: right, fused or not."""

import copy

import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig, apply_first_block_cache
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_dispatch import attention_backend
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

from tests.accuracy import assert_model_accurate
from tests.models.family_subjects import (
    DIT,
    FALCON,
    FLUX,
    FLUX2,
    LTX2,
    SD15,
    SDXL,
    WAN_I2V,
    Dit,
    LanguageModel,
    Ltx2,
    UNet,
    ops_of_a_match,
)
from tests.models.subjects import assert_matches, counted, patched_copy
from tests.ops.probes import Calls

FLUX_TOKENS = FLUX.text_tokens + 36


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def test_flux_runs_fused_throughout(k):
    assert ops_of_a_match(k, FLUX) == {
        "adaln": 2 * 4 + 2,
        "linear_qkv": 2 * 2 + 2,
        "norm_rope_qk": 2 * 2 + 2,
        "attention": 4,
        "linear": 2 * 6 + 2 * 3,
        "gated_add": 2,
    }


def test_flux_with_too_few_text_tokens_for_our_products(k):
    assert ops_of_a_match(k, FLUX, batch=1)["add_adaln"] == 2


def test_flux_controlnet_residuals(k):
    residuals = {
        "controlnet_block_samples": [torch.randn(2, 36, 128)],
        "controlnet_single_block_samples": list(torch.randn(2, 2, 36, 128)),
    }
    assert ops_of_a_match(k, FLUX, **residuals) == ops_of_a_match(k, FLUX)


def test_flux_ip_adapter(k):
    def add_adapter(model):
        for block in model.transformer_blocks:
            block.attn.set_processor(FluxIPAdapterAttnProcessor(128, 32))

    extras = {"ip_hidden_states": [torch.randn(2, 4, 32)]}
    assert ops_of_a_match(k, FLUX, add_adapter, joint_attention_kwargs=extras)["add_adaln"] == 4


@pytest.mark.parametrize(
    ("shape", "is_ours"),
    [((2, 1, 1, FLUX_TOKENS), True), ((2, 1, FLUX_TOKENS, FLUX_TOKENS), False), ((2, FLUX_TOKENS), False)],
)
def test_flux_masks(k, shape, is_ours):
    ops = ops_of_a_match(k, FLUX, joint_attention_kwargs={"attention_mask": torch.rand(shape) < 0.5})
    assert bool(ops["attention"]) == is_ours


def test_flux_fused_projections(k):
    ops = ops_of_a_match(k, FLUX, lambda model: model.fuse_qkv_projections())
    assert (ops["linear_qkv"], ops["norm_rope_qk"]) == (0, 6)


@pytest.mark.parametrize("kind", ["transformer_blocks", "single_transformer_blocks"])
def test_flux_blocks_without_rope_and_at_the_limit_of_fp16(k, kind):
    stock = getattr(FLUX.build("cpu"), kind)[0]
    inputs = [torch.randn(2, 36, 128), torch.randn(2, 20, 128), torch.randn(2, 128)]
    assert_matches(patched_copy(k, stock)(*inputs), stock(*inputs))

    inputs[1][:, :, 0] = 65504
    last = stock.ff_context.net[2] if kind == "transformer_blocks" else stock.proj_out
    last.bias[0], inputs[2][1] = 30000, -inputs[2][0]
    text, _ = patched_copy(k, stock.half())(*(each.half() for each in inputs))
    assert text.isfinite().all()
    assert text.max() == 65504


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("text", "image", "is_joined"),
    [
        (slice(20), slice(20, 56), True),
        (slice(3, 20), slice(20, 50), True),
        (slice(20), slice(21, 56), False),
        (slice(36, 56), slice(36), False),
        (slice(0, 20, 2), slice(20, 56), False),
    ],
)
def test_flux_copies_text_and_image_unless_they_are_neighbours(k, mode, text, image, is_joined):
    stock = FLUX.build("cpu").single_transformer_blocks[0]
    ours = patched_copy(k, stock)
    with mode():
        both = torch.randn(2, 56, 128)
        inputs = [both[:, image], both[:, text], torch.randn(2, 128)]
        with Calls() as calls:
            result = ours(*inputs)
        assert_matches(result, stock(*inputs))
        assert is_joined != any(function is torch.ops.aten.cat.default for function, _ in calls.seen)
        inputs[0] = (2 * both)[:, image]
        assert_matches(ours(*inputs), stock(*inputs))


def test_flux_first_block_cache(k):
    stock = FLUX.build("cpu")
    results = []
    for model in (patched_copy(k, stock), stock):
        apply_first_block_cache(model, FirstBlockCacheConfig(threshold=0.2))
        with model.cache_context("cond"):
            results.append([counted(lambda model=model: FLUX.run(model, "cpu")) for _ in range(2)])
    for (ours, _), (expected, _) in zip(*results, strict=True):
        assert_matches(ours, expected)
    assert [ops["attention"] for _, ops in results[0]] == [4, 1]


@pytest.mark.parametrize("subject", [FLUX, LTX2, WAN_I2V, FLUX2], ids=repr)
def test_a_chosen_attention_backend_is_kept(k, subject):
    def choose(model):
        for module in model.modules():
            if hasattr(module, "processor"):
                module.set_attention_backend("_native_math")

    assert not ops_of_a_match(k, subject, choose)["attention"]
    with attention_backend("_native_math"):
        assert not ops_of_a_match(k, subject)["attention"]


LATER_LTX2 = {
    "gated_attn": True,
    "audio_gated_attn": True,
    "cross_attn_mod": True,
    "audio_cross_attn_mod": True,
    "perturbed_attn": True,
}


@pytest.mark.parametrize(
    ("config", "extras", "attentions"),
    [
        ({}, {"per_token": True}, 12),
        ({"rope_type": "interleaved"}, {"per_token": True}, 12),
        ({}, {"isolate_modalities": True}, 8),
        ({}, {"video_self_attention_mask": torch.arange(2 * 36 * 36).view(2, 36, 36) % 5 > 0}, 10),
        ({"norm_elementwise_affine": True, "attention_bias": False, "ff_bias": False}, {}, 12),
        ({"num_attention_heads": 4, "attention_head_dim": 64}, {}, 12),
        ({"cross_attn_mod": True}, {}, 12),
        ({"audio_cross_attn_mod": True, "use_prompt_adaln_single": False}, {}, 12),
        ({"gated_attn": True, "rope_type": "interleaved"}, {}, 12),
        ({"perturbed_attn": True}, {"spatio_temporal_guidance_blocks": [0, 1]}, 8),
        (LATER_LTX2, {"per_token": True}, 12),
        (LATER_LTX2, {"use_cross_timestep": True}, 12),
        (LATER_LTX2, {"spatio_temporal_guidance_blocks": [1]}, 10),
        (
            LATER_LTX2,
            {"spatio_temporal_guidance_blocks": [0], "perturbation_mask": torch.tensor([0.0, 1])},
            12,
        ),
    ],
)
def test_ltx2_options(k, config, extras, attentions):
    assert ops_of_a_match(k, Ltx2("ltx2", **config), **extras)["attention"] == attentions


@pytest.mark.parametrize("mask", [[0.0, 0], [0, 0.5]], ids=str)
def test_ltx2_perturbed_blocks_stay_fused(k, where, mask):
    def run(model):
        extras = {"perturbation_mask": torch.tensor(mask, device=where, dtype=model.dtype)}
        return subject.run(model, where, spatio_temporal_guidance_blocks=[1], **extras)

    subject = Ltx2("ltx2", **LATER_LTX2)
    stock = subject.build(where, torch.bfloat16)
    ours = copy.deepcopy(stock)
    with k.patch(ours, strict=True).counting() as counts:
        result = run(ours)
    assert_model_accurate(result, run(stock), run(stock.float()))
    assert counts.kernels["attention"] == (12 if any(mask) else 10) and not counts.fallbacks["attention"]


@pytest.mark.parametrize("perturbed_attn", [False, True])
@pytest.mark.parametrize("mask", [[0.0, 0], [0, 0.5]], ids=str)
def test_ltx2_attention_reads_the_perturbation_mask_as_its_processor_does(k, perturbed_attn, mask):
    stock = Ltx2("ltx2", perturbed_attn=perturbed_attn).build("cpu").transformer_blocks[0].attn1
    x, mask = torch.randn(2, 24, 256), torch.tensor(mask).view(2, 1, 1)
    assert_matches(patched_copy(k, stock)(x, perturbation_mask=mask), stock(x, perturbation_mask=mask))


@pytest.mark.parametrize("rope_type", ["split", "interleaved"])
def test_ltx2_tables_changed_in_place_by_a_hook(k, rope_type):
    def halve(module, inputs, tables):
        tables[0].mul_(0.5)

    subject = Ltx2("ltx2", rope_type=rope_type)
    assert ops_of_a_match(k, subject, lambda model: model.rope.register_forward_hook(halve))["rope"] == 8


def test_ltx2_with_fp32_tables_in_a_bf16_block(k):
    stock = LTX2.build("cpu", torch.bfloat16)
    for block in stock.transformer_blocks:
        block.scale_shift_table.data = block.scale_shift_table.data.float()
    ours = patched_copy(k, stock)
    with torch.autocast("cpu", torch.bfloat16):
        results = [LTX2.run(model, "cpu") for model in (ours, stock)]
    assert_model_accurate(*results, LTX2.run(stock.float(), "cpu"))


@pytest.mark.parametrize(
    "subject",
    [
        UNet("sd15", only_cross_attention=True),
        UNet("sd15", attention_type="gated"),
        UNet("sd15", attention_head_dim=32),
        UNet("sdxl", upcast_attention=True),
        Dit("dit", activation_fn="geglu"),
        Dit("dit", activation_fn="swiglu", attention_bias=False),
        Dit("dit", norm_elementwise_affine=True),
    ],
    ids=repr,
)
def test_configs_of_the_basic_block(k, subject):
    assert ops_of_a_match(k, subject)["linear"]


@pytest.mark.parametrize("subject", [UNet("sd15", dropout=0.5), Dit("dit", dropout=0.5)], ids=repr)
def test_dropout_in_training_is_kept(k, subject):
    assert ops_of_a_match(k, subject, lambda model: model.train())["attention"]


def test_unet_text_mask(k):
    mask = torch.arange(19) % 3 < torch.tensor([[1], [2]])
    assert ops_of_a_match(k, SDXL, encoder_attention_mask=mask) == ops_of_a_match(k, SDXL)


def test_unet_controlnet_residuals(k):
    shapes = [(2, 32, 12, 12), (2, 32, 12, 12), (2, 32, 6, 6), (2, 128, 6, 6)]
    residuals = {
        "down_block_additional_residuals": [torch.randn(shape) for shape in shapes],
        "mid_block_additional_residual": torch.randn(shapes[-1]),
    }
    assert ops_of_a_match(k, SD15, **residuals) == ops_of_a_match(k, SD15)


def test_unet_gligen(k):
    def open_the_gates(model):
        for name, parameter in model.named_parameters():
            if "alpha" in name:
                parameter.fill_(1)

    boxes = {
        "boxes": torch.rand(2, 3, 4),
        "masks": torch.ones(2, 3),
        "positive_embeddings": torch.randn(2, 3, 32),
    }
    subject = UNet("sd15", attention_type="gated")
    assert ops_of_a_match(k, subject, open_the_gates, cross_attention_kwargs={"gligen": boxes})["attention"]


@pytest.mark.parametrize(
    "change",
    [lambda model: model.fuse_qkv_projections(), lambda model: model.set_attention_slice(1)],
    ids=["fused", "sliced"],
)
def test_unet_features_that_swap_the_processor(k, change):
    ops = ops_of_a_match(k, SDXL, change)
    assert ops["linear_glu"] and not ops["attention"]


def test_a_chunked_feed_forward(k):
    def chunk(model):
        for block in model.transformer_blocks:
            block.set_chunk_feed_forward(1)

    # Attention's output, and both GEMMs of the feed-forward for each of the two samples.
    assert ops_of_a_match(k, DIT, chunk)["linear"] == 2 * 5


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"double_self_attention": True}, {}),
        ({"final_dropout": True, "ff_bias": False}, {}),
        ({"ff_inner_dim": 20}, {}),
        ({"positional_embeddings": "sinusoidal", "num_positional_embeddings": 24}, {}),
        ({}, {"attention_mask": torch.linspace(-3, 3, 2 * 24 * 24).view(2, 24, 24).sin()}),
        ({"norm_type": "ada_norm_single"}, {"timestep": torch.linspace(-1, 1, 2 * 6 * 32).view(2, -1)}),
        (
            {"norm_type": "ada_norm_zero", "num_embeds_ada_norm": 4, "double_self_attention": True},
            {"timestep": torch.tensor([1, 2]), "class_labels": torch.tensor([0, 3])},
        ),
    ],
)
def test_other_forms_of_the_basic_block(k, options, inputs):
    stock, x = BasicTransformerBlock(32, 2, 16, **options).eval(), torch.randn(2, 24, 32)
    ours = copy.deepcopy(stock)
    refused = [entry.detail for entry in k.patch(ours).skipped]
    assert refused == ["its norm type is ada_norm_single"] * (stock.norm_type == "ada_norm_single")
    result, ops = counted(lambda: ours(x, **inputs))
    assert_matches(result, stock(x, **inputs))
    assert ops["linear_qkv"]


@pytest.mark.parametrize(
    "options",
    [
        {"qk_norm": "layer_norm"},
        {"norm_num_groups": 4},
        {"cross_attention_norm": "layer_norm"},
        {"residual_connection": True},
        {"rescale_output_factor": 2.0},
    ],
    ids=str,
)
def test_attention_with_extras_runs_its_processor(k, options):
    stock = BasicTransformerBlock(32, 2, 16, cross_attention_dim=32)
    stock.attn2 = Attention(32, heads=2, dim_head=16, **options)
    ours, (x, text) = patched_copy(k, stock), torch.randn(2, 2, 24, 32)
    result, ops = counted(lambda: ours(x, encoder_hidden_states=text))
    assert_matches(result, stock(x, encoder_hidden_states=text))
    assert ops["attention"] == 1


FALCONS = [
    FALCON,
    LanguageModel("falcon", new_decoder_architecture=True, num_kv_heads=2),
    LanguageModel("falcon", multi_query=False, parallel_attn=False, bias=True),
    LanguageModel("falcon", multi_query=False, parallel_attn=False, alibi=True),
    LanguageModel("falcon", attn_implementation="eager"),
]


@pytest.mark.parametrize("subject", FALCONS, ids=repr)
def test_falcon_architectures(k, subject):
    is_stock = "alibi" in subject.config or "attn_implementation" in subject.config
    assert ops_of_a_match(k, subject)["attention"] == (0 if is_stock else 2)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("subject", FALCONS[:3], ids=repr)
def test_generation(k, subject, padding, cache):
    stock, prompt = subject.build("cpu"), subject.prompt("cpu", 1)
    options = {
        "attention_mask": (torch.arange(7) >= torch.tensor([[0], [padding]])).long(),
        "max_new_tokens": 3,
        "cache_implementation": cache,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    ours = patched_copy(k, stock)
    result, ops = counted(lambda: ours.generate(prompt, **options))
    assert_matches(result.logits, stock.generate(prompt, **options).logits)
    assert ops["rope_qk"] >= 6


def test_a_falcon_cache_passes_between_stock_and_patched(k):
    subject = FALCONS[1]
    stock, prompt = subject.build("cpu"), subject.prompt("cpu")
    cache = patched_copy(k, stock)(prompt[:, :-1], use_cache=True).past_key_values
    assert_matches(stock(prompt[:, -1:], past_key_values=cache).logits, stock(prompt).logits[:, -1:])


def test_falcon_attention_weights(k):
    stock = FALCONS[-1].build("cpu")
    outputs = [
        model(FALCON.prompt("cpu"), output_attentions=True) for model in (patched_copy(k, stock), stock)
    ]
    assert len(outputs[0].attentions) == 2
    assert_matches(outputs[0].attentions, outputs[1].attentions)


def test_falcon_with_another_activation(k):
    model = LanguageModel("falcon", activation="relu").build("cpu")
    assert {entry.detail for entry in k.patch(model).skipped} == {"its activation is ReLU, not GELU"}


@pytest.mark.parametrize(("name", "norms"), [("gemma", 5), ("gemma2", 9), ("gemma3", 13)])
def test_every_norm_of_gemma_is_one_op(k, name, norms):
    ops = ops_of_a_match(k, LanguageModel(name))
    assert ops["adaln"] + ops["add_adaln"] == 2 * norms


def test_gemmas_small_weights_are_not_lost_beside_the_one(k):
    norm = LanguageModel("gemma").build("cpu", torch.bfloat16).model.norm
    norm.weight.fill_(2**-8 - 2**-12)  # 1 + weight is 1 in bf16
    x = torch.randn(64, 64).bfloat16()
    assert (patched_copy(k, norm)(x) != norm(x)).float().mean() < 0.01


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"scale": 1000}, {"flip_sin_to_cos": False}, {"num_channels": 255}, {"downscale_freq_shift": 0}],
    ids=str,
)
def test_dits_timestep_embedding_is_stocks_bit_for_bit(k, device, options, autocast):
    stock = DIT.build(device)
    vars(stock.transformer_blocks[0].norm1.emb.time_proj).update(options)
    ours, theirs = (
        each.transformer_blocks[0].norm1.emb.time_proj for each in (patched_copy(k, stock), stock)
    )
    assert k.patching.marks.mark_of(ours) is not None
    with torch.autocast(device, enabled=autocast):
        for timesteps in (torch.arange(1000, device=device), 1000 * torch.rand(9, device=device).half()):
            assert torch.equal(ours(timesteps), theirs(timesteps))
