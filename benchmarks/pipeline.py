"""LTX-Video beyond one plain step: the autoencoder, a whole pipeline call, and a step with a LoRA.

These take the autoencoder's path whether or not it is the card's default.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .case import Case, Prepare, Result, Setting
from .contenders import beside_eager, compare, compile_blocks, patch_strictly, sharing_weights
from .models import Video, generating, ltx_step_inputs, with_parts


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


def _lora_step(setting: Setting) -> Callable[[], Result]:
    from peft import LoraConfig

    from tools.random_models import ltx_transformer

    eager = ltx_transformer("tiny" if setting.tiny else "2b", setting.device, torch.bfloat16)
    layers = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]
    eager.add_adapter(LoraConfig(r=64, target_modules=layers, init_lora_weights=False))
    inputs = ltx_step_inputs(eager.eval(), Video(49, 64, 32) if setting.tiny else Video(49))

    def step_for(model: Any) -> Callable[[Any], Tensor]:
        texts = {name: inputs[name].to(model.dtype) for name in ("hidden_states", "encoder_hidden_states")}
        return lambda each: each(**inputs | texts).sample

    return beside_eager(setting, step_for, eager)


def _on_the_path(prepare: Prepare, setting: Setting) -> Callable[[], Result]:
    forced = setting.kernels.dispatch.paths.force("vae")  # as a decorator, it holds for each call
    return forced(forced(prepare)(setting))


def cases() -> Iterator[Case]:
    workloads: list[tuple[str, Prepare, int]] = [
        ("VAE 0.9.0 decode 49 frames", functools.partial(_decode, "0.9.0"), 8),
        ("VAE 0.9.5 decode 49 frames", functools.partial(_decode, "0.9.5"), 10),
        ("LTX-2B 30 steps and decode", _pipeline, 12),
        ("LTX-2B LoRA step", _lora_step, 16),
    ]
    for name, prepare, gigabytes in workloads:
        yield Case(f"pipeline {name}", functools.partial(_on_the_path, prepare), gigabytes)
