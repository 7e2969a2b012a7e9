"""`linear` and its private forms on the CPU, and on every kernel that the GPU can run."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.accuracy import assert_accurate
from tests.ops.linear_forms import BY_NAME, FORMS
from tests.ops.probes import Calls, gradients
from tests.ops.row_ops import EXACT, LAYOUTS, PLAIN

each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)


@each_form
def test_forms(k, path, form):
    for sizes in ((2, 113, 328, 200), (1, 1, 128, 64), (3, 70, 203, 72), (2, 5, 40, 769), (2, 3, 1, 1)):
        form.check(k, form.inputs(sizes, *path))


@settings(max_examples=50)
@given(
    form=st.sampled_from(FORMS),
    sizes=st.tuples(
        st.integers(1, 3),
        st.integers(1, 300),
        *[st.integers(1, 50).map(lambda n: 8 * n) | st.integers(1, 300)] * 2,
    ),
    layout=st.sampled_from(LAYOUTS),
)
def test_any_shape_and_layout(k, path, form, sizes, layout):
    torch.manual_seed(0)
    form.check(k, form.inputs(sizes, *path, layout))


@each_form
def test_a_few_tokens(k, path, form):
    for sizes in ((1, 1, 8, 8), (2, 4, 136, 1096), (3, 3, 203, 4104), (16, 1, 40, 2048)):
        form.check(k, form.inputs(sizes, *path))


@pytest.mark.parametrize("tokens", [191, 192, 193, 301])
def test_a_tile_that_spans_samples_takes_each_one_s_gate(k, path, tokens):
    form = BY_NAME["gate-sample"]
    x, weight, bias, gate, residual = form.inputs((3, tokens, 136, 64), *path)
    for each in (gate, gate[0], gate[0, 0], gate.expand_as(residual), residual[0], gate[..., :1]):
        form.check(k, [x, weight, bias, each, residual])


def test_a_vector_a_transposed_weight_and_many_dimensions(k, path):
    form = BY_NAME["bias"]
    x, weight, bias = form.inputs((6, 20, 48, 64), *path)
    form.check(k, [x[0, 0], weight.t().contiguous().t(), bias])
    form.check(k, [x.view(2, 3, 4, 5, 64).permute(3, 1, 2, 0, 4), weight, bias])


def test_long_sums_of_positive_values(k, path):
    x, weight = (each.abs() / 8 for each in BY_NAME["bare"].inputs((1, 16, 16, 16384), *path))
    BY_NAME["bare"].check(k, [x, weight])
    assert torch.equal(k.linear(x, weight), k.linear(x, weight))


@pytest.mark.parametrize("sizes", [(3, 0, 16, 2520), (2, 3, 0, 16), (2, 3, 16, 0)])
def test_empty_sizes(k, path, sizes):
    BY_NAME["gate-sample"].check(k, BY_NAME["gate-sample"].inputs(sizes, *path))


@each_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients(k, device, form, dtype):
    inputs = form.inputs((2, 6, 24, 16), dtype, device)
    seeds = [torch.randn_like(each) for each in form.plain(inputs)]
    assert_accurate(
        gradients(lambda *t: form.call(k, *t), inputs, seeds),
        gradients(lambda *t: form.formula(PLAIN, *t), inputs, seeds),
        gradients(lambda *t: form.formula(EXACT, *t), [each.double() for each in inputs], seeds),
        longest_sum=72,
    )


@pytest.mark.parametrize("name", ["gate-sample", "qkv", "swiglu"])
def test_opcheck_and_compile(k, device, name):
    form = BY_NAME[name]
    inputs = [each.requires_grad_() for each in form.inputs((2, 6, 24, 16), torch.float32, device)]
    with Calls() as calls:
        form.call(k, *inputs)
    [(function, args)] = calls.seen
    torch.library.opcheck(function, args)
    torch.compiler.reset()
    compiled = torch.compile(lambda *t: form.call(k, *t), fullgraph=True, backend="aot_eager")
    for tokens in (6, 10):
        inputs = form.inputs((2, tokens, 24, 16), torch.bfloat16, device)
        torch.testing.assert_close(compiled(*inputs), form.call(k, *inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x", lambda t: t["x"].long()),
        ("weight", lambda t: t["weight"].t()),
        ("weight", lambda t: t["weight"].half()),
        ("weight", lambda t: t["weight"].to("meta")),
        ("bias", lambda t: t["bias"][1:]),
        ("gate", lambda t: t["gate"][:, 0]),
        ("residual", lambda t: t["x"]),
        ("residual", lambda t: t["residual"].half()),
        ("activation", lambda t: "relu"),
    ],
)
def test_errors_name_the_argument(k, device, name, change):
    inputs = BY_NAME["gate-sample"].inputs((2, 3, 24, 16), torch.float32, device)
    tensors = dict(zip(("x", "weight", "bias", "gate", "residual"), inputs, strict=True))
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        k.linear(**{**tensors, name: change(tensors)})
    BY_NAME["gate-sample"].check(k, inputs)
