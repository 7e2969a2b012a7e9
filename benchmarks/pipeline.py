"""LTX-Video beyond one step: the autoencoder, and a whole pipeline call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .case import Case, Prepare, Result, Setting
from .contenders import compare, compile_blocks, patch_strictly, sharing_weights
from .models import generating, with_parts


def _compile_decoder(setting: Setting, eager: Any) -> Any:
    compiled = sharing_weights(eager)
    compiled.decoder.compile(fullgraph=True, dynamic=False, disable=setting.tiny)
    return compiled


def _decode(version: str, setting: Setting) -> Callable[[], Result]:
    from tools.random_models import family_model  # slow to import, and the op benchmarks do without

    eager = family_model(f"ltx-vae-{version}", setting.device, torch.bfloat16, tiny=setting.tiny)
    options: dict[str, Any] = {"device": setting.device, "dtype": torch.bfloat16}
    latents = torch.randn(
        1, eager.config.latent_channels, *((2, 1, 2) if setting.tiny else (7, 16, 24)), **options
    )
    timestep = torch.full((1,), 0.05, **options) if eager.config.timestep_conditioning else None
    ours, compiled = patch_strictly(setting, sharing_weights(eager)), _compile_decoder(setting, eager)
    return compare(
        setting, lambda vae: vae.decode(latents, timestep).sample, ours=ours, compiled=compiled, eager=eager
    )


def _pipeline(setting: Setting) -> Callable[[], Result]:
    from tools.random_models import ltx_pipeline

    eager = ltx_pipeline("tiny" if setting.tiny else "2b", setting.device, torch.bfloat16)
    ours = with_parts(eager, transformer=sharing_weights(eager.transformer), vae=sharing_weights(eager.vae))
    compiled = with_parts(
        eager,
        transformer=compile_blocks(setting, eager.transformer),
        vae=_compile_decoder(setting, eager.vae),
    )
    run = generating(setting, eager, "pt")
    return compare(setting, run, rounds=2, ours=patch_strictly(setting, ours), compiled=compiled, eager=eager)


def cases() -> Iterator[Case]:
    workloads: list[tuple[str, Prepare, int]] = [
        ("VAE 0.9.0 decode 49 frames", functools.partial(_decode, "0.9.0"), 8),
        ("VAE 0.9.5 decode 49 frames", functools.partial(_decode, "0.9.5"), 10),
        ("LTX-2B 30 steps and decode", _pipeline, 12),
    ]
    for name, prepare, gigabytes in workloads:
        yield Case(f"pipeline {name}", prepare, gigabytes)
