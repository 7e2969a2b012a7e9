"""A model patched, compiled and eager on one set of weights, and the race between them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .case import Result, Setting, relative_error, require_close
from .timing import alternate, wall_timer


def sharing_weights(model: nn.Module) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def peak_bytes(call: Callable[[], object]) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def patch_strictly(setting: Setting, target: Any, fp8: bool = False) -> Any:
    setting.kernels.patch(target, fp8=fp8, strict=True)
    return target


def graph_bytes(setting: Setting, target: Any) -> int:
    """What a patched model keeps between calls, which no call's peak shows. It is left unpatched."""
    before = torch.cuda.memory_allocated()
    setting.kernels.unpatch(target)
    return before - torch.cuda.memory_allocated()


def race(
    setting: Setting, calls: Mapping[str, Callable[[], object]], peer: str, rounds: int, **models: Any
) -> Result:
    """The peaks include the graphs of these `models`."""
    seconds, spread = alternate(
        {name: wall_timer(call, setting.device) for name, call in calls.items()}, rounds
    )
    peaks = {
        name: peak_bytes(call) + (graph_bytes(setting, models[name]) if name in models else 0)
        for name, call in calls.items()
        if not setting.tiny
    }
    return Result(seconds, (peer,), spread, peak_bytes=peaks)


def compare(
    setting: Setting, run: Callable[[Any], Tensor], rounds: int = 8, peer: str = "compiled", **models: Any
) -> Callable[[], Result]:
    """`models` are ours, compiled, eager and any others."""
    calls = {name: functools.partial(run, model) for name, model in models.items()}
    # A deep random model amplifies rounding, so the yardstick is how far torch.compile moves the result.
    expected = calls["eager"]()
    require_close(calls["ours"](), expected, 2 * max(relative_error(calls["compiled"](), expected), 2**-6))
    return functools.partial(race, setting, calls, peer, rounds, **models)


def beside_eager(
    setting: Setting, step_for: Callable[[Any], Callable[[Any], Tensor]], eager: Any, floor: float = 0.0
) -> Callable[[], Result]:
    """`step_for` makes a step on the same inputs, in a model's dtype. fp32 needs a `floor` for the error."""
    step, ours = step_for(eager), patch_strictly(setting, sharing_weights(eager))
    calls = {"ours": functools.partial(step, ours), "eager": functools.partial(step, eager)}
    # With no compiled model to show how far rounding moves the result, the fp32 model is the judge.
    wide = copy.deepcopy(eager).float()
    exact = step_for(wide)(wide)
    require_close(calls["ours"](), exact, max(1.25 * relative_error(calls["eager"](), exact), floor))
    return functools.partial(race, setting, calls, "eager", 8)


def compile_blocks(setting: Setting, eager: nn.Module) -> Any:
    compiled = sharing_weights(eager)
    compiled.compile_repeated_blocks(fullgraph=True, dynamic=False, disable=setting.tiny)
    return compiled


def compile_layers(setting: Setting, eager: Any) -> Any:
    """For calls with no KV cache. Compiled whole, a decoder makes a dense mask and is no faster."""
    compiled = sharing_weights(eager)
    for part in (*compiled.model.layers, compiled.model.norm):
        part.compile(fullgraph=True, dynamic=False, disable=setting.tiny)
    return compiled
