"""Forward and backward of the row kernels in bf16, beside Liger, Inductor and a copy of the same bytes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import rows
from .case import Case, Result, Setting, require_close
from .rows import RowOp, Tensors, registered_op, tensors_in
from .timing import alternate_with_copy, graph_timer, input_sets

SIZES = rows.SIZES[1:]
AT_EVERY_SIZE = ("rmsnorm", "rope_qk", "swiglu")
AT_ONE_SIZE = (
    "add_rmsnorm",
    "layernorm",
    "adaln",
    "add_adaln sample",
    "gelu tanh",
    "geglu tanh",
    "norm_rope_qk",
)
# Liger's other ops take views of our inputs, whose gradients PyTorch would then have to put together.
BESIDE_LIGER = (*AT_EVERY_SIZE, "add_rmsnorm", "layernorm")


@torch.enable_grad()
def _both_passes(
    forward: Callable[..., Any], trained: Sequence[int], arguments: Sequence[Any], seeds: Sequence[Tensor]
) -> list[Tensor]:
    """The results, then the gradients."""
    given = [each.detach().requires_grad_() if at in trained else each for at, each in enumerate(arguments)]
    outputs = tensors_in(forward(*given))
    gradients = torch.autograd.grad(outputs, [given[at] for at in trained], seeds)
    return [*(each.detach() for each in outputs), *gradients]


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum({each.data_ptr(): each.nbytes for each in tensors}.values())


def _prepare(op: RowOp, count: int, width: int, setting: Setting) -> Callable[[], Result]:
    device, kernels = setting.device, setting.kernels
    tensors = Tensors(4 if setting.tiny else count, width, device)
    registered = op.name.split()[0]
    ours = registered_op(setting, op.family, registered)
    reference = ours.reference
    forwards = {
        "ours": kernels.dispatch.paths.force("backward")(ours),
        "inductor": torch.compile(reference, dynamic=False, fullgraph=True, disable=setting.tiny),
        "eager": reference,
    }
    if op.name in BESIDE_LIGER:
        forwards |= rows.liger_peer(op, setting)

    def draw(name: str) -> tuple[list[Any], list[Tensor]]:
        """Liger overwrites its inputs, so no two contenders share any."""
        arguments = op.arguments(tensors)
        outputs = forwards["liger" if name == "liger" else "ours"](*arguments)  # its RoPE transposes them
        return arguments, [torch.randn_like(each) for each in tensors_in(outputs)]

    arguments, seeds = draw("ours")
    names = list(inspect.signature(reference).parameters)
    trained = [
        at for at, each in enumerate(arguments) if torch.is_tensor(each) and names[at] not in ("cos", "sin")
    ]
    calls = {name: functools.partial(_both_passes, forward, trained) for name, forward in forwards.items()}

    kept: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        kept.append(tensor.detach())
        return kept[-1]

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        results = calls["ours"](arguments, seeds)
    for ours, expected in zip(results, calls["eager"](arguments, seeds), strict=True):
        require_close(ours, expected, 2**-7)
    for name, call in calls.items():
        call(*draw(name))
    moved = _bytes([*tensors_in(arguments), *seeds, *results]) + _bytes(kept)

    def measure() -> Result:
        sets = {name: input_sets(functools.partial(draw, name), moved, device) for name in calls}
        timers = {name: graph_timer(calls[name], sets[name], device) for name in calls}
        seconds, spread = alternate_with_copy(timers, moved, len(sets["ours"]), device)
        return Result(seconds, ("inductor", "liger"), spread, ceiling="copy")

    return measure


def cases() -> Iterator[Case]:
    ops = {op.name: op for op in rows.OPS}
    for name in (*AT_EVERY_SIZE, *AT_ONE_SIZE):
        for count, width in SIZES if name in AT_EVERY_SIZE else [(16384, 3072)]:
            yield Case(
                f"training {name} {count}x{width}", functools.partial(_prepare, ops[name], count, width)
            )
