"""The callable that stands where a model's `generate` stood."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch
from torch import nn

from ..graphs import recording
from ..graphs.shelf import Shelf
from ..report import Generation
from . import coverage
from .coverage import NotCovered
from .stand_in import StandIn
from .step import Step
from .weights import Weights

_ALIVE: weakref.WeakSet[Generate] = weakref.WeakSet()


class Generate:
    def __init__(self, model: Any, name: str) -> None:
        self.model = model
        self.latest = Generation(name)
        self.shelf: Shelf[Step] = Shelf()
        _ALIVE.add(self)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(type(self.model).generate, self.model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return type(self.model).generate(self.model, *args, **kwargs)
        outcome = Generation(self.latest.name, fused_steps=0)
        try:
            coverage.check_loop(self.model)
            coverage.check_call(self.model, self.__signature__.bind(*args, **kwargs).arguments)
            is_cache_given = any(hasattr(each, "get_seq_length") for each in kwargs.values())
            subject = StandIn(self.model, self.shelf, outcome, is_cache_given)
        except NotCovered as reason:
            subject, outcome.reason = self.model, str(reason)
        try:
            with recording.running():
                return type(self.model).generate(subject, *args, **kwargs)
        finally:
            vars(self.latest).update(vars(outcome))

    def __deepcopy__(self, memo: dict[int, Any]) -> Generate:
        twin = memo[id(self)] = Generate(None, self.latest.name)
        twin.model = copy.deepcopy(self.model, memo)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.model, "generate")


def language_models(roots: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    return {
        name: module
        for prefix, root in roots.items()
        for name, module in root.named_modules(prefix=prefix)
        if coverage.is_language_model(module)
    }


def _methods_of(models: list[nn.Module]) -> list[Generate]:
    """Those too that a wrapper added after the patch holds."""
    identities = set(map(id, models))
    return [method for method in list(_ALIVE) if id(method.model) in identities]


def is_installed(model: nn.Module) -> bool:
    return isinstance(vars(model).get("generate"), Generate)


def _foreseen_reason(model: nn.Module) -> str | None:
    try:
        coverage.check_loop(model)
        Weights(model)
    except NotCovered as reason:
        return str(reason)
    return None


def install(name: str, model: Any) -> Generation:
    """Also on a model that is not covered now: hooks and adapters may go, and every call checks anew."""
    if coverage.is_class_method(model, "generate"):
        model.generate = Generate(model, name)
    if not is_installed(model):
        return Generation(name, "an unfamiliar wrapper holds generate")
    latest = model.generate.latest
    vars(latest).update(vars(Generation(name, _foreseen_reason(model))))
    return latest


def remove(modules: list[nn.Module]) -> None:
    for method in _methods_of(modules):
        method.shelf.clear()
        if vars(method.model).get("generate") is method:
            del method.model.generate
