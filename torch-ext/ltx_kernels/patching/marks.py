"""A patch runs in place of a module's own `forward`, beneath its class's decorators and beneath any hooks."""

from __future__ import annotations

from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils._device import DeviceContext

from ..dispatch import paths
from ..ops.registration import is_transformed
from .diversion import MARK, Mark, can_divert, divert, is_dispatcher
from .hub_layers import is_hub_forward
from .patch import RUN_STOCK, Patch
from .pending import value
from .precision import Precision
from .prepared import shed_copies
from .stock_code import Skip, StockCode, defining_class, is_foreign, mirrored, source_of
from .trust import look_again

# A parent's patch calls its child by the current names and does the Hub function's work, so it may skip
# these. The decoding loop, which skips whole layers, asks for itself whether they are checkpointed.
IDLE_DECORATORS = (
    "transformers.utils.deprecation",
    "transformers.modeling_layers",
    "kernels._internals.layer.layer",
)


def is_intercepted() -> bool:
    """Whether someone waits for the stock code's own calls of PyTorch: a function mode, or `torch.func`."""
    for level in range(torch._C._len_torch_function_stack()):
        if type(torch._C._get_function_stack_at(level)) is not DeviceContext:
            return True
    return is_transformed()


class _MethodMark(Mark):
    def __init__(self, module: nn.Module, name: str, function: Any) -> None:
        super().__init__(divert(defining_class(module, name), name))
        self._function = function

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = self._function(module, *args, **kwargs)
        return self.stock(module, *args, **kwargs) if result is NotImplemented else result


class PatchMark(Mark):
    def __init__(
        self, patch: Patch, module: nn.Module, code: StockCode, facts: Any, precision: Precision
    ) -> None:
        owner: Any = defining_class(module)
        super().__init__(divert(owner, "forward", is_model=patch.is_model))
        self.patch, self.code, self.facts, self.precision = patch, code, facts, precision
        self.forward, self.spec = patch.forward, patch.spec
        # The class's `forward`, if a parent's patch may go straight to this one.
        self.entry = owner.forward if _has_only_idle_decorators(owner.forward) else None
        for name, function in patch.methods.items():
            self.chain()[-1].next = _MethodMark(module, name, function)

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        look_again()
        if module._forward_pre_hooks or module._forward_hooks:
            shed_copies(module, (args, kwargs))
        if not is_intercepted() and self.code.is_intact(module) and not paths.is_ruled_out(module):
            result = self.forward(module, *args, **kwargs)
            if result is not RUN_STOCK:
                return tuple([value(each) for each in result]) if type(result) is tuple else value(result)
        return self.stock(module, *args, **kwargs)


def _has_only_idle_decorators(function: Any) -> bool:
    while not is_dispatcher(function) and hasattr(function, "__wrapped__"):
        if source_of(function) not in IDLE_DECORATORS:
            return False
        function = function.__wrapped__
    return True


def mark_of(module: nn.Module) -> PatchMark:
    """Of a module whose patch is running."""
    return module.__dict__[MARK]


def is_class_forward(module: nn.Module, forward: object) -> bool:
    """With its decorators or without: accelerate's `unwrap_model` strips them."""
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return False
    function: Any = type(module).forward
    given: Any = forward.__func__
    given = given.stock if is_dispatcher(given) else given  # a hook may have outlived the diversion
    while function is not None and function is not given:
        function = function.stock if is_dispatcher(function) else getattr(function, "__wrapped__", None)
    return function is not None


def runs_class_forward(module: nn.Module) -> bool:
    forward = module.forward  # torch.compile guards this lookup, and none in `__dict__`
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


def vet(patch: Patch, module: nn.Module) -> tuple[StockCode, Any]:
    """The code whose work the patch does, and the module's facts. Raises `Skip` if it must stay as it is."""
    facts = None if patch.study is None else patch.study(module)
    code = mirrored(defining_class(module), "forward", module, patch.signatures, patch.reads)
    for name in patch.methods:
        owner = defining_class(module, name)
        if is_foreign(getattr(owner, name), name, owner.__module__) or not can_divert(owner, name):
            raise Skip(f"{name} has been replaced")
    forwards = [each for _, _, each in places(module)]
    is_found = any(is_class_forward(module, each) or is_hub_forward(module, each) for each in forwards)
    if not is_found or not can_divert(defining_class(module), "forward"):
        raise Skip("an unfamiliar wrapper holds its forward")
    return code, facts


def _rebind(module: nn.Module, old: object, new: Any) -> None:
    """A hook that came first holds the function that the class had then."""
    for holder, name, method in places(module):
        if name in vars(holder) and isinstance(method, MethodType) and method.__func__ is old:
            setattr(holder, name, MethodType(new, method.__self__))


def set_mark(module: nn.Module, mark: Mark | None) -> None:
    """Patches the module, or with None unpatches it."""
    old = vars(module).pop(MARK, None)
    for each in old.chain() if old is not None else ():
        each.release(module)
        _rebind(module, each.diversion.dispatcher, each.stock)
    if mark is not None:
        vars(module)[MARK] = mark
        for each in mark.chain():
            _rebind(module, each.stock, each.diversion.dispatcher)
