"""`patch` and `unpatch`."""

from __future__ import annotations

import dataclasses

from .diagnostics.result import Selftest, choose_from
from .dispatch.paths import undone_on_error
from .models import FAMILIES
from .patching import install, plan, targets
from .patching.precision import Precision
from .patching.report import Report


def patch(
    target: object,
    *,
    fp8: bool = False,
    int8: bool | str = False,
    strict: bool = False,
    paths: Selftest | None = None,
) -> Report:
    """Makes a pipeline or a model run our kernels, in place, and returns a report to print.

    `fp8` runs the main models' large GEMMs in e4m3. `int8` runs them in INT8, and long attention in 8 bits;
    "linear" or "attention" is one of the two. Both are less accurate, and the latest call decides.
    With `strict`, it raises and changes nothing if a main model would get less than was asked for, or a
    supported module would be skipped. With `paths=selftest()`, that GPU takes the optional paths that passed
    and won, from now on and for every model in the process.
    """
    precision = Precision.of(fp8, int8)
    roots = targets.roots_of(target)
    found = targets.find(roots, FAMILIES)
    gpus = plan.gpus_of(found)
    with undone_on_error():
        if paths is not None:
            choose_from(paths, gpus)
        planned = plan.Plan(roots, found, gpus, precision)
        planned.complain(type(target).__name__, FAMILIES, strict)
        return dataclasses.replace(
            planned.report, generation=install.install(planned, roots, found, FAMILIES)
        )


def unpatch(target: object) -> None:
    """Undoes `patch`. Hooks added before or after it stay."""
    install.remove(targets.roots_of(target).values())
