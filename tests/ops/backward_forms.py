"""The row ops that have backward kernels, and the check of their gradients."""

import math
from typing import NamedTuple

import torch

from tests.accuracy import as_tuple, assert_accurate, poison_next_outputs
from tests.ops.probes import Calls, gradients
from tests.ops.row_ops import BY_NAME, EPS, EXACT, PLAIN, RowOp, normed_sum, random_tensor


class Form(NamedTuple):
    op: RowOp
    kernels: list[str]  # the backward ops of one call, without their suffix
    frozen: tuple[int, ...] = ()  # inputs whose gradients no kernel has

    def trained(self):
        return [index for index in range(len(self.op.shapes.split())) if index not in self.frozen]

    def seeds(self, inputs, layout="contiguous"):
        outputs = as_tuple(self.op.formula(PLAIN, *inputs))
        return [random_tensor(each.shape, inputs[0].dtype, each.device, layout) for each in outputs]

    def gradients(self, k, inputs, seeds, trained=None):
        trained = self.trained() if trained is None else trained
        return gradients_of_some(lambda *t: self.op.call(k, *t), inputs, seeds, trained)

    def check(self, k, inputs, seeds=None, trained=None):
        """Returns the backward ops that ran."""
        seeds = self.seeds(inputs) if seeds is None else seeds
        trained = self.trained() if trained is None else trained
        before = [each.clone() for each in (*inputs, *seeds)]
        plain = gradients_of_some(lambda *t: self.op.formula(PLAIN, *t), inputs, seeds, trained)
        wide = [each.double() for each in inputs]
        oracle = gradients_of_some(lambda *t: self.op.formula(EXACT, *t), wide, seeds, trained)
        poison_next_outputs(plain)
        with Calls() as calls:
            ours = self.gradients(k, inputs, seeds, trained)
        *rows, width = inputs[0].shape
        has_sums = not {"norm", "adaln", "gated_add"}.isdisjoint(self.kernels)
        assert_accurate(ours, plain, oracle, longest_sum=max(math.prod(rows), width) if has_sums else 1)
        assert all(map(torch.equal, (*inputs, *seeds), before))
        return backward_ops(calls)


def gradients_of_some(function, inputs, seeds, trained):
    def with_the_rest(*leaves):
        given = dict(zip(trained, leaves, strict=True))
        outputs = as_tuple(function(*(given.get(index, each) for index, each in enumerate(inputs))))
        # A formula's result may depend on none of the leaves.
        return [each if each.requires_grad else each.detach().requires_grad_() for each in outputs]

    return gradients(with_the_rest, [inputs[index] for index in trained], seeds)


def backward_ops(calls):
    names = [op.__name__.split(".")[0] for op, _ in calls.seen if op.namespace.startswith("_ltx_kernels")]
    return [name.removesuffix("_backward") for name in names if name.endswith("_backward")]


def modulated(f, x, scale, shift, weight=1):
    return f.rms(x) * weight * (1 + scale) + shift


def adaln_form(name, shapes):
    return Form(RowOp(f"adaln-{name}", shapes, lambda k, *t: k.adaln(*t, eps=EPS), modulated), ["adaln"])


FORMS = [
    *(
        Form(BY_NAME[name], ["norm"])
        for name in ("rmsnorm", "rmsnorm-bare", "add_rmsnorm", "layernorm", "layernorm-bare")
    ),
    *(
        Form(BY_NAME[name], ["adaln"])
        for name in ("adaln-sample", "adaln-tables", "add_adaln", "add_adaln-gated-layer")
    ),
    Form(BY_NAME["adaln-token-layer"], ["adaln"], frozen=(2,)),  # the samples share each row of its shift
    adaln_form("token-weight", "BSD BSD* BSD* D*"),
    adaln_form("one-row", "BSD D* 11D*"),
    adaln_form("nested", "B3SD B31D* B11D* D*"),
    Form(
        RowOp(
            "add_adaln-gated-sample",
            "BSD BSD B1D* D* B1D* D* B1D* D* D*",
            lambda k, *t: k.ops.norms.add_adaln(*t, EPS, False),
            lambda f, x, r, g, tg, a, ta, b, tb, w: normed_sum(
                (r + (g + tg) * x).to(x.dtype), lambda total: modulated(f, total, a + ta, b + tb, w)
            ),
        ),
        ["adaln"],
        frozen=(8,),
    ),
    Form(BY_NAME["gated_add"], ["gated_add"]),
    Form(BY_NAME["gated_add"]._replace(name="gated_add-token", shapes="BSD BSD BSD D"), ["gated_add"]),
    *(
        Form(BY_NAME[name], [name.removesuffix("-tanh")])
        for name in ("gelu", "gelu-tanh", "geglu", "geglu-tanh", "silu", "swiglu")
    ),
    *(Form(BY_NAME[name], ["rope"], frozen=(1, 2)) for name in ("rope", "rope-pairs")),
    *(Form(BY_NAME[name], ["rope_qk"], frozen=(2, 3)) for name in ("rope_qk", "rope_qk-compact")),
    *(
        Form(BY_NAME[f"norm_rope_qk-{name}"], ["rope_qk", "norm", "norm"], frozen=(4, 5))
        for name in ("halves", "pairs", "compact")
    ),
]
FORM = {form.op.name: form for form in FORMS}
