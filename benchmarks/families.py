"""The other model families at their true sizes with random bf16 weights: patched, beside eager."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .case import Case, Result, Setting
from .contenders import beside_eager, compare, compile_blocks, patch_strictly, sharing_weights

Step = Callable[[Any], Tensor]  # calls a model on fixed inputs


def _noise(model: Any, *shape: int) -> Tensor:
    """Drawn in bf16, so that a model's fp32 twin gets the same values from the same seed."""
    return torch.randn(shape, device=model.device, dtype=torch.bfloat16).to(model.dtype)


def _flux_step(model: Any, tiny: bool) -> Step:
    """One image of 1024 x 1024 and 512 text tokens; guidance is distilled, so there is no second sample."""
    config, side, words = model.config, 6 if tiny else 64, 8 if tiny else 512
    grid = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
    inputs = {
        "hidden_states": _noise(model, 1, side * side, config.in_channels),
        "encoder_hidden_states": _noise(model, 1, words, config.joint_attention_dim),
        "pooled_projections": _noise(model, 1, config.pooled_projection_dim),
        "timestep": torch.full((1,), 0.5, device=model.device),
        "guidance": torch.full((1,), 3.5, device=model.device),
        "img_ids": grid.to(model.device, model.dtype),
        "txt_ids": torch.zeros(words, 3, device=model.device, dtype=model.dtype),
    }
    return lambda each: each(**inputs).sample


def ltx2_step(model: Any, tiny: bool, batch: int = 2, size: tuple[int, int] = (16, 24)) -> Step:
    """121 frames with their sound, and 1,024 text tokens: by default a guided step at 768 x 512."""
    frames, height, width, sounds, words = (2, 3, 4, 9, 8) if tiny else (16, *size, 126, 1024)
    config = model.config
    mask = torch.ones(batch, words, device=model.device)
    inputs = {
        "hidden_states": _noise(model, batch, frames * height * width, config.in_channels),
        "audio_hidden_states": _noise(model, batch, sounds, config.audio_in_channels),
        "encoder_hidden_states": _noise(model, batch, words, config.caption_channels),
        "audio_encoder_hidden_states": _noise(model, batch, words, config.caption_channels),
        "encoder_attention_mask": mask,
        "audio_encoder_attention_mask": mask,
        "timestep": torch.full((batch,), 500.0, device=model.device),
        "num_frames": frames,
        "height": height,
        "width": width,
        "audio_num_frames": sounds,
    }
    return lambda each: torch.cat(each(**inputs, return_dict=False), dim=1)


def wan_step(model: Any, tiny: bool) -> Step:
    """81 frames of 832 x 480 and 512 text tokens. The pipeline guides with two such calls."""
    config, size, words = model.config, (3, 6, 8) if tiny else (21, 60, 104), 8 if tiny else 512
    latents, text = _noise(model, 1, config.in_channels, *size), _noise(model, 1, words, config.text_dim)
    timestep = torch.full((1,), 500.0, device=model.device)
    return lambda each: each(latents, timestep, text).sample


def qwen_image_step(model: Any, tiny: bool) -> Step:
    """One image of 1328 x 1328 and 128 text tokens. The pipeline passes no mask for a single prompt."""
    config, side, words = model.config, 6 if tiny else 83, 8 if tiny else 128
    inputs = {
        "hidden_states": _noise(model, 1, side * side, config.in_channels),
        "encoder_hidden_states": _noise(model, 1, words, config.joint_attention_dim),
        "timestep": torch.full((1,), 0.5, device=model.device),
        "img_shapes": [[(1, side, side)]],
    }
    return lambda each: each(**inputs).sample


def flux2_step(model: Any, tiny: bool) -> Step:
    """One image of 1024 x 1024 and 512 text tokens."""
    config, side, words = model.config, 6 if tiny else 64, 8 if tiny else 512

    def ids(*sizes: int) -> Tensor:
        return torch.cartesian_prod(*(torch.arange(size, device=model.device) for size in sizes))

    inputs = {
        "hidden_states": _noise(model, 1, side * side, config.in_channels),
        "encoder_hidden_states": _noise(model, 1, words, config.joint_attention_dim),
        "timestep": torch.full((1,), 0.5, device=model.device),
        "img_ids": ids(1, side, side, 1),
        "txt_ids": ids(1, 1, 1, words),
    }
    return lambda each: each(**inputs).sample


def _latents(model: Any) -> tuple[Tensor, Tensor]:
    """A guided pair at the model's own resolution, and its timesteps."""
    side = model.config.sample_size
    return _noise(model, 2, model.config.in_channels, side, side), torch.full((2,), 500, device=model.device)


def _unet_step(model: Any, tiny: bool) -> Step:
    config, added = model.config, None
    inputs = (*_latents(model), _noise(model, 2, 77, config.cross_attention_dim))
    if config.addition_embed_type:
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        added = {"text_embeds": _noise(model, 2, pooled), "time_ids": _noise(model, 2, 6)}
    return lambda each: each(*inputs, added_cond_kwargs=added).sample


def _dit_step(model: Any, tiny: bool) -> Step:
    inputs = (*_latents(model), torch.tensor([207, 1000], device=model.device))
    return lambda each: each(*inputs).sample


def _prefill(model: Any, tiny: bool) -> Step:
    prompt = torch.randint(model.config.vocab_size, (1, 16 if tiny else 2048), device=model.device)
    return lambda each: each(prompt, use_cache=False).logits


def _prepare(
    name: str, make_step: Callable[[Any, bool], Step], compiles: bool, setting: Setting
) -> Callable[[], Result]:
    from tools.random_models import family_model  # slow to import, and the op benchmarks do without

    eager = family_model(name, setting.device, torch.bfloat16, tiny=setting.tiny)

    def seeded_step(model: Any) -> Step:
        torch.manual_seed(0)
        return make_step(model, setting.tiny)

    if not compiles:
        return beside_eager(setting, seeded_step, eager)
    ours, compiled = patch_strictly(setting, sharing_weights(eager)), compile_blocks(setting, eager)
    return compare(setting, seeded_step(eager), rounds=4, ours=ours, compiled=compiled, eager=eager)


def cases() -> Iterator[Case]:
    for label, name, make_step, compiles, gigabytes in [
        ("FLUX step 1024", "flux", _flux_step, True, 27),
        ("LTX-2 step", "ltx2", ltx2_step, True, 43),
        ("SDXL step 1024", "sdxl", _unet_step, False, 20),
        ("SD1.5 step", "sd15", _unet_step, False, 8),
        ("DiT step", "dit", _dit_step, False, 7),
        ("Falcon prefill", "falcon", _prefill, False, 50),
        ("Gemma prefill", "gemma", _prefill, False, 62),
    ]:
        yield Case(f"family {label}", functools.partial(_prepare, name, make_step, compiles), gigabytes)
