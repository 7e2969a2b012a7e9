"""The row ops as PyTorch citizens: gradients, fakes and torch.compile."""

import numpy
import pytest
import torch

from tests.accuracy import as_tuple, assert_accurate
from tests.ops.probes import Calls, gradients
from tests.ops.row_ops import BY_NAME, EXACT, OPS, PLAIN

each_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients(k, device, op, dtype):
    inputs = op.inputs((2, 6, 48), dtype, device)
    seeds = [torch.randn_like(each) for each in as_tuple(op.call(k, *inputs))]
    assert_accurate(
        gradients(lambda *t: op.call(k, *t), inputs, seeds),
        gradients(lambda *t: op.formula(PLAIN, *t), inputs, seeds),
        gradients(lambda *t: op.formula(EXACT, *t), [each.double() for each in inputs], seeds),
        longest_sum=96,
    )


def test_gradients_of_one_input_of_a_repeated_input_and_of_a_gradient(k, device):
    x, weight = torch.randn(3, 16, device=device), torch.randn(16, device=device, requires_grad=True)
    k.add_rmsnorm(x, x, weight, 1e-5)[0].sum().backward()
    torch.testing.assert_close(weight.grad, EXACT.rms(2 * x).sum(0))

    def second_derivative(function):
        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(function(leaf).sum(), leaf, create_graph=True)
        return first, torch.autograd.grad(first.sum(), leaf)[0]

    torch.testing.assert_close(
        second_derivative(lambda t: k.swiglu(t, t)), second_derivative(lambda t: EXACT.silu(t) * t)
    )


def test_torch_func(k, device):
    def transformed(norm):
        gradient = torch.func.grad(lambda each: norm(each).sin().sum())
        return torch.func.jvp(norm, (x,), (x.flip(0),)), torch.func.vmap(gradient)(x)

    x = torch.randn(3, 16, device=device)
    torch.testing.assert_close(
        transformed(k.rmsnorm), transformed(lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt())
    )


def test_numpys_scalars_are_numbers(k, device):
    x = torch.randn(1, 8, 2, 12, device=device)
    assert torch.equal(k.rmsnorm(x, eps=numpy.float32(0.5)), k.rmsnorm(x, eps=0.5))
    grid = tuple(numpy.array([2, 2, 2]))
    assert torch.equal(k.rope_3d(x, grid, theta=numpy.float16(8)), k.rope_3d(x, (2, 2, 2), theta=8))
    with pytest.raises(ValueError, match=r"^eps is too large"):
        k.rmsnorm(x, eps=10**400)


@each_op
def test_is_one_registered_op_that_passes_opcheck(k, device, op):
    inputs = [each.requires_grad_() for each in op.inputs((2, 6, 16), torch.float32, device, "permuted")]
    with Calls() as calls:
        op.call(k, *inputs)
    # Autograd detaches a result that is kept for the backward pass.
    [(function, args)] = [each for each in calls.seen if each[0] is not torch.ops.aten.detach.default]
    assert function.namespace.startswith("_ltx_kernels")
    torch.library.opcheck(function, args)


@pytest.mark.parametrize("name", ["rmsnorm", "adaln-sample", "add_adaln", "geglu", "rope", "rope_qk-compact"])
def test_compiles_whole_at_two_lengths(k, device, name):
    torch.compiler.reset()
    op = BY_NAME[name]
    compiled = torch.compile(lambda *t: op.call(k, *t), fullgraph=True, backend="aot_eager")
    for tokens in (6, 10):
        inputs = op.inputs((2, tokens, 32), torch.bfloat16, device)
        torch.testing.assert_close(compiled(*inputs), op.call(k, *inputs), rtol=0, atol=0)


def test_rope_3d_compiles_whole_at_two_grids(k, device):
    torch.compiler.reset()
    compiled = torch.compile(k.rope_3d, fullgraph=True, backend="aot_eager")
    for grid in ((2, 3, 4), (3, 2, 5)):
        x = torch.randn(1, grid[0] * grid[1] * grid[2], 2, 24, device=device)
        assert torch.equal(compiled(x, grid), k.rope_3d(x, grid))
