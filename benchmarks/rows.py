"""Row kernels in bf16, beside Inductor, Liger, cuTile and a copy of the same bytes."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import cutile
from .case import Case, Result, Setting, require_close
from .timing import alternate_with_copy, graph_timer, input_sets

EPS = 1e-6
HEAD_DIM = 128
SIZES = [(1, 4096), (256, 4096), (4096, 2048), (16384, 3072), (262144, 128)]


class Tensors:
    """Makes an op's inputs for `rows` x `width` activations, as `[B, S, D]`."""

    def __init__(self, rows: int, width: int, device: str) -> None:
        self.batch = min(rows, 2)
        self.tokens = rows // self.batch
        self.width = width
        self.device = device

    def new(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype)

    def x(self, times: int = 1) -> Tensor:
        return self.new(self.batch, self.tokens, times * self.width)

    def row(self) -> Tensor:
        return self.new(self.width)

    def per_sample(self) -> Tensor:
        return self.new(self.batch, 1, self.width)

    def with_tables(self, count: int, tokens: int) -> list[Tensor]:
        """Views of LTX's timestep embedding, each followed by its row of the block's table."""
        views = self.new(self.batch, tokens, 6, self.width).unbind(2)[:count]
        return [each for view in views for each in (view, self.row())]

    def heads(self, divisor: int = 1) -> Tensor:
        return self.new(self.batch, self.tokens, max(self.width // HEAD_DIM // divisor, 1), HEAD_DIM)

    def head_tables(self) -> list[Tensor]:
        return [self.new(1, self.tokens, 1, HEAD_DIM) for _ in range(2)]

    def ltx_qk(self) -> list[Tensor]:
        tables = [self.new(1, self.tokens, 1, self.width // 2, dtype=torch.float32) for _ in range(2)]
        return [self.x()[:, :, None], self.x()[:, :, None], self.row(), self.row(), *tables]


class RowOp(NamedTuple):
    name: str  # the registered op, then a word for the form
    family: str  # its module in `ops`, whose reference is what Inductor compiles
    arguments: Callable[[Tensors], list[Any]]
    liger: Callable[..., Any] | None = None


def _liger_rope(liger: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, _: bool) -> Any:
    return liger.liger_rope(q.transpose(1, 2), k.transpose(1, 2), cos[:, :, 0], sin[:, :, 0])


def _liger_geglu(liger: Any, x: Tensor, _: bool) -> Any:
    """Liger wants two contiguous tensors; it gets the same bytes cut that way."""
    return liger.liger_geglu(*x.view(2, -1, x.shape[-1] // 2))


OPS = [
    RowOp("rmsnorm", "norms", lambda t: [t.x(), t.row(), EPS], lambda liger, *a: liger.liger_rms_norm(*a)),
    RowOp(
        "add_rmsnorm",
        "norms",
        lambda t: [t.x(), t.x(), t.row(), EPS],
        lambda liger, *a: liger.liger_fused_add_rms_norm(*a),
    ),
    RowOp(
        "layernorm",
        "norms",
        lambda t: [t.x(), t.row(), t.row(), EPS],
        lambda liger, *a: liger.liger_layer_norm(*a),
    ),
    RowOp(
        "adaln",
        "norms",
        lambda t: [t.x(), t.per_sample(), None, t.per_sample(), None, t.row(), EPS, False],
        lambda liger, *a: liger.liger_modulated_rms_norm(a[0], a[5], a[1][:, 0], a[3][:, 0], EPS),
    ),
    RowOp("add_adaln sample", "norms", lambda t: [t.x(), t.x(), *t.with_tables(3, 1), None, EPS, False]),
    RowOp(
        "add_adaln token", "norms", lambda t: [t.x(), t.x(), *t.with_tables(3, t.tokens), None, EPS, False]
    ),
    RowOp("gated_add", "norms", lambda t: [t.x(), t.x(), *t.with_tables(1, 1)]),
    RowOp("gelu erf", "activations", lambda t: [t.x(), False]),
    RowOp("gelu tanh", "activations", lambda t: [t.x(), True]),
    RowOp("geglu tanh", "activations", lambda t: [t.x(2), True], _liger_geglu),
    RowOp("swiglu", "activations", lambda t: [t.x(), t.x()], lambda liger, *a: liger.liger_swiglu(*a)),
    RowOp("rope", "rope", lambda t: [t.heads(), *t.head_tables(), False]),
    RowOp("rope_qk", "rope", lambda t: [t.heads(), t.heads(4), *t.head_tables(), False], _liger_rope),
    RowOp("norm_rope_qk", "rope", lambda t: [*t.ltx_qk(), EPS, True]),
    RowOp("rope_3d", "rope", lambda t: [t.heads(), min(t.tokens, 8), min(t.tokens, 16), [44, 42, 42], 1e4]),
]


def tensors_in(values: Any) -> list[Tensor]:
    return [values] if isinstance(values, Tensor) else [each for each in values if isinstance(each, Tensor)]


def registered_op(setting: Setting, family: str, name: str) -> Any:
    ops = getattr(setting.kernels.ops, family)
    return getattr(ops, f"{name}_op", None) or getattr(ops, name)


def beside_inductor(
    setting: Setting, family: str, name: str, draw: Callable[[], list[Any]], **others: Callable[..., Any]
) -> Callable[[], Result]:
    """A registered op beside its compiled reference, other peers and a copy."""
    device, reference = setting.device, registered_op(setting, family, name).reference
    compiled = torch.compile(reference, dynamic=False, fullgraph=True, disable=setting.tiny)
    calls = {"ours": getattr(setting.kernels._ops.ops, name).default, "inductor": compiled, **others}

    arguments = draw()
    outputs = tensors_in(calls["ours"](*arguments))
    for ours, expected in zip(outputs, tensors_in(reference(*arguments)), strict=True):
        if expected.numel():
            require_close(ours, expected, 2**-8)
    for call in calls.values():
        call(*arguments)
    moved = sum(each.nbytes for each in tensors_in(arguments) + outputs)

    def measure() -> Result:
        sets = input_sets(draw, moved, device)
        timers = {name: graph_timer(call, sets, device) for name, call in calls.items()}
        seconds, spread = alternate_with_copy(timers, moved, len(sets), device)
        return Result(seconds, ("inductor", *others), spread, ceiling="copy")

    return measure


def liger_peer(op: RowOp, setting: Setting) -> dict[str, Callable[..., Any]]:
    """Empty if Liger lacks the op, or cannot run here."""
    if not op.liger or setting.tiny or not all(map(importlib.util.find_spec, ("triton", "liger_kernel"))):
        return {}
    liger = importlib.import_module("liger_kernel.transformers.functional")
    return {"liger": functools.partial(op.liger, liger)}


def _prepare(op: RowOp, rows: int, width: int, setting: Setting) -> Callable[[], Result]:
    tensors = Tensors(min(rows, 4) if setting.tiny else rows, width, setting.device)
    peers = liger_peer(op, setting)
    if op.name == "rmsnorm" and not setting.tiny and cutile.is_installed():
        from .cutile.rmsnorm import rmsnorm

        peers["cutile"], arguments = rmsnorm, op.arguments(tensors)
        require_close(rmsnorm(*arguments), setting.kernels.ops.norms.rmsnorm_op.reference(*arguments), 2**-8)
    return beside_inductor(setting, op.family, op.name.split()[0], lambda: op.arguments(tensors), **peers)


def cases() -> Iterator[Case]:
    for op in OPS:
        for rows, width in SIZES:
            yield Case(f"{op.name} {rows}x{width}", functools.partial(_prepare, op, rows, width))
