"""Models of the real architectures with random weights, for the tests, benchmarks and examples.

Weights are drawn on the device in the target dtype, from a fixed seed, and the caller's random state is
left alone. Another device or dtype draws other weights: to compare precisions, cast one model.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from diffusers import (
    AutoencoderKLLTX2Video,
    AutoencoderKLLTXVideo,
    AutoencoderKLQwenImage,
    AutoencoderKLWan,
    DiTTransformer2DModel,
    FlowMatchEulerDiscreteScheduler,
    Flux2Transformer2DModel,
    FluxTransformer2DModel,
    LTX2LatentUpsamplerModel,
    LTX2VideoDiffusionDecoderModel,
    LTX2VideoTransformer3DModel,
    LTXLatentUpsamplerModel,
    LTXPipeline,
    LTXVideoTransformer3DModel,
    QwenImageTransformer2DModel,
    UNet2DConditionModel,
    WanTransformer3DModel,
    WanVACETransformer3DModel,
)
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

Device = torch.device | str
T = TypeVar("T")

SEED = 0

LTX_SIZES: dict[str, dict[str, Any]] = {
    "tiny": {
        "in_channels": 8,
        "out_channels": 8,
        "num_layers": 2,
        "num_attention_heads": 4,
        "attention_head_dim": 16,
        "cross_attention_dim": 64,
        "caption_channels": 32,
    },
    "2b": {},
    "13b": {"num_layers": 48, "attention_head_dim": 128, "cross_attention_dim": 4096},
}

# It compresses as the true one does, so the same video sizes give the same token counts.
_TINY_VAE = {
    "latent_channels": LTX_SIZES["tiny"]["in_channels"],
    "block_out_channels": (8, 8, 16, 16),
    "decoder_block_out_channels": (8, 8, 16, 16),
    "layers_per_block": (1, 1, 1, 1, 1),
    "decoder_layers_per_block": (1, 1, 1, 1, 1),
}

_VAE_095 = {
    "down_block_types": ("LTXVideo095DownBlock3D",) * 4,
    "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
    "spatio_temporal_scaling": (True,) * 4,
    "decoder_spatio_temporal_scaling": (True,) * 3,
    "decoder_inject_noise": (False,) * 4,
    "upsample_residual": (True,) * 3,
    "upsample_factor": (2, 2, 2),
    "timestep_conditioning": True,
    "spatial_compression_ratio": 32,
    "temporal_compression_ratio": 8,
    "block_out_channels": (128, 256, 512, 1024, 2048),
    "decoder_block_out_channels": (256, 512, 1024),
    "layers_per_block": (4, 6, 6, 2, 2),
    "decoder_layers_per_block": (5,) * 4,
}
_TINY_VAE_095 = {
    **_TINY_VAE,
    "block_out_channels": (8, 16, 32, 64, 128),
    "decoder_block_out_channels": (16, 32, 64),
    "decoder_layers_per_block": (2, 1, 1, 2),
}

CAUSAL_LM_FAMILIES = (
    "llama",
    "mistral",
    "ministral",
    "qwen2",
    "qwen3",
    "smollm3",
    "granite",
    "phi3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "olmo2",
    "olmo3",
)
CAUSAL_LM_SIZES: dict[str, dict[str, Any]] = {
    "tiny": {
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 176,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 256,
        "tie_word_embeddings": False,
        "rope_theta": 10_000.0,
    },
    "135m": {  # SmolLM2-135M
        "num_hidden_layers": 30,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
        "rope_theta": 100_000.0,
    },
    "0.6b": {  # Qwen3-0.6B
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
    "4b": {  # the text model of Gemma 3 4B
        "num_hidden_layers": 34,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262208,
        "tie_word_embeddings": True,
        "sliding_window": 1024,
    },
    "1b": {  # Llama-3.2-1B
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "tie_word_embeddings": True,
        "rope_theta": 500_000.0,
    },
    "8b": {  # Llama-3-8B
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "tie_word_embeddings": False,
        "rope_theta": 500_000.0,
    },
}


class _Architecture(NamedTuple):
    build: Any  # from the settings
    true: dict[str, Any]
    tiny: dict[str, Any]  # changes to the true settings. Heads keep a size that our GPU kernels take.


def _language_model(model_type: str) -> Any:
    def build(**settings: Any) -> PreTrainedModel:
        config = AutoConfig.for_model(model_type, bos_token_id=None, eos_token_id=None, **settings)
        return AutoModelForCausalLM.from_config(config, dtype=torch.get_default_dtype())

    return build


def _as_loaded(cls: Any) -> Any:
    """`from_pretrained` leaves some of this class's parameters in fp32, whatever dtype it is asked for."""

    def build(**settings: Any) -> nn.Module:
        model = cls(**settings)
        for name, parameter in model.named_parameters():
            if set(name.split(".")).intersection(cls._keep_in_fp32_modules):
                parameter.data = parameter.data.float()
        return model

    return build


