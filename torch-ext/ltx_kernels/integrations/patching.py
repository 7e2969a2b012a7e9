"""Patches the supported modules of a pipeline or model: all of them, or none."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping

import torch
from torch import nn

from ..ops.norms import rmsnorm
from ..ops.paths import choices, takes, undone_on_error
from ..probing.result import Selftest, choose_from, describe_switches
from . import choice, forwards, generation, plain
from .diversion import MARK, restore_unused
from .families import SUPPORTED
from .forwards import Patch, PatchMark
from .fp8_coverage import fp8_shortfall
from .report import Entry, Generation, Report, describe
from .stock_code import NotStock, StockCode
from .targets import Found, find, main_models, roots_of


def _is_off(kind: type[Patch], gpus: list[torch.device]) -> bool:
    return kind.path is not None and not all(takes(kind.path, gpu) for gpu in gpus)


def _gpus(found: list[Found]) -> list[torch.device]:
    devices = {parameter.device for each in found if each.kind for parameter in each.module.parameters()}
    return sorted((device for device in devices if device.type == "cuda"), key=str)


def _tested(gpus: list[torch.device]) -> list[torch.device]:
    """Those for which a selftest has chosen. Weights on the CPU may yet go to any GPU."""
    return [gpu for gpu in choices() if gpu in gpus or not gpus]


def _kernel_failure(device: torch.device) -> str | None:
    """Runs one kernel, so that a build without this GPU's code is found out before it is installed."""
    try:
        rmsnorm(torch.ones(8, device=device, dtype=torch.float32))
    except RuntimeError as error:
        return f"no kernel runs on {torch.cuda.get_device_name(device)}: {error}"
    return None


def _note(gpus: list[torch.device], anything_patched: bool) -> str:
    if not anything_patched:
        return "The stock code runs."
    if gpus:
        return f"CUDA kernels run on {', '.join(sorted({torch.cuda.get_device_name(gpu) for gpu in gpus}))}."
    return "On the CPU the PyTorch reference runs, with no speed-up; on a GPU the CUDA kernels will."


def _install(
    roots: Mapping[str, nn.Module],
    found: list[Found],
    codes: Mapping[str, list[StockCode]],
    in_fp8: list[str],
) -> tuple[Generation, ...]:
    """If it fails, the target is as it was, with what an earlier `patch` did."""
    models = generation.language_models(roots) if codes else {}
    before = [(each, vars(each).get(MARK)) for each in (*(each.module for each in found), *models.values())]
    try:
        for each in found:
            if each.kind and each.name in codes:
                forwards.set_mark(
                    each.module, PatchMark(each.kind, each.module, codes[each.name], each.root in in_fp8)
                )
            else:  # the report says that it is skipped
                forwards.set_mark(each.module, None)
        return tuple(generation.install(name, model) for name, model in models.items())
    except BaseException:
        for module, mark in before:
            forwards.set_mark(module, mark)
        restore_unused()
        raise


def patch(
    target: object, *, fp8: bool = False, strict: bool = False, paths: Selftest | None = None
) -> Report:
    """Makes a pipeline or a model run our kernels, in place, and returns a report to print.

    With `fp8`, the main models' large products run in e4m3, which is less accurate; the latest call decides.
    With `strict`, it raises and changes nothing if a main model would get less than was asked for, or a
    supported module would be skipped. With `paths=selftest()`, that GPU takes the optional paths that passed
    and won, from now on and for every model in the process.
    """
    if not isinstance(fp8, bool):
        raise TypeError(f"fp8 must be True or False, got {type(fp8).__name__}")
    roots = roots_of(target)
    found = find(roots)
    gpus = _gpus(found)
    with undone_on_error():
        if paths is not None:
            choose_from(paths, gpus)
        plain.vet_children(module for root in roots.values() for module in root.modules())
        plan = _Plan(roots, found, gpus, fp8)
        plan.complain(type(target).__name__, strict)
        return dataclasses.replace(plan.report, generation=_install(roots, found, plan.codes, plan.in_fp8))


