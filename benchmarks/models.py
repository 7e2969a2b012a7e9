"""Whole models at their true sizes with random bf16 weights: patched, beside eager and torch.compile."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .case import Case, Prepare, Result, Setting
from .contenders import compare, compile_blocks, compile_layers, patch_strictly, sharing_weights


class Video(NamedTuple):
    frames: int
    width: int = 768
    height: int = 512
    per_token: bool = False  # timesteps, as in image-to-video


def ltx_step_inputs(model: Any, video: Video, batch: int = 2) -> dict[str, Any]:
    """One step, which a batch of two guides, with 128 text tokens of which some are padding."""
    options = {"device": model.device, "dtype": model.dtype}
    grid = {
        "num_frames": (video.frames - 1) // 8 + 1,
        "height": video.height // 32,
        "width": video.width // 32,
    }
    tokens = grid["num_frames"] * grid["height"] * grid["width"]
    lengths = torch.tensor([[24], [96]], device=model.device)[:batch]
    return {
        "hidden_states": torch.randn(batch, tokens, model.config.in_channels, **options),
        "encoder_hidden_states": torch.randn(batch, 128, model.config.caption_channels, **options),
        "encoder_attention_mask": torch.arange(128, device=model.device) < lengths,
        "timestep": 1000 * torch.rand((batch, tokens) if video.per_token else batch, device=model.device),
        "rope_interpolation_scale": (8 / 25, 32, 32),
        **grid,
    }


def _ltx_step(size: str, video: Video, setting: Setting, fp8: bool = False) -> Callable[[], Result]:
    from tools.random_models import ltx_transformer  # slow to import, and the op benchmarks do without

    eager = ltx_transformer("tiny" if setting.tiny else size, setting.device, torch.bfloat16)
    inputs = ltx_step_inputs(eager, video._replace(width=64, height=32) if setting.tiny else video)
    ours, compiled = patch_strictly(setting, sharing_weights(eager), fp8), compile_blocks(setting, eager)
    return compare(setting, lambda model: model(**inputs).sample, ours=ours, compiled=compiled, eager=eager)


def with_parts(pipe: Any, **parts: nn.Module) -> Any:
    return type(pipe)(**{**pipe.components, **parts})


def generating(setting: Setting, like: Any, output_type: str) -> Callable[[Any], Tensor]:
    """Calls a pipeline for 49 frames in 30 steps, with no text encoder."""
    from tools.random_models import prompt_embeddings

    options = {"width": 64, "height": 64} if setting.tiny else {"width": 768, "height": 512}
    options |= {"num_frames": 49, "num_inference_steps": 2 if setting.tiny else 30}
    prompt = prompt_embeddings(like)

    def run(pipe: Any) -> Tensor:
        pipe.set_progress_bar_config(disable=True)
        generator = torch.Generator(setting.device).manual_seed(0)
        return pipe(**prompt, **options, generator=generator, output_type=output_type).frames

    return run


def _ltx_fp8_denoising(setting: Setting) -> Callable[[], Result]:
    """A pipeline call with no decoding."""
    from tools.random_models import ltx_pipeline

    eager = ltx_pipeline("tiny" if setting.tiny else "2b", setting.device, torch.bfloat16)
    run = generating(setting, eager, "latent")
    ours = patch_strictly(
        setting, with_parts(eager, transformer=sharing_weights(eager.transformer)), fp8=True
    )
    compiled = with_parts(eager, transformer=compile_blocks(setting, eager.transformer))
    return compare(setting, run, rounds=2, ours=ours, compiled=compiled, eager=eager)


def _llama_prefill(tokens: int, setting: Setting) -> Callable[[], Result]:
    from tools.random_models import causal_lm

    eager = causal_lm("tiny" if setting.tiny else "8b", setting.device, torch.bfloat16)
    prompt = torch.randint(
        eager.config.vocab_size, (1, 16 if setting.tiny else tokens), device=setting.device
    )
    compiled = compile_layers(setting, eager)
    ours = patch_strictly(setting, sharing_weights(eager))
    return compare(
        setting,
        lambda model: model(prompt, use_cache=False).logits,
        ours=ours,
        compiled=compiled,
        eager=eager,
    )


def cases() -> Iterator[Case]:
    step_2b = functools.partial(_ltx_step, "2b")
    workloads: list[tuple[str, Prepare, int]] = [
        ("LTX-2B step 49 frames", functools.partial(step_2b, Video(49)), 6),
        ("LTX-2B step 161 frames", functools.partial(step_2b, Video(161)), 7),
        ("LTX-2B step 161 frames per-token", functools.partial(step_2b, Video(161, per_token=True)), 8),
        ("LTX-2B step 704x480 121 frames", functools.partial(step_2b, Video(121, 704, 480)), 7),
        ("LTX-13B step 49 frames", functools.partial(_ltx_step, "13b", Video(49)), 29),
        ("LTX-2B fp8 step 49 frames", functools.partial(step_2b, Video(49), fp8=True), 9),
        ("LTX-2B fp8 30 steps 49 frames", _ltx_fp8_denoising, 10),
        ("Llama-3-8B prefill 4096", functools.partial(_llama_prefill, 4096), 27),
        ("Llama-3-8B prefill 1000", functools.partial(_llama_prefill, 1000), 20),
    ]
    for name, prepare, gigabytes in workloads:
        yield Case(f"model {name}", prepare, gigabytes)
