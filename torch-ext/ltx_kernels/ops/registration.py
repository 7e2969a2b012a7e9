"""Completes an op that C++ declares with its CPU kernel, its fake and its gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from .._ops import add_op_namespace_prefix, ops
from ..dispatch import arch, paths

HAS_CUDA_KERNELS = torch._C._dispatch_has_kernel_for_dispatch_key(add_op_namespace_prefix("rmsnorm"), "CUDA")
CPU_VARIANT = "this is the CPU variant of ltx-kernels, which has no CUDA kernels"


class Backward(NamedTuple):
    """`function(*grads, *tensors, *constants)` gives the gradients of an op's leading inputs."""

    function: Callable[..., Any]
    tensors: tuple[Tensor | None, ...]  # all that is kept
    constants: tuple[object, ...] = ()


def like_first(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def like_first_two(x: Tensor, y: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), y.new_empty(y.shape)


def op(
    fake: Callable[..., Any] = like_first,
    *,
    gradient: Callable[..., Backward | None] | None = None,
    path: str | None = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Turns a reference into a call of the op of its name, less any `_op`. `.reference` is the function.

    The call checks nothing: at small sizes a step is bound by Python. The reference is the op's CPU kernel,
    and refuses what the CUDA kernel does. `gradient(output, *inputs)` offers backward kernels for a call;
    without them, the reference is run again. With `path`, the call supplies the last argument, `arch`.
    """
    return lambda reference: _register(reference, fake, True, gradient, path)


def inference_op(
    fake: Callable[..., Any] = like_first, *, path: str | None = None, name: str | None = None
) -> Callable[[Callable[..., Any]], Any]:
    return lambda reference: _register(reference, fake, False, None, path, name)


def backward_op(fake: Callable[..., Any] = like_first) -> Callable[[Callable[..., Any]], Any]:
    def register(reference: Callable[..., Any]) -> Any:
        kernel = _register(reference, fake, False, None)

        def call(*args: object) -> Any:
            """A gradient that is to be differentiated in turn has to come from PyTorch's own ops."""
            return reference(*args) if torch.is_grad_enabled() else kernel(*args)

        vars(call)["reference"] = reference
        return call

    return register


def _register(
    reference: Callable[..., Any],
    fake: Callable[..., Any],
    differentiable: bool,
    gradient: Callable[..., Backward | None] | None,
    path: str | None = None,
    short_name: str | None = None,
) -> Callable[..., Any]:
    short_name = short_name or reference.__name__.removesuffix("_op")
    name, overload = add_op_namespace_prefix(short_name), getattr(ops, short_name).default

    def from_reference(*args: object) -> Any:
        result = reference(*args)
        if isinstance(result, Tensor):
            return result.contiguous()
        return type(result)(part.contiguous() for part in result)

    def save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        offer = gradient(output, *inputs) if gradient and paths.takes("backward", inputs[0].device) else None
        ctx.kernels, tensors, ctx.constants = offer or _all_inputs(inputs)
        ctx.save_for_backward(*tensors)

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if not differentiable:
            raise NotImplementedError(f"{short_name} has no gradient")
        return _run_kernels(ctx, grads) if ctx.kernels else _recompute_gradients(reference, ctx, grads)

    def forward(ctx: Any, *args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            output = overload._op(*args)
        if any(ctx.needs_input_grad):
            save(ctx, args, output)
        return output

    # The op's own autograd kernel does the same, in twice as long.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    with_gradients = applier(type(short_name, (torch.autograd.Function,), methods))

    def call(*args: Any) -> Any:
        if path is not None:
            args = (*args, arch.choose(path, args[0]))
        if is_transformed():
            return from_reference(*args)
        try:
            if is_compiling():
                return overload(*args)
            if torch.is_grad_enabled():
                return with_gradients(*args) if differentiable else overload(*args)
            with torch._C._AutoDispatchBelowAutograd():  # spares a round trip through Python
                return overload._op(*args)
        except RuntimeError as error:
            _raise_with_its_type(error)
            raise

    torch.library.impl(name, "CPU", from_reference)
    if not HAS_CUDA_KERNELS:
        torch.library.impl(name, "CUDA", _refuse_cuda)
    torch.library.register_fake(name, fake)
    if overload._schema.is_mutable:  # PyTorch takes no backward for such an op, not even one that raises
        return _refusing_gradients(overload, short_name, path)
    torch.library.register_autograd(name, backward, setup_context=save)
    vars(call)["reference"] = reference
    return call


def _refusing_gradients(overload: Callable[..., Any], name: str, path: str | None) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        if path is not None:
            args = (*args, arch.choose(path, args[0]))
        if is_transformed() or (
            torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in args)
        ):
            raise NotImplementedError(f"{name} has no gradient")
        try:
            return overload(*args)
        except RuntimeError as error:
            _raise_with_its_type(error)
            raise

    return call


def _raise_with_its_type(error: RuntimeError) -> None:
    """The stable ABI does not carry an error's type, so bindings/tensor.cpp puts it in the words."""
    text = str(error)
    if text.startswith("CUDA out of memory"):
        raise torch.OutOfMemoryError(text) from None
    if text.endswith(" (ltx-kernels)"):  # torch 2.13 makes a ValueError of these, and 2.16 does not
        raise ValueError(text) from None


def is_transformed() -> bool:
    """Under `torch.func` or forward-mode differentiation, which know only PyTorch's own ops."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, less what that does for `torch.func`: the caller has asked `is_transformed`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def _refuse_cuda(*_: object) -> NoReturn:
    raise RuntimeError(f"got a CUDA tensor, but {CPU_VARIANT}")


def _run_kernels(ctx: Any, grads: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    result = ctx.kernels(*grads, *ctx.saved_tensors, *ctx.constants)
    found = [result] if isinstance(result, Tensor) else result
    return tuple([found[index] if needed else None for index, needed in enumerate(ctx.needs_input_grad)])


def _all_inputs(inputs: tuple[Any, ...]) -> tuple[None, list[Any], list[Any]]:
    """For `_recompute_gradients`. Each input is in one of the two lists, and None in the other."""
    tensors = [each if isinstance(each, Tensor) else None for each in inputs]
    return None, tensors, [None if isinstance(each, Tensor) else each for each in inputs]


def _recompute_gradients(
    reference: Callable[..., Any], ctx: Any, grads: tuple[Tensor, ...]
) -> tuple[Tensor | None, ...]:
    differentiate_again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views tell apart the two roles of a tensor that was passed twice.
        inputs = [
            constant if tensor is None else tensor.view_as(tensor)
            for tensor, constant in zip(ctx.saved_tensors, ctx.constants)
        ]
        result = reference(*inputs)
    outputs = [result] if isinstance(result, Tensor) else result
    live = [index for index, output in enumerate(outputs) if output.requires_grad]
    found = iter(
        torch.autograd.grad(
            [outputs[index] for index in live],
            [each for each, needed in zip(inputs, ctx.needs_input_grad) if needed],
            [grads[index] for index in live],
            create_graph=differentiate_again,
            allow_unused=True,
        )
    )
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)
