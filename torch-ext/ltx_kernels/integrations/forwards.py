"""A patch is a callable that stands where a module's own `forward` stood, beneath any hooks."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, ClassVar

from torch import Tensor, nn

# Stock code names `to` or `float` as a tensor's methods. accelerate's `device_map` sets `to` on the model.
_MODULE_METHODS = frozenset(name for name in vars(nn.Module) if not name.startswith("_"))


def defining_class(module: nn.Module) -> type:
    """The class whose `forward` the module runs. FSDP and parametrizations subclass it."""
    return next(cls for cls in type(module).__mro__ if "forward" in vars(cls))


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def is_written_beside(function: Callable[..., Any], owner: type) -> bool:
    """Not put there by another library. `functools.wraps` copies `__module__`, but not the globals."""
    return getattr(function, "__globals__", {}).get("__name__") == owner.__module__


def _is_foreign(function: object, owner: type) -> bool:
    """Whether it, or a decorator around it, comes from outside `owner`'s library and what that builds on."""
    native = {owner.__module__.partition(".")[0], "torch", "kernels", *sys.stdlib_module_names}
    while function is not None:
        if isinstance(function, functools.partial):
            return True
        if isinstance(function, FunctionType):
            library = function.__globals__.get("__name__", "").partition(".")[0]
            if library not in native:
                return True
        function = getattr(function, "__wrapped__", None)
    return False


def _replaced_helper(function: Any, owner: type, module: nn.Module) -> str | None:
    """A global or a method that stock code runs and a patch may skip, if it is not the stock one."""
    for name in ("__call__", *function.__code__.co_names):
        method = None if name in _MODULE_METHODS else getattr(type(module), name, None)
        helpers = filter(callable, (method, function.__globals__.get(name)))
        if any(_is_foreign(helper, owner) for helper in helpers):
            return name
    return None


def code_objection(
    function: Callable[..., Any], owner: type, module: nn.Module, signatures: tuple[str, ...], reads: str
) -> str | None:
    """Why `function`, a method of `owner` that works on `module`, is not the code that a patch mirrors."""
    original = inspect.unwrap(function)
    if not is_written_beside(original, owner) or _is_foreign(function, owner):
        return "its class has been modified"
    parameters = list(inspect.signature(original).parameters)[1:]
    if parameters not in [signature.split() for signature in signatures]:
        return f"unknown signature ({', '.join(parameters)})"
    if replaced := _replaced_helper(original, owner, module):
        return f"{replaced} has been replaced"
    state = {*vars(module), *module._modules, *module._parameters, *module._buffers}
    unknown = state.intersection(original.__code__.co_names).difference(reads.split(), _MODULE_METHODS)
    return f"it uses {', '.join(sorted(unknown))}, unknown to the patch" if unknown else None


_ALIVE: weakref.WeakSet[Patch] = weakref.WeakSet()


class Patch:
    """Subclasses define `__call__`, which gives the module's own result for any arguments."""

    summary: ClassVar[str]  # for the report
    signatures: ClassVar[tuple[str, ...]]  # the stock parameter lists that the patch mirrors
    reads: ClassVar[str]  # the module's attributes that stock code may use
    path: ClassVar[str | None] = None  # the optional path, in ops/paths.py, that its kernels belong to
    fp8 = False  # set by the latest `patch` call

    def __init__(self, module: Any) -> None:
        self.module = module
        _ALIVE.add(self)

    @classmethod
    def objection(cls, module: nn.Module) -> str | None:
        """Why this module must stay as it is."""
        return code_objection(type(module).forward, defining_class(module), module, cls.signatures, cls.reads)

    def takes_quantized(self, x: Tensor) -> bool:
        """Whether the kernel that makes the patch's input, a tensor like x, may write it in FP8."""
        return False

    def is_replayable(self) -> bool:
        """Whether a call runs none of the user's code, unless a child does."""
        return True

    def release(self) -> None:
        """Frees what the patch holds, without waiting for the collector."""

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Patch:
        # The module's copy may still be empty, so __init__ cannot look at it.
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(vars(self), module=copy.deepcopy(self.module, memo))
        _ALIVE.add(twin)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model is the stock model: it must open where this build does not exist."""
        return getattr, (self.module, "forward")


class _Retired(Patch):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs)


def is_stock_forward(module: nn.Module, forward: object) -> bool:
    return (
        isinstance(forward, MethodType)
        and forward.__func__ is type(module).forward
        and forward.__self__ is module
    )


def places(module: nn.Module) -> Iterator[tuple[object, str, object]]:
    """(holder, attribute, value) wherever accelerate or diffusers may keep the innermost forward."""
    yield module, "forward", module.forward
    yield module, "_old_forward", vars(module).get("_old_forward")
    for link in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()):
        yield link, "forward", link.forward
        yield link, "original_forward", link.original_forward


def is_patched(module: nn.Module) -> bool:
    return any(isinstance(value, Patch) and not isinstance(value, _Retired) for _, _, value in places(module))


def patches_of(modules: list[nn.Module]) -> list[Patch]:
    """Those too that a wrapper added after the patch holds, out of our reach."""
    identities = {id(module) for module in modules}
    return [patch for patch in list(_ALIVE) if id(patch.module) in identities]


def stock_places(module: nn.Module) -> list[tuple[object, str]]:
    """Where a patch would go. Empty if an unfamiliar wrapper holds the module's forward."""
    return [(holder, name) for holder, name, value in places(module) if is_stock_forward(module, value)]


def install(patch: Patch) -> None:
    for holder, name in stock_places(patch.module):
        setattr(holder, name, patch)


def reset(module: nn.Module, holder: object, name: str) -> None:
    """Puts the module's own forward in one of its places."""
    if holder is module and name == "forward":
        del module.forward
    else:
        setattr(holder, name, MethodType(type(module).forward, module))


def remove(modules: list[nn.Module]) -> None:
    for module in modules:
        for holder, name, value in places(module):
            if isinstance(value, Patch):
                reset(module, holder, name)
    for patch in patches_of(modules):
        patch.release()
        patch.__class__ = _Retired
