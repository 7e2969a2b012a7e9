"""What runs in place of a model's `generate`, beneath its decorators."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ...patching.diversion import MARK, Mark, can_divert, divert
from ...patching.marks import set_mark
from ...patching.report import Generation
from ...patching.stock_code import Skip
from ..graph_cache import GraphCache
from . import coverage
from .coverage import NotCovered
from .proxy import ModelProxy
from .step import Step
from .weights import Weights


@dataclass
class Kept:
    latest: Generation = field(default_factory=lambda: Generation(""))
    graph_cache: GraphCache[Step] = field(default_factory=GraphCache)


class GenerateMark(Mark):
    def run(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.stock(model, *args, **kwargs)
        kept = self.kept(model, Kept)
        outcome = Generation(kept.latest.name, fused_steps=0)
        try:
            coverage.check_loop(model)
            coverage.check_call(model, inspect.signature(self.stock).bind(model, *args, **kwargs).arguments)
            is_cache_given = any(hasattr(each, "get_seq_length") for each in kwargs.values())
            subject = ModelProxy(model, kept.graph_cache, outcome, is_cache_given)
        except NotCovered as reason:
            subject, outcome.reason = model, str(reason)
        try:
            return self.stock(subject, *args, **kwargs)
        finally:
            vars(kept.latest).update(vars(outcome))


def _foreseen_reason(model: nn.Module) -> str | None:
    try:
        coverage.check_loop(model)
        Weights(model)
    except NotCovered as reason:
        return str(reason)
    return None


def install(name: str, model: Any, others: Callable[[Any], Mark]) -> Generation:
    """Also on a model that is not covered now: hooks and adapters may go, and every call checks anew.

    `others` makes the mark of the model's other methods, or raises `Skip`.
    """
    owner = next(cls for cls in type(model).__mro__ if cls.__module__ == coverage.LOOP_SOURCE)
    if not can_divert(owner, "generate") or not coverage.is_loop_method(owner, "generate", decorated=True):
        return Generation(name, "an unfamiliar wrapper holds generate")
    if not isinstance(vars(model).get(MARK), GenerateMark):
        mark = GenerateMark(divert(owner, "generate"))
        with contextlib.suppress(Skip):
            mark.next = others(model)
        set_mark(model, mark)
    latest = vars(model)[MARK].kept(model, Kept).latest
    vars(latest).update(vars(Generation(name, _foreseen_reason(model))))
    return latest