_TINY_WAN = {
    "num_layers": 2,
    "num_attention_heads": 2,
    "attention_head_dim": 64,
    "ffn_dim": 256,
    "in_channels": 4,
    "out_channels": 4,
    "text_dim": 32,
    "freq_dim": 32,
    "rope_max_seq_len": 32,
}
_TINY_FLUX2 = {
    "in_channels": 16,
    "num_layers": 2,
    "num_single_layers": 2,
    "num_attention_heads": 2,
    "attention_head_dim": 64,
    "axes_dims_rope": (16, 16, 16, 16),
    "joint_attention_dim": 32,
    "timestep_guidance_channels": 32,
}
_TINY_LM = {"num_hidden_layers": 2, "vocab_size": 256, "initializer_range": 0.05}
_TINY_GEMMA = {
    **_TINY_LM,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
_TINY_UNET = {
    "block_out_channels": (32, 128),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 8,
    "attention_head_dim": 2,  # in this model, the number of heads
    "cross_attention_dim": 32,
    "sample_size": 16,
}
_TINY_WAN_VAE = {"base_dim": 8, "z_dim": 8, "num_res_blocks": 1}
_TINY_UPSAMPLER = {"in_channels": 8, "mid_channels": 64, "num_blocks_per_stage": 1}
ARCHITECTURES = {
    "ltx-vae-0.9.0": _Architecture(AutoencoderKLLTXVideo, {}, _TINY_VAE),
    "ltx-vae-0.9.5": _Architecture(AutoencoderKLLTXVideo, _VAE_095, _TINY_VAE_095),
    "ltx2-vae": _Architecture(
        AutoencoderKLLTX2Video,
        {"decoder_causal": False, "spatial_compression_ratio": 32, "temporal_compression_ratio": 8},
        {**_TINY_VAE_095, "block_out_channels": (16, 32, 64, 128)},
    ),
    "ltx2-decoder": _Architecture(
        LTX2VideoDiffusionDecoderModel,
        {},
        {
            "latent_channels": 8,
            "decoder_stage_channels": (128, 64, 64, 64, 64),
            "decoder_stage_depths": (1, 1, 1, 1, 2),
            "decoder_stage_kernels": ((3, 1, 3), (3, 3, 3), (3, 3, 3), (3, 5, 5)),
            "decoder_upsample_channel_reductions": (2, 1, 1, 1),
            "decoder_stage5_kernel": (5, 3, 7),
            "decoder_t_emb_dim": 32,
        },
    ),
    "ltx-upsampler": _Architecture(LTXLatentUpsamplerModel, {}, _TINY_UPSAMPLER),
    "ltx2-upsampler": _Architecture(LTX2LatentUpsamplerModel, {}, _TINY_UPSAMPLER),
    "wan-vae-2.1": _Architecture(AutoencoderKLWan, {}, _TINY_WAN_VAE),
    "wan-vae-2.2": _Architecture(
        AutoencoderKLWan,
        {
            "base_dim": 160,
            "decoder_base_dim": 256,
            "z_dim": 48,
            "is_residual": True,
            "in_channels": 12,
            "out_channels": 12,
            "patch_size": 2,
            "scale_factor_spatial": 16,
        },
        {**_TINY_WAN_VAE, "decoder_base_dim": 8},
    ),
    "qwen-image-vae": _Architecture(AutoencoderKLQwenImage, {}, _TINY_WAN_VAE),
    "flux": _Architecture(  # FLUX.1-dev
        FluxTransformer2DModel,
        {"guidance_embeds": True},
        {
            "in_channels": 8,
            "num_layers": 2,
            "num_single_layers": 2,
            "num_attention_heads": 2,
            "attention_head_dim": 64,
            "axes_dims_rope": (8, 28, 28),
            "joint_attention_dim": 32,
            "pooled_projection_dim": 16,
        },
    ),
    "ltx2": _Architecture(
        LTX2VideoTransformer3DModel,
        {"rope_type": "split"},
        {
            "num_layers": 2,
            "caption_channels": 32,
            "in_channels": 8,
            "out_channels": 8,
            "num_attention_heads": 2,
            "cross_attention_dim": 256,
            "audio_in_channels": 8,
            "audio_out_channels": 8,
            "audio_num_attention_heads": 2,
            "audio_cross_attention_dim": 128,
        },
    ),
    "wan": _Architecture(_as_loaded(WanTransformer3DModel), {}, _TINY_WAN),  # Wan 2.1 T2V 14B
    "wan-i2v": _Architecture(  # Wan 2.1 I2V 14B
        _as_loaded(WanTransformer3DModel),
        {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120},
        {**_TINY_WAN, "in_channels": 12, "image_dim": 32, "added_kv_proj_dim": 128},
    ),
    "wan-vace": _Architecture(  # Wan 2.1 VACE 14B
        _as_loaded(WanVACETransformer3DModel),
        {},
        {**_TINY_WAN, "vace_layers": [0, 1], "vace_in_channels": 72},
    ),
    "qwen-image": _Architecture(
        QwenImageTransformer2DModel,
        {},
        {
            "in_channels": 16,
            "out_channels": 4,
            "num_layers": 2,
            "num_attention_heads": 2,
            "attention_head_dim": 64,
            "axes_dims_rope": (8, 28, 28),
            "joint_attention_dim": 32,
        },
    ),
    "flux2": _Architecture(Flux2Transformer2DModel, {}, _TINY_FLUX2),  # FLUX.2-dev
    "flux2-klein": _Architecture(  # FLUX.2-klein-9B
        Flux2Transformer2DModel,
        {
            "num_single_layers": 24,
            "num_attention_heads": 32,
            "joint_attention_dim": 12288,
            "guidance_embeds": False,
        },
        _TINY_FLUX2,
    ),
    "dit": _Architecture(  # DiT-XL/2 at 512 x 512
        DiTTransformer2DModel,
        {"sample_size": 64, "out_channels": 8},
        {"sample_size": 16, "num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 64},
    ),
    "sd15": _Architecture(UNet2DConditionModel, {"sample_size": 64, "cross_attention_dim": 768}, _TINY_UNET),
    "sdxl": _Architecture(
        UNet2DConditionModel,
        {
            "sample_size": 128,
            "block_out_channels": (320, 640, 1280),
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            "transformer_layers_per_block": (1, 2, 10),
            "attention_head_dim": (5, 10, 20),
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        },
        {
            **_TINY_UNET,
            "transformer_layers_per_block": 1,
            "addition_time_embed_dim": 8,
            "projection_class_embeddings_input_dim": 64,
        },
    ),
    "falcon": _Architecture(  # Falcon-7B
        _language_model("falcon"), {}, {**_TINY_LM, "hidden_size": 256, "num_attention_heads": 4}
    ),
    "gemma": _Architecture(_language_model("gemma"), {}, _TINY_GEMMA),  # Gemma-7B
    "gemma2": _Architecture(_language_model("gemma2"), {}, _TINY_GEMMA),
    "gemma3": _Architecture(_language_model("gemma3_text"), {}, _TINY_GEMMA),
}


def _sized(sizes: Mapping[str, T], size: str) -> T:
    if size not in sizes:
        raise ValueError(f"size must be one of {', '.join(sizes)}, got {size!r}")
    return sizes[size]


@contextmanager
def _drawing_weights(device: Device, dtype: torch.dtype) -> Iterator[None]:
    device = torch.device(device)
    gpus = []
    if device.type == "cuda":
        gpus = [torch.cuda.current_device() if device.index is None else device.index]
    previous_dtype = torch.get_default_dtype()
    with torch.random.fork_rng(gpus), device, torch.no_grad():
        # torch.manual_seed would also reseed the GPUs whose state is not restored.
        torch.default_generator.manual_seed(SEED)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(SEED)
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(previous_dtype)


def _vary_constants(model: nn.Module) -> None:
    """Norm weights start at one and some biases at zero, which would hide a kernel that ignores them."""
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.normal_(0.0, 0.02)
        elif parameter.dim() == 1 or name.endswith(".gamma"):
            parameter.normal_(1.0, 0.1)


def ltx_transformer(
    size: str, device: Device, dtype: torch.dtype, **overrides: Any
) -> LTXVideoTransformer3DModel:
    config = {**_sized(LTX_SIZES, size), **overrides}
    with _drawing_weights(device, dtype):
        transformer = LTXVideoTransformer3DModel(**config)
        _vary_constants(transformer)
    return transformer.eval()


def ltx_pipeline(size: str, device: Device, dtype: torch.dtype, pipeline_class: type = LTXPipeline) -> Any:
    """A pipeline with the 0.9.0 VAE and no text encoder: call it with `prompt_embeddings`."""
    transformer = ltx_transformer(size, device, dtype)
    with _drawing_weights(device, dtype):
        vae = AutoencoderKLLTXVideo(**(_TINY_VAE if size == "tiny" else {}))
    return pipeline_class(
        scheduler=FlowMatchEulerDiscreteScheduler(),
        vae=vae.eval(),
        text_encoder=None,
        tokenizer=None,
        transformer=transformer,
    )


def prompt_embeddings(pipe: Any, batch: int = 1, tokens: int = 128, seed: int = SEED) -> dict[str, Tensor]:
    """The pipeline's prompt arguments. Every prompt is padded to `tokens`, from a length of its own."""
    transformer = pipe.transformer
    device = pipe._execution_device  # differs from the weights' device under offload
    generator = torch.Generator().manual_seed(seed)
    arguments = {}
    for prefix in ("", "negative_"):
        embeddings = torch.randn(batch, tokens, transformer.config.caption_channels, generator=generator)
        lengths = torch.randint(max(tokens // 4, 1), max(3 * tokens // 4, 2), (batch, 1), generator=generator)
        arguments[f"{prefix}prompt_embeds"] = embeddings.to(device, transformer.dtype)
        arguments[f"{prefix}prompt_attention_mask"] = (torch.arange(tokens) < lengths).to(device)
    return arguments


def causal_lm(
    size: str, device: Device, dtype: torch.dtype, family: str = "llama", **config_overrides: Any
) -> PreTrainedModel:
    """It has no end-of-text token, so `generate` always runs to its limit."""
    if family not in CAUSAL_LM_FAMILIES:
        raise ValueError(f"family must be one of {', '.join(CAUSAL_LM_FAMILIES)}, got {family!r}")
    settings = {
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
        **_sized(CAUSAL_LM_SIZES, size),
        **config_overrides,
    }
    settings.setdefault("head_dim", settings["hidden_size"] // settings["num_attention_heads"])
    with _drawing_weights(device, dtype):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings), dtype=dtype)
        _vary_constants(model)
        # Gemma adds one to its norms' weights. Twice the scores would make a deep model chaotic.
        for name, parameter in model.named_parameters() if family.startswith("gemma") else ():
            parameter.sub_(float(name.endswith("norm.weight")))
    return model.eval()


def family_model(name: str, device: Device, dtype: torch.dtype, *, tiny: bool, **overrides: Any) -> Any:
    """One of `ARCHITECTURES`, with `overrides` in its config."""
    if name not in ARCHITECTURES:
        raise ValueError(f"name must be one of {', '.join(ARCHITECTURES)}, got {name!r}")
    architecture = ARCHITECTURES[name]
    settings = {**architecture.true, **(architecture.tiny if tiny else {}), **overrides}
    with _drawing_weights(device, dtype):
        model = architecture.build(**settings)
        _vary_constants(model)
    return model.eval()
