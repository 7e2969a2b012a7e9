"""Marks all of a plan's modules, or none."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from . import marks
from .diversion import MARK, restore_unused
from .patch import Family
from .plan import Plan
from .report import Generation
from .targets import Found, find_generators


def install(
    plan: Plan, roots: Mapping[str, nn.Module], found: list[Found], families: Sequence[Family]
) -> tuple[Generation, ...]:
    """If it fails, the target is as it was, with what an earlier `patch` did."""
    generators = find_generators(roots, families) if plan.vetted else []
    modules = [*(each.module for each in found), *(model for _, model, _ in generators)]
    before = [vars(module).get(MARK) for module in modules]
    try:
        for root, name, module, patch, _ in found:
            mark = None
            if patch and name in plan.vetted:
                mark = marks.PatchMark(patch, module, *plan.vetted[name], plan.precision(root))
            marks.set_mark(module, mark)
        return tuple(patch_generate(name, model) for name, model, patch_generate in generators)
    except BaseException:
        for module, mark in zip(modules, before):
            marks.set_mark(module, mark)
        restore_unused()
        raise


def remove(roots: Iterable[nn.Module]) -> None:
    for root in roots:
        for module in root.modules():
            marks.set_mark(module, None)
    restore_unused()
