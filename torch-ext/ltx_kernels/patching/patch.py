"""What a family declares: which classes it knows, and what runs in place of their `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

RUN_STOCK = (
    None  # what a patch returns, before it has done anything, for a call that it leaves to the stock code
)


@dataclass(frozen=True, eq=False)
class Patch:
    forward: Callable[..., Any]  # takes the module, then the stock arguments, any of which may be `Pending`
    summary: str  # for the report
    reads: str  # the module's attributes that the stock code may use
    signatures: tuple[str, ...]  # the stock parameter lists that it mirrors
    linears: str = ""  # the children that it gives to `fused.linear`
    spec: Any = None  # what sets this class apart from others that share `forward`
    # Returns the module's `facts`, which are too slow to find out at every call and hold neither modules nor
    # tensors. Raises `Skip` if the module must stay as it is.
    study: Callable[[Any], Any] | None = None
    is_replayable: Callable[[Any], bool] | None = None  # whether a call runs none of the user's code
    head_dim: Callable[[Any], int] | None = None  # of a module that calls `fused.attention`
    is_model: bool = False
    # What runs in place of other methods, by name. Each returns `NotImplemented` for the stock code.
    methods: Mapping[str, Callable[..., Any]] = field(default_factory=dict)


def patch(
    summary: str, reads: str, *signatures: str, **options: Any
) -> Callable[[Callable[..., Any]], Patch]:
    """The stock parameters are by default the function's own."""

    def declare(forward: Callable[..., Any]) -> Patch:
        own = " ".join(list(inspect.signature(forward).parameters)[1:])
        return Patch(forward, summary, reads, signatures or (own,), **options)

    return declare


@dataclass(frozen=True, eq=False)
class Family:
    """Patches by the qualified name of the class that they mirror."""

    name: str
    own: Mapping[str, Patch | None]  # None marks a model whose own forward is left alone
    # Classes that other models use too; they are patched only inside a module of the family's own.
    borrowed: Mapping[str, Patch] = field(default_factory=dict)
    path: str | None = None  # the optional path, in dispatch/paths.py, that all of it needs
    # Classes with a `generate`, each with what patches that; it takes a name and a model.
    generators: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