class _Plan:
    """What `patch` is about to do, and where that is less than was asked for."""

    def __init__(
        self, roots: Mapping[str, nn.Module], found: list[Found], gpus: list[torch.device], fp8: bool
    ) -> None:
        self.codes: dict[str, list[StockCode]] = {}  # by the name of each module to patch
        self._refused: list[Entry] = []
        self._passed_over: list[Entry] = []  # `strict` does not mind these
        self._judge(found, gpus)
        patched = [each for each in found if each.name in self.codes]

        main = main_models(roots, found)
        no_card = next(filter(None, map(choice.fp8_objection, gpus or _tested(gpus))), None) if fp8 else None
        # Also where nothing can run in FP8 now: adapters and hooks may go, and every call checks anew.
        self.in_fp8 = main if fp8 and not no_card else []
        self._uncovered: list[Entry] = []
        self._short_of_fp8: list[str] = []
        models = tuple(
            self._main_model(
                Entry(name, type(roots[name]).__name__, ""),
                [each for each in patched if each.root == name],
                fp8,
                no_card,
            )
            for name in main
        )
        note = _note(gpus, bool(patched))
        for gpu in _tested(gpus):
            note += f"\nOn {gpu}, selftest() switched {describe_switches(choices()[gpu])}."
        note += "".join(f"\nFP8 is skipped: {reason}." for reason in self._short_of_fp8)
        if patched and self.in_fp8 and not self._short_of_fp8 and not self._uncovered:
            note += "\nLarge products run in FP8."
        entries = tuple(each.entry(each.kind.summary) for each in patched if each.kind)
        self.report = Report(
            "cuda" if gpus else "cpu", note, entries, (*self._refused, *self._passed_over), models=models
        )

    def _judge(self, found: list[Found], gpus: list[torch.device]) -> None:
        failure = next(filter(None, map(choice.failure, _tested(gpus))), None)
        failure = failure or next(filter(None, map(_kernel_failure, gpus)), None)
        for each in found:
            if each.kind is None:
                self._passed_over.append(each.entry("no patch for it here"))
            elif _is_off(each.kind, gpus):
                self._passed_over.append(each.entry("off on this GPU, unless it wins in paths=selftest()"))
            else:
                try:
                    if failure:
                        raise NotStock(failure)
                    self.codes[each.name] = forwards.vet(each.kind, each.module)
                except NotStock as reason:
                    # Whether an optional path is on depends on the card and the release; `strict` must not.
                    (self._passed_over if each.kind.path else self._refused).append(each.entry(str(reason)))

    def _main_model(self, model: Entry, patched: list[Found], fp8: bool, no_card: str | None) -> Entry:
        if not patched:
            self._uncovered.append(model)
            return model._replace(detail="is not covered, and runs the stock code")
        if not fp8:
            return model._replace(detail="is patched")
        runs_fp8, shortfall = (False, no_card) if no_card else fp8_shortfall(patched)
        if shortfall:
            self._short_of_fp8.append(f"{shortfall}, in {describe(model)}")
        extent = "without FP8" if not runs_fp8 else "partly in FP8" if shortfall else "in FP8"
        return model._replace(detail=f"is patched, {extent}")

    def complain(self, target: str, strict: bool) -> None:
        supported = f"ltx-kernels supports {SUPPORTED}\n{self.report}"
        if not self.codes:
            error = warning = f"nothing to patch in {target}; {supported}"
        elif self._uncovered:
            error = warning = f"{describe(self._uncovered[0])} is not covered; {supported}"
        elif strict and self._refused:
            name, kind, reason = self._refused[0]
            error = f"{name or kind} cannot be patched: {reason}"
        elif self._short_of_fp8:
            if strict:
                raise ValueError(f"fp8 cannot be used: {self._short_of_fp8[0]}")
            warning = f"FP8 is skipped: {self._short_of_fp8[0]}"
        else:
            return
        if strict:
            raise ValueError(f"target: {error}")
        warnings.warn(warning, stacklevel=3)


def unpatch(target: object) -> None:
    """Undoes `patch`. Hooks added before or after it stay."""
    for root in roots_of(target).values():
        for module in root.modules():
            forwards.set_mark(module, None)
    restore_unused()
