"""Whether the code whose work a patch does is still its library's own."""

from __future__ import annotations

import dis
import inspect
import sys
from itertools import repeat
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .diversion import is_dispatcher, original

# Stock code names `to` or `float` as a tensor's methods. accelerate's `device_map` sets `to` on the model.
_MODULE_METHODS = frozenset(name for name in vars(nn.Module) if not name.startswith("_"))
# Replacing this one is common, and costs only our attention: see `is_stock_sdpa`.
_CHECKED_APART = "scaled_dot_product_attention"
_CONTINUES_A_PATH = ("LOAD_ATTR", "LOAD_METHOD", "EXTENDED_ARG")


def defining_class(module: nn.Module, method: str = "forward") -> type:
    """The class whose method the module runs. FSDP and parametrizations subclass it."""
    return next(cls for cls in type(module).__mro__ if method in vars(cls))


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def source_of(helper: object) -> str:
    """The Python module that it comes from. `functools.wraps` copies `__module__`, but not the globals."""
    if isinstance(helper, FunctionType):
        return helper.__globals__.get("__name__", "")
    return (helper if isinstance(helper, (type, BuiltinFunctionType)) else type(helper)).__module__ or ""


def is_foreign(helper: Any, name: str, home: str) -> bool:
    """Whether what the Python module `home` finds under `name` was put there by someone else."""
    native = (home.partition(".")[0], "torch", "kernels")
    while not is_dispatcher(helper) and hasattr(helper, "__wrapped__"):
        library = source_of(helper).partition(".")[0]
        if library not in native and not (library in sys.stdlib_module_names and _is_decorator(helper)):
            return True
        helper = helper.__wrapped__
    helper = original(helper)
    source = source_of(helper)
    if source.startswith("transformers.models.") and source != home:  # each model has its own copies
        return True
    library = source.partition(".")[0]
    if not isinstance(helper, (FunctionType, BuiltinFunctionType, type)):
        return library not in native
    is_renamed = not isinstance(helper, type) and name not in (helper.__name__, "__call__")
    return is_renamed or (library not in native and library not in sys.stdlib_module_names)


def _is_decorator(wrapper: object) -> bool:
    """As against a `functools.partial`, which changes the arguments."""
    return isinstance(wrapper, FunctionType) or hasattr(wrapper, "cache_info")


def _global_paths(code: CodeType) -> list[list[str]]:
    """Such as `["torch", "nn", "functional", "silu"]`."""
    paths: list[list[str]] = []
    is_open = False
    for each in dis.get_instructions(code):
        if each.opname == "LOAD_GLOBAL":
            paths.append([each.argval])
        elif is_open and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1].append(each.argval)
        is_open = each.opname == "LOAD_GLOBAL" or (is_open and each.opname in _CONTINUES_A_PATH)
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return paths + [path for each in inner for path in _global_paths(each)]


def _bodies(helper: Any) -> list[Any]:
    """kernels turns a function that a Hub layer may replace into a module, whose `forward` closes over it."""
    if isinstance(helper, nn.Module):
        return list(inspect.getclosurevars(type(helper).forward).nonlocals.values())
    return [original(helper)]


class StockCode:
    """What a function looks up: its class's methods, its file's helpers and PyTorch's functions."""

    def __init__(self, function: FunctionType, cls: type | None, methods: tuple[str, ...]) -> None:
        self.cls, self._home = cls, source_of(function)
        self._found: dict[tuple[Any, str], Any] = {(cls, name): getattr(cls, name) for name in methods}
        self._follow(function)
        self.places = tuple((holder, name, value) for (holder, name), value in self._found.items())
        self._holders, self._names = [key[0] for key in self._found], [key[1] for key in self._found]
        self._values = list(self._found.values())
        self.methods = tuple(name for holder, name in self._found if holder is cls and name != "forward")

    def _follow(self, function: FunctionType) -> None:
        for name in function.__code__.co_names:
            method = inspect.getattr_static(self.cls, name, None) if self.cls else None
            if name not in _MODULE_METHODS and isinstance(method, (FunctionType, staticmethod)):
                self._add(self.cls, name)
        for path in _global_paths(function.__code__):
            holder: Any = sys.modules[self._home]
            for name in path:
                value = vars(holder).get(name)
                is_torch = isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "torch"
                if (callable(value) or is_torch) and name != _CHECKED_APART:
                    self._add(holder, name)
                if not is_torch:
                    break
                holder = value

    def _add(self, holder: Any, name: str) -> None:
        if (holder, name) not in self._found:
            self._found[holder, name] = getattr(holder, name)
            for body in _bodies(getattr(holder, name)):
                if isinstance(body, FunctionType) and source_of(body) == self._home:
                    self._follow(body)

    def foreign_helper(self) -> str | None:
        helpers = (place for place in self.places if not isinstance(place[2], ModuleType))
        return next((name for _, name, value in helpers if is_foreign(value, name, self._home)), None)

    def replaced(self, module: Any = None) -> str | None:
        """The first name that no longer leads where it did, be it through the module's class or its own."""
        for holder, name, value in self.places:
            if getattr(type(module) if holder is self.cls else holder, name, None) is not value:
                return name
        for name in self.methods:
            if name in module.__dict__:
                return name
        return None

    def is_inherited_by(self, module: Any) -> bool:
        """As `is_intact`, for an instance of a subclass whose own `forward` calls this one."""
        for holder, name, value in self.places:
            owner = type(module) if holder is self.cls and name != "forward" else holder
            if getattr(owner, name, None) is not value:
                return False
        return not any(name in module.__dict__ for name in self.methods)

    def is_intact(self, module: Any = None) -> bool:
        """As `replaced`, with the loops left to C where that can be."""
        if is_dynamo_compiling() or (self.cls is not None and type(module) is not self.cls):
            return self.replaced(module) is None
        return list(map(getattr, self._holders, self._names, repeat(None))) == self._values and (
            module is None or module.__dict__.keys().isdisjoint(self.methods)
        )


class Skip(Exception):
    """Holds the reason why a module stays as it is."""


_VETTED: dict[tuple[object, ...], StockCode] = {}


def vetted(function: Any, module: Any = None, cls: type | None = None, *methods: str) -> StockCode:
    """Of a function that works on `module`, a `cls`. What was stock at the first call stays the measure."""
    key = original(function), cls, methods
    code = _VETTED.get(key)
    if code is None:
        code = StockCode(original(function), cls, methods)
        if name := code.foreign_helper():
            raise Skip(f"{name} has been replaced")
        _VETTED[key] = code
    if name := code.replaced(module):
        raise Skip(f"{name} has been replaced")
    return code


def mirrored(
    owner: type, method: str, module: nn.Module, signatures: tuple[str, ...], reads: str
) -> StockCode:
    """Of a method of `owner` that works on `module`, if it is the code that a patch was written after."""
    function = getattr(owner, method)
    stock = original(function)
    if source_of(stock) != owner.__module__ or is_foreign(function, method, owner.__module__):
        raise Skip("its class has been modified")
    parameters = list(inspect.signature(stock).parameters)[1:]
    if parameters not in [signature.split() for signature in signatures]:
        raise Skip(f"unknown signature ({', '.join(parameters)})")
    code = vetted(function, module, defining_class(module), "__call__", "_call_impl")
    state = {*vars(module), *module._modules, *module._parameters, *module._buffers}
    if unknown := state.intersection(stock.__code__.co_names).difference(reads.split(), _MODULE_METHODS):
        raise Skip(f"it uses {', '.join(sorted(unknown))}, unknown to the patch")
    return code
