"""14 layers of LTX-Video 2B as people run it: with a LoRA on a block's ten linears, or stored in e4m3.

`bare` is the patched model with neither, in the same precision.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from .case import Case, Prepare, Result, Setting
from .contenders import compare, compile_blocks, patch_strictly, sharing_weights
from .models import Video, ltx_step_inputs

LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]
SHORT, LONG = Video(49), Video(121, 704, 480)


def _model_and_step(setting: Setting, video: Video) -> tuple[Any, Callable[[Any], torch.Tensor]]:
    from tools.random_models import ltx_transformer  # slow to import, and the op benchmarks do without

    model = ltx_transformer(
        "tiny" if setting.tiny else "2b", setting.device, torch.bfloat16, num_layers=2 if setting.tiny else 14
    )
    inputs = ltx_step_inputs(model, video._replace(width=64, height=32) if setting.tiny else video)
    return model, lambda each: each(**inputs).sample


def _beside_bare(race: Callable[[], Result]) -> Callable[[], Result]:
    return lambda: dataclasses.replace(race(), ceiling="bare")


def _lora(
    setting: Setting, rank: int = 64, video: Video = SHORT, fp8: bool = False, then: str | None = None
) -> Callable[[], Result]:
    from peft import LoraConfig

    eager, step = _model_and_step(setting, video)
    # Fusing writes to the weights.
    bare = patch_strictly(setting, (copy.deepcopy if then == "fuse_lora" else sharing_weights)(eager), fp8)
    eager.add_adapter(LoraConfig(r=rank, target_modules=LAYERS, init_lora_weights=False))
    if then is not None:
        getattr(eager, then)()
    ours, compiled = (
        patch_strictly(setting, sharing_weights(eager.eval()), fp8),
        compile_blocks(setting, eager),
    )
    return _beside_bare(compare(setting, step, ours=ours, compiled=compiled, eager=eager, bare=bare))


@contextlib.contextmanager
def _pytorchs_gemms(setting: Setting) -> Iterator[None]:
    """As on a card whose default they are."""
    with mock.patch.dict(setting.kernels.dispatch.paths.PROVEN_ON, product=()):
        yield


def _lora_in_pytorchs_gemms(setting: Setting) -> Callable[[], Result]:
    with _pytorchs_gemms(setting):
        return _pytorchs_gemms(setting)(_lora(setting))


def _stored(setting: Setting, video: Video = SHORT, fp8: bool = False) -> Callable[[], Result]:
    """The compiled model holds the same values in 16 bits, to show how far rounding moves the result."""
    wide, step = _model_and_step(setting, video)
    # Each has weights of its own, since the stock hooks replace them at every step.
    eager, ours = copy.deepcopy(wide), copy.deepcopy(wide)
    for model in (eager, ours):
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    wide.load_state_dict(eager.state_dict())
    others = {
        "compiled": compile_blocks(setting, wide),
        "bare": patch_strictly(setting, sharing_weights(wide), fp8),
    }
    ours = patch_strictly(setting, ours, fp8)
    return _beside_bare(compare(setting, step, peer="eager", ours=ours, eager=eager, **others))


def cases() -> Iterator[Case]:
    workloads: list[tuple[str, Prepare, int]] = [
        ("rank 64", _lora, 5),
        ("rank 64 fp8", functools.partial(_lora, fp8=True), 5),
        ("rank 384", functools.partial(_lora, rank=384), 5),
        ("rank 64 fused", functools.partial(_lora, then="fuse_lora"), 7),
        ("rank 64 disabled", functools.partial(_lora, then="disable_adapters"), 5),
        ("rank 64 PyTorch's GEMMs", _lora_in_pytorchs_gemms, 5),
        ("rank 64 704x480 121 frames", functools.partial(_lora, video=LONG), 5),
        ("e4m3 storage", _stored, 7),
        ("e4m3 storage fp8", functools.partial(_stored, fp8=True), 7),
        ("e4m3 storage 704x480 121 frames", functools.partial(_stored, video=LONG), 7),
    ]
    for name, prepare, gigabytes in workloads:
        yield Case(f"adapter {name}", prepare, gigabytes)
