"""Every row op, public and private: how to make its inputs, how to call it, and its formula.

A formula is written over `EXACT`, the fp64 oracle's own primitives, or `PLAIN`, PyTorch's.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.nn import functional

from tests.accuracy import as_tuple, assert_accurate, poison_next_outputs

EPS = 1e-5
DTYPES = [torch.float16, torch.bfloat16, torch.float32]
LAYOUTS = ["contiguous", "sliced", "misaligned", "stepped", "permuted", "expanded"]


def exact_rms(x):
    return x / ((x * x).mean(-1, keepdim=True) + EPS).sqrt()


EXACT = SimpleNamespace(
    rms=exact_rms,
    layer=lambda x: exact_rms(x - x.mean(-1, keepdim=True)),
    gelu=lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2,
    gelu_tanh=lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    silu=lambda x: x / (1 + torch.exp(-x)),
    angle_dtype=torch.float64,
)
PLAIN = SimpleNamespace(
    rms=lambda x: functional.rms_norm(x, x.shape[-1:], eps=EPS),
    layer=lambda x: functional.layer_norm(x, x.shape[-1:], eps=EPS),
    gelu=functional.gelu,
    gelu_tanh=lambda x: functional.gelu(x, approximate="tanh"),
    silu=functional.silu,
    angle_dtype=torch.float32,
)


def turn_halves(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def turn_pairs(x, cos, sin):
    signs = torch.tensor([-1, 1], dtype=x.dtype, device=x.device)
    return x * cos + (x.unflatten(-1, (-1, 2)).flip(-1) * signs).flatten(-2) * sin


def turn_compact(x, cos, sin):
    return turn_pairs(x, *(torch.stack([each, each], dim=-1).flatten(-2) for each in (cos, sin)))


def turn_grid(f, x, grid, axis_dims=None, theta=10000.0):
    size = x.shape[-1]
    axis_dims = axis_dims or (size - 4 * (size // 6), 2 * (size // 6), 2 * (size // 6))
    options = {"dtype": f.angle_dtype, "device": x.device}
    positions = torch.cartesian_prod(*(torch.arange(each, **options) for each in grid))
    angles = torch.cat(
        [
            positions[:, axis, None] * theta ** (-2 * torch.arange(width // 2, **options) / width)
            for axis, width in enumerate(axis_dims)
        ],
        dim=-1,
    )[None, :, None]
    return turn_compact(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype))


def grid_of(x):
    tokens = x.shape[1]
    width = next(each for each in (5, 3, 1) if tokens % each == 0)
    height = 2 if tokens // width % 2 == 0 else 1
    return tokens // width // height, height, width


def normed_sum(total, finish):
    return finish(total), total


class RowOp(NamedTuple):
    """`shapes` has a word for each input: B, S, D or a number for each dimension, and E = 2D.

    A trailing * marks a parameter, whose dtype may differ from the first input's.
    """

    name: str
    shapes: str
    call: Callable
    formula: Callable

    def inputs(self, sizes, dtype, device, layout="contiguous", parameter_dtype=None):
        named = dict(zip("BSD", sizes, strict=True), E=2 * sizes[2])
        return [
            random_tensor(
                [named[each] if each in named else int(each) for each in word.rstrip("*")],
                (parameter_dtype or dtype) if word.endswith("*") else dtype,
                device,
                layout,
            )
            for word in self.shapes.split()
        ]

    def check(self, k, inputs):
        before = [each.clone() for each in inputs]
        plain = [each.to(inputs[0].dtype) for each in as_tuple(self.formula(PLAIN, *inputs))]
        oracle = self.formula(EXACT, *(each.double() for each in inputs))
        poison_next_outputs(plain)
        ours = self.call(k, *inputs)
        assert_accurate(
            ours,
            plain,
            oracle,
            longest_sum=inputs[0].shape[-1] if "norm" in self.name or "adaln" in self.name else 1,
        )
        assert all(each.is_contiguous() for each in as_tuple(ours))
        assert all(map(torch.equal, inputs, before))


def random_tensor(shape, dtype, device, layout="contiguous"):
    def new(*sizes):
        return (torch.randn(sizes, device=device) * 1.5 + 0.25).to(dtype)

    *rows, width = shape
    if layout == "sliced":
        return new(*rows, width + 24)[..., 8 : 8 + width]
    if layout == "misaligned":
        return new(math.prod(shape) + 1)[1:].view(shape)
    if layout == "stepped":
        return new(*rows, 2 * width)[..., ::2]
    if layout == "permuted" and len(rows) >= 2:
        return new(rows[1], rows[0], *rows[2:], width).transpose(0, 1)
    if layout == "expanded" and rows:
        return new(1, *shape[1:]).expand(shape)
    return new(*shape)


OPS = [
    RowOp("rmsnorm", "BSD D*", lambda k, x, w: k.rmsnorm(x, w, EPS), lambda f, x, w: f.rms(x) * w),
    RowOp("rmsnorm-bare", "BSD", lambda k, x: k.rmsnorm(x, eps=EPS), lambda f, x: f.rms(x)),
    RowOp(
        "add_rmsnorm",
        "BSD BSD D*",
        lambda k, x, r, w: k.add_rmsnorm(x, r, w, EPS),
        lambda f, x, r, w: normed_sum(x + r, lambda total: f.rms(total) * w),
    ),
    RowOp("layernorm", "BSD D* D*", lambda k, *t: k.layernorm(*t), lambda f, x, w, b: f.layer(x) * w + b),
    RowOp("layernorm-bare", "BSD", lambda k, x: k.layernorm(x), lambda f, x: f.layer(x)),
    RowOp(
        "adaln-sample",
        "BSD B1D* B1D* D*",
        lambda k, *t: k.adaln(*t, EPS),
        lambda f, x, scale, shift, w: f.rms(x) * w * (1 + scale) + shift,
    ),
    RowOp(
        "adaln-token-layer",
        "BSD BSD* SD*",
        lambda k, *t: k.adaln(*t, eps=EPS, norm="layer"),
        lambda f, x, scale, shift: f.layer(x) * (1 + scale) + shift,
    ),
    RowOp(
        "adaln-sample-layer",
        "BSD B1D* B1D*",
        lambda k, *t: k.adaln(*t, eps=EPS, norm="layer"),
        lambda f, x, scale, shift: f.layer(x) * (1 + scale) + shift,
    ),
    RowOp(
        "adaln-tables",
        "BSD B1D* D* B1D* D*",
        lambda k, *t: k.ops.norms.adaln_op(*t, None, EPS, False),
        lambda f, x, a, ta, b, tb: f.rms(x) * (1 + (a + ta)) + (b + tb),
    ),
    RowOp(
        "add_adaln",
        "BSD BSD B1D* D* B1D* D*",
        lambda k, x, r, *t: k.ops.norms.add_adaln(x, r, None, None, *t, None, EPS, False),
        lambda f, x, r, a, ta, b, tb: normed_sum(
            x + r, lambda total: f.rms(total) * (1 + (a + ta)) + (b + tb)
        ),
    ),
    RowOp(
        "add_adaln-gated-layer",
        "BSD BSD BSD* D* BSD* D* BSD* D*",
        lambda k, *t: k.ops.norms.add_adaln(*t, None, EPS, True),
        lambda f, x, r, g, tg, a, ta, b, tb: normed_sum(
            (r + (g + tg) * x).to(x.dtype), lambda total: f.layer(total) * (1 + (a + ta)) + (b + tb)
        ),
    ),
    RowOp(
        "gated_add",
        "BSD BSD B1D D",
        lambda k, *t: k.ops.norms.gated_add(*t),
        lambda f, x, r, g, table: r + (g + table) * x,
    ),
    RowOp("gelu", "BSD", lambda k, x: k.gelu(x), lambda f, x: f.gelu(x)),
    RowOp("gelu-tanh", "BSD", lambda k, x: k.gelu(x, "tanh"), lambda f, x: f.gelu_tanh(x)),
    RowOp(
        "geglu", "BSE", lambda k, x: k.geglu(x), lambda f, x: x.chunk(2, -1)[0] * f.gelu(x.chunk(2, -1)[1])
    ),
    RowOp(
        "geglu-tanh",
        "BSE",
        lambda k, x: k.geglu(x, approximate="tanh"),
        lambda f, x: x.chunk(2, -1)[0] * f.gelu_tanh(x.chunk(2, -1)[1]),
    ),
    RowOp("silu", "BSD", lambda k, x: k.ops.activations.silu(x), lambda f, x: f.silu(x)),
    RowOp("swiglu", "BSD BSD", lambda k, *t: k.swiglu(*t), lambda f, gate, up: f.silu(gate) * up),
    RowOp("rope", "BS3E 1S1E* 1S1E*", lambda k, *t: k.rope(*t), lambda f, *t: turn_halves(*t)),
    RowOp(
        "rope-pairs",
        "BS3E BS3E* B13E*",
        lambda k, *t: k.rope(*t, interleaved=True),
        lambda f, *t: turn_pairs(*t),
    ),
    RowOp(
        "rope_qk",
        "BS4E BS2E BS1E* BS1E*",
        lambda k, *t: k.ops.rope.rope_qk(*t, False),
        lambda f, q, key, *t: (turn_halves(q, *t), turn_halves(key, *t)),
    ),
    RowOp(
        "rope_qk-compact",
        "BS1E BS1E 1S1D* 1S1D*",
        lambda k, *t: k.ops.rope.rope_qk(*t, True),
        lambda f, q, key, *t: (turn_compact(q, *t), turn_compact(key, *t)),
    ),
    *(
        RowOp(
            f"norm_rope_qk-{name}",
            shapes,
            lambda k, *t, pairs=turn is not turn_halves: k.ops.rope.norm_rope_qk(*t, EPS, pairs),
            lambda f, q, key, wq, wk, *t, turn=turn: (turn(f.rms(q) * wq, *t), turn(f.rms(key) * wk, *t)),
        )
        for name, shapes, turn in [
            ("halves", "BS4E BS2E E E 1S1E* 1S1E*", turn_halves),
            ("pairs", "BS1E BS1E E E BS1E* BS1E*", turn_pairs),
            ("compact", "BS1E BS1E E E 1S1D* 1S1D*", turn_compact),
        ]
    ),
    RowOp("rope_3d", "BS9E", lambda k, x: k.rope_3d(x, grid_of(x)), lambda f, x: turn_grid(f, x, grid_of(x))),
]
BY_NAME = {op.name: op for op in OPS}
