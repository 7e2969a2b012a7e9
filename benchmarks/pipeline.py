"""Video models beyond one step: the autoencoders, and a whole call of LTX-Video's pipeline."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .case import Case, Prepare, Result, Setting
from .contenders import beside_eager, compare, compile_blocks, patch_strictly, sharing_weights
from .models import generating, with_parts


def _compile_decoder(setting: Setting, eager: Any) -> Any:
    compiled = sharing_weights(eager)
    compiled.decoder.compile(fullgraph=True, dynamic=False, disable=setting.tiny)
    return compiled


def _decode(name: str, setting: Setting) -> Callable[[], Result]:
    from tools.random_models import family_model  # slow to import, and the op benchmarks do without

    eager = family_model(name, setting.device, torch.bfloat16, tiny=setting.tiny)
    options: dict[str, Any] = {"device": setting.device, "dtype": torch.bfloat16}
    latents = torch.randn(
        1, eager.config.latent_channels, *((2, 2, 2) if setting.tiny else (7, 16, 24)), **options
    )
    timestep = torch.full((1,), 0.05, **options) if eager.config.timestep_conditioning else None
    ours, compiled = patch_strictly(setting, sharing_weights(eager)), _compile_decoder(setting, eager)
    return compare(
        setting, lambda vae: vae.decode(latents, timestep).sample, ours=ours, compiled=compiled, eager=eager
    )


def _decode_wan(dtype: torch.dtype, setting: Setting) -> Callable[[], Result]:
    from tools.random_models import family_model

    eager = family_model("wan-vae-2.1", setting.device, dtype, tiny=setting.tiny)
    sizes = (2, 2, 2) if setting.tiny else (5, 60, 104)
    latents = torch.randn(1, eager.config.z_dim, *sizes, device=setting.device, dtype=dtype)

    def step_for(model: Any) -> Callable[[Any], torch.Tensor]:
        own = latents.to(model.dtype)
        return lambda vae: vae.decode(own).sample

    # cuDNN rounds an fp32 convolution's operands to TF32, for the stock model as for ours.
    return beside_eager(setting, step_for, eager, floor=2**-7)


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
        ("VAE 0.9.0 decode 49 frames", functools.partial(_decode, "ltx-vae-0.9.0"), 8),
        ("VAE 0.9.5 decode 49 frames", functools.partial(_decode, "ltx-vae-0.9.5"), 10),
        ("LTX-2B 30 steps and decode", _pipeline, 12),
        ("LTX-2 VAE decode 49 frames", functools.partial(_decode, "ltx2-vae"), 10),
        ("Wan VAE decode 17 frames bf16", functools.partial(_decode_wan, torch.bfloat16), 24),
        ("Wan VAE decode 17 frames fp32", functools.partial(_decode_wan, torch.float32), 24),
    ]
    for name, prepare, gigabytes in workloads:
        yield Case(f"pipeline {name}", prepare, gigabytes)
