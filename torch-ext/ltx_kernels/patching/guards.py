"""What a patch checks on every call before it does a child module's work itself.

Adapters, offloading, quantisation and hooks come and go after `patch`, so nothing here is cached.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..ops.attention import SDPA
from ..ops.checks import DTYPES
from .diversion import MARK
from .marks import PatchMark, has_own_forward, runs_class_forward
from .stock_code import Skip, StockCode, mirrored, qualified_name, source_of, vetted
from .trust import has_trusted_class, is_trusted, look_again, trust

_PLAIN_TYPES = (Tensor, nn.Parameter)

is_any_autocast = torch._C._is_any_autocast_enabled  # the quickest way to learn that none is on

# Children with no patch of their own, whose work a parent's patch may do.
_TORCH_CHILDREN = (
    *(nn.Linear, nn.Embedding, nn.Dropout, nn.SiLU, nn.GELU, nn.Identity),
    *(nn.Conv2d, nn.Conv3d, nn.Upsample, nn.ZeroPad2d, nn.Sequential),
)
_OTHER_CHILDREN = tuple(
    f"transformers.activations.{name}" for name in ("SiLUActivation", "GELUActivation", "GELUTanh")
)
_CHILD_CODE: dict[type, StockCode] = {}
_REFUSED: set[type] = set()


def vet_children(modules: Iterable[nn.Module]) -> None:
    """When `patch` runs, because torch.compile could not trace it."""
    look_again()
    _REFUSED.clear()
    classes = {type(each) for each in modules}
    cls: Any
    for cls in (*_TORCH_CHILDREN, *(each for each in classes if qualified_name(each) in _OTHER_CHILDREN)):
        if cls not in _CHILD_CODE and source_of(cls.forward) == cls.__module__:
            with contextlib.suppress(Skip):
                _CHILD_CODE[cls] = vetted(
                    cls.forward, object.__new__(cls), cls, "forward", "__call__", "_call_impl"
                )


def vet_wrapper(module: nn.Module, signature: str, reads: str) -> None:
    """A class that may first be seen after `patch`, as an adapter's is."""
    cls = type(module)
    if cls not in _CHILD_CODE and not torch.compiler.is_compiling() and cls not in _REFUSED:
        try:
            _CHILD_CODE[cls] = mirrored(cls, "forward", module, (signature,), reads)
        except Skip:
            _REFUSED.add(cls)


def are_plain(weight: Tensor, bias: Tensor | None = None) -> bool:
    """No subclass, such as a quantised weight."""
    return type(weight) in _PLAIN_TYPES and (bias is None or type(bias) in _PLAIN_TYPES)


def is_plain_tensor(x: Tensor) -> bool:
    """No subclass such as DTensor, and a dtype and device that our ops take."""
    return type(x) in _PLAIN_TYPES and x.dtype in DTYPES and (x.is_cuda or x.is_cpu)


def are_alike(x: Tensor, *others: Tensor | None) -> bool:
    """All that are given are plain, and have x's dtype and device."""
    dtype, device = x.dtype, x.device
    for other in others:
        if other is not None and (
            type(other) not in _PLAIN_TYPES or other.dtype != dtype or other.device != device
        ):
            return False
    return type(x) in _PLAIN_TYPES and dtype in DTYPES and (x.is_cuda or x.is_cpu)


def are_beside(x: Tensor, *others: Tensor | None) -> bool:
    """All that are given are plain and on x's device; dtypes may differ."""
    return is_plain_tensor(x) and all(
        other is None or (is_plain_tensor(other) and other.device == x.device) for other in others
    )


def is_autocast(x: Tensor) -> bool:
    return is_any_autocast() and torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def is_recast(x: Tensor) -> bool:
    """Whether autocast would give a GEMM or attention another dtype than x's."""
    return is_any_autocast() and autocast_dtype(x) not in (None, x.dtype)


def is_stock_sdpa() -> bool:
    """PyTorch's context parallelism and SageAttention's recipe replace the function."""
    return nn.functional.scaled_dot_product_attention is SDPA


def needs_gradients(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for each in tensors:
            if each is not None and each.requires_grad:
                return True
    return False


def has_hooks(module: nn.Module, but_its_forward_hooks: bool = False) -> bool:
    """PyTorch's own hooks, or anything else that `module(...)` runs around `module.forward`."""
    return bool(
        (module._forward_hooks and not but_its_forward_hooks)
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl is not None
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def runs_stock(module: nn.Module) -> bool:
    """Calling the module runs its class's original `forward` and nothing else."""
    if is_trusted(module):
        return type(module) in _CHILD_CODE
    if has_hooks(module) or not has_stock_code(module):
        return False
    trust(module, _CHILD_CODE[type(module)])
    return True


def is_stock_beneath_forward(module: nn.Module) -> bool:
    """As `runs_stock`, but for what the module has as its own `forward`."""
    code = _CHILD_CODE.get(type(module))
    if code is None or has_hooks(module):
        return False
    if has_trusted_class(module):
        return True
    if not code.is_intact(module):
        return False
    trust(module, code)
    return True


def has_stock_code(module: nn.Module) -> bool:
    code = _CHILD_CODE.get(type(module))
    if code is None or not code.is_intact(module):
        return False
    # A Hub layer may be a linear layer of another precision; an activation is what it is.
    return runs_class_forward(module) or (
        getattr(module, "kernel_layer_name", "") == "SiLU" and has_own_forward(module)
    )


def has_stock_base(module: nn.Module, base: type) -> bool:
    """Whether `super().forward` in the module's class is the original one of `base`."""
    code = _CHILD_CODE.get(base)
    return code is not None and type(module).__mro__[1] is base and code.is_inherited_by(module)


def is_stock(module: nn.Module, cls: type) -> bool:
    """The module is a `cls`, and calling it runs that class's original `forward` and nothing else."""
    return type(module) is cls and runs_stock(module)


def is_idle_dropout(module: Any) -> bool:
    return type(module) is nn.Dropout and not (module.training and module.p) and runs_stock(module)


def bare_mark(module: nn.Module) -> PatchMark | None:
    """The module's mark, if calling the module runs its patch and nothing else."""
    if is_trusted(module):
        mark = module.__dict__.get(MARK)
        return mark if type(mark) is PatchMark and type(module).forward is mark.entry else None
    mark = None if has_hooks(module) else mark_behind_hooks(module)
    if mark is not None:
        trust(module, mark.code)
    return mark


def mark_behind_hooks(module: nn.Module) -> PatchMark | None:
    """As `bare_mark`, for a caller that looks at PyTorch's hooks itself."""
    mark = getattr(module, MARK, None)
    if type(mark) is not PatchMark or type(module).forward is not mark.entry:
        return None
    return mark if has_own_forward(module) and mark.code.is_intact(module) else None


def parameter(module: nn.Module, name: str) -> Any:
    """`nn.Module.__getattr__` is several times slower, and small steps wait for Python."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def plain_parameters(layer: nn.Module, cls: type) -> tuple[Tensor, Tensor | None] | None:
    """The weight and the bias, if calling the layer does no more with them than `cls` does."""
    return own_parameters(layer) if type(layer) is cls and runs_stock(layer) else None


def own_parameters(layer: nn.Module) -> tuple[Tensor, Tensor | None] | None:
    """None if the weight or the bias is something other than a parameter."""
    parameters: Any = layer._parameters
    return (
        (parameters["weight"], parameters["bias"])
        if "weight" in parameters and "bias" in parameters
        else None
    )
