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


def _peak_bytes(call: Callable[[], object]) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def patch_strictly(setting: Setting, target: Any, fp8: bool = False) -> Any:
    setting.kernels.patch(target, fp8=fp8, strict=True)
    return target


def race(setting: Setting, calls: Mapping[str, Callable[[], object]], peer: str, rounds: int) -> Result:
    seconds, spread = alternate(
        {name: wall_timer(call, setting.device) for name, call in calls.items()}, rounds
    )
    peaks = {} if setting.tiny else {name: _peak_bytes(call) for name, call in calls.items()}
    return Result(seconds, (peer,), spread, peak_bytes=peaks)


def compare(
    setting: Setting, run: Callable[[Any], Tensor], rounds: int = 8, **models: Any
) -> Callable[[], Result]:
    """`models` are ours, compiled and eager."""
    calls = {name: functools.partial(run, model) for name, model in models.items()}
    # A deep random model amplifies rounding, so the yardstick is how far torch.compile moves the result.
    expected = calls["eager"]()
    require_close(calls["ours"](), expected, 2 * max(relative_error(calls["compiled"](), expected), 2**-6))
    return functools.partial(race, setting, calls, "compiled", rounds)


def compile_blocks(setting: Setting, eager: nn.Module) -> Any:
    compiled = sharing_weights(eager)
    compiled.compile_repeated_blocks(fullgraph=True, dynamic=False, disable=setting.tiny)
    return compiled
