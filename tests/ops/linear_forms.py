"""Each form of the GEMM: its inputs, its call and its formula, as in row_ops."""

from collections.abc import Callable
from typing import NamedTuple

from torch.nn.functional import linear

from tests.accuracy import as_tuple, assert_accurate, poison_next_outputs
from tests.ops.row_ops import EXACT, PLAIN, random_tensor

GELU, SILU = 1, 3
# Two samples of these, at an N of 2,184 and a long K, take each of Hopper's cooperative tiles.
COOPERATIVE_M = (2213, 3743, 3925, 4242)


class Form(NamedTuple):
    """`shapes` has a word for each input: B, S, N, K or a number for each dimension. H is near N / 3."""

    name: str
    shapes: str
    call: Callable
    formula: Callable

    def inputs(self, sizes, dtype, device, layout="contiguous"):
        named = dict(zip("BSNK", sizes, strict=True), H=sizes[2] // 24 * 8 + 8)
        shapes = [
            [named[each] if each in named else int(each) for each in word] for word in self.shapes.split()
        ]
        x, *others = (random_tensor(shape, dtype, device, layout) for shape in shapes)
        if layout != "expanded":
            x /= max(sizes[3], 1) ** 0.5
        return [x, *others]

    def plain(self, inputs):
        return as_tuple(self.formula(PLAIN, *inputs))

    def check(self, k, inputs):
        plain, oracle = self.plain(inputs), self.formula(EXACT, *(each.double() for each in inputs))
        poison_next_outputs(list(plain))
        assert_accurate(self.call(k, *inputs), plain, oracle, longest_sum=inputs[0].shape[-1])


def private(k, name, *arguments, lora=(None, None)):
    return getattr(k.ops.gemm, "linear_op" if name == "linear" else name)(*arguments, *lora)


FORMS = [
    Form("bare", "BSK NK", lambda k, *t: k.linear(*t), lambda f, *t: linear(*t)),
    Form("bias", "BSK NK N", lambda k, *t: k.linear(*t), lambda f, *t: linear(*t)),
    *(
        Form(
            name,
            "BSK NK N",
            lambda k, *t, name=name: k.linear(*t, activation=name),
            lambda f, *t, name=name: getattr(f, name)(linear(*t)),
        )
        for name in ("gelu", "gelu_tanh", "silu")
    ),
    Form(
        "residual",
        "BSK NK BSN",
        lambda k, x, w, r: k.linear(x, w, residual=r),
        lambda f, x, w, r: r + linear(x, w),
    ),
    Form(
        "gate-sample",
        "BSK NK N B1N BSN",
        lambda k, x, w, b, g, r: k.linear(x, w, b, gate=g, residual=r),
        lambda f, x, w, b, g, r: r + g * linear(x, w, b),
    ),
    Form(
        "gate-sample-table",
        "BSK NK B1N N",
        lambda k, x, w, *t: private(k, "linear", x, w, None, 0, *t, None),
        lambda f, x, w, g, table: (g + table) * linear(x, w),
    ),
    Form(
        "gate-token",
        "BSK NK BSN",
        lambda k, x, w, g: k.linear(x, w, gate=g),
        lambda f, x, w, g: g * linear(x, w),
    ),
    Form(
        "gate-token-table",
        "BSK NK N BSN N SN",
        lambda k, x, w, b, *t: private(k, "linear", x, w, b, SILU, *t),
        lambda f, x, w, b, g, table, r: r + (g + table) * f.silu(linear(x, w, b)),
    ),
    Form(
        "qkv",
        "BSK NK N HK HK H",
        lambda k, x, wq, bq, wk, wv, bv: private(k, "linear_qkv", x, wq, bq, wk, None, wv, bv),
        lambda f, x, wq, bq, wk, wv, bv: (linear(x, wq, bq), linear(x, wk), linear(x, wv, bv)),
    ),
    Form(
        "kv",
        "BSK NK N HK",
        lambda k, x, wk, bk, wv: private(k, "linear_kv", x, wk, bk, wv, None),
        lambda f, x, wk, bk, wv: (linear(x, wk, bk), linear(x, wv)),
    ),
    Form(
        "swiglu",
        "BSK NK NK",
        lambda k, x, gate, up: private(k, "linear_glu", x, gate, None, up, None, SILU),
        lambda f, x, gate, up: f.silu(linear(x, gate)) * linear(x, up),
    ),
    Form(
        "geglu",
        "BSK NK N NK N",
        lambda k, *t: private(k, "linear_glu", *t, GELU),
        lambda f, x, wg, bg, wu, bu: f.gelu(linear(x, wg, bg)) * linear(x, wu, bu),
    ),
]
BY_NAME = {form.name: form for form in FORMS}
