"""A patch runs in place of a module's own `forward`, beneath its class's decorators and beneath any hooks."""

from __future__ import annotations

from collections.abc import Iterator
from types import MethodType, SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._device import DeviceContext

from ..ops import paths
from ..ops.registration import is_transformed
from .diversion import MARK, Mark, can_divert, divert, is_dispatcher
from .hub_layers import is_hub_forward
from .stock_code import NotStock, StockCode, defining_class, mirrored, source_of

# A parent's patch calls its child by the current names and does the Hub function's work, so it may skip
# these. The decoding loop, which skips whole layers, asks for itself whether they are checkpointed.
IDLE_DECORATORS = (
    "transformers.utils.deprecation",
    "transformers.modeling_layers",
    "kernels._internals.layer.layer",
)


class Patch:
    """One call of a module. Subclasses define `__call__`, which gives its own result for any arguments."""

    summary: ClassVar[str]  # for the report
    signatures: ClassVar[tuple[str, ...]]  # the stock parameter lists that the patch mirrors
    reads: ClassVar[str]  # the module's attributes that stock code may use
    path: ClassVar[str | None] = None  # the optional path, in ops/paths.py, that its kernels belong to
    fp8_layers: ClassVar[str] = ""  # the children that it runs in FP8 if asked to
    is_model: ClassVar[bool] = False

    def __init__(self, module: Any, mark: PatchMark) -> None:
        self.module, self.mark, self.facts, self.fp8 = module, mark, mark.facts, mark.fp8

    @classmethod
    def vet(cls, module: Any) -> list[StockCode]:
        """The code whose work the patch does. Raises `NotStock` if the module must stay as it is."""
        return [mirrored(defining_class(module), "forward", module, cls.signatures, cls.reads)]

    @classmethod
    def study(cls, module: Any) -> dict[str, Any]:
        """`facts`: what is too slow to find out at every call. They hold neither modules nor tensors."""
        return {}

    def takes_quantized(self, x: Tensor) -> bool:
        """Whether the kernel that makes the patch's input, a tensor like x, may write it in FP8."""
        return False

    def is_replayable(self) -> bool:
        """Whether a call runs none of the user's code, unless a child does."""
        return True

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return self.mark.stock(self.module, *args, **kwargs)


def is_intercepted() -> bool:
    """Whether someone waits for the stock code's own calls of PyTorch: a function mode, or `torch.func`."""
    for level in range(torch._C._len_torch_function_stack()):
        if type(torch._C._get_function_stack_at(level)) is not DeviceContext:
            return True
    return is_transformed()


class PatchMark(Mark):
    def __init__(self, kind: type[Patch], module: nn.Module, codes: list[StockCode], fp8: bool) -> None:
        owner: Any = defining_class(module)
        super().__init__(divert(owner, "forward", is_model=kind.is_model))
        self.kind: Any = kind
        self.codes, self.fp8, self.facts = tuple(codes), fp8, SimpleNamespace(**kind.study(module))
        self.entry = owner.forward if _has_only_idle_decorators(owner.forward) else None

    def is_intact(self, module: nn.Module) -> bool:
        for code in self.codes:  # noqa: SIM110, a generator would take as long as the checks
            if not code.is_intact(module):
                return False
        return True

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_intercepted() or not self.is_intact(module) or paths.is_ruled_out(module):
            return self.stock(module, *args, **kwargs)
        return self.kind(module, self)(*args, **kwargs)


def _has_only_idle_decorators(function: Any) -> bool:
    while not is_dispatcher(function) and hasattr(function, "__wrapped__"):
        if source_of(function) not in IDLE_DECORATORS:
            return False
        function = function.__wrapped__
    return True


def mark_of(module: nn.Module) -> PatchMark | None:
    mark = module.__dict__.get(MARK)
    return mark if isinstance(mark, PatchMark) else None


def is_class_forward(module: nn.Module, forward: object) -> bool:
    """With its decorators or without: accelerate's `unwrap_model` strips them."""
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return False
    function: Any = type(module).forward
    while function is not None and function is not forward.__func__:
        function = function.stock if is_dispatcher(function) else getattr(function, "__wrapped__", None)
    return function is not None


def runs_class_forward(module: nn.Module) -> bool:
    if "forward" not in module.__dict__:
        return True
    forward = module.forward
    if isinstance(forward, MethodType) and forward.__func__ is type(module).forward:
        return forward.__self__ is module
    return not torch.compiler.is_compiling() and is_class_forward(module, forward)


def has_own_forward(module: nn.Module) -> bool:
    """Whether `module.forward` computes what its class's does."""
    return runs_class_forward(module) or (
        not torch.compiler.is_compiling() and is_hub_forward(module, module.forward)
    )


def places(module: nn.Module) -> Iterator[tuple[object, str, Any]]:
    """(holder, attribute, value) wherever accelerate or diffusers may keep the innermost forward."""
    yield module, "forward", module.forward
    yield module, "_old_forward", vars(module).get("_old_forward")
    yield module, "_original_forward", vars(module).get("_original_forward")
    for link in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()):
        yield link, "forward", link.forward
        yield link, "original_forward", link.original_forward


def vet(kind: type[Patch], module: nn.Module) -> list[StockCode]:
    codes = kind.vet(module)
    forwards = [value for _, _, value in places(module)]
    is_found = any(is_class_forward(module, each) or is_hub_forward(module, each) for each in forwards)
    if not is_found or not can_divert(defining_class(module), "forward"):
        raise NotStock("an unfamiliar wrapper holds its forward")
    return codes


def _rebind(module: nn.Module, old: object, new: Any) -> None:
    """A hook that came first holds the function that the class had then."""
    for holder, name, value in places(module):
        if name in vars(holder) and isinstance(value, MethodType) and value.__func__ is old:
            setattr(holder, name, MethodType(new, value.__self__))


def set_mark(module: nn.Module, mark: Mark | None) -> None:
    """Patches the module, or with None unpatches it."""
    old = vars(module).pop(MARK, None)
    if old is not None:
        old.release(module)
        _rebind(module, old.diversion.dispatcher, old.stock)
    if mark is not None:
        vars(module)[MARK] = mark
        _rebind(module, mark.stock, mark.diversion.dispatcher)
