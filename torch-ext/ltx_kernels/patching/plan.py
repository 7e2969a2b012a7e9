"""What `patch` is about to do, and where that is less than was asked for."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..dispatch import rules
from ..dispatch.paths import choices, describe_switches, takes
from ..dispatch.rules import Precision
from ..ops.norms import rmsnorm
from . import guards, linears, marks
from .patch import Family
from .report import Entry, Report, describe
from .stock_code import Skip, StockCode
from .targets import Found, main_models

TOO_WIDE = "are neither float16 nor bfloat16"


def gpus_of(found: list[Found]) -> list[torch.device]:
    devices = {parameter.device for each in found if each.patch for parameter in each.module.parameters()}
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


def _linears(patched: list[Found]) -> Iterator[nn.Module]:
    for each in patched:
        for name in each.patch.linears.split() if each.patch else ():
            with contextlib.suppress(AttributeError):  # such as the projections of a joint attention
                yield each.module.get_submodule(name)


def _obstacle(layer: nn.Module) -> str | None:
    """Why a linear layer, as it is now, is called; or else why it cannot run in FP8."""
    try:
        return None if linears.read(layer).dtype in (torch.float16, torch.bfloat16) else TOO_WIDE
    except linears.Unreadable as reason:
        return str(reason)


def _describe(obstacles: Mapping[Any, int], total: int) -> str:
    return "; ".join(f"{count} of its {total} linear layers {reason}" for reason, count in obstacles.items())


class Plan:
    def __init__(
        self, roots: Mapping[str, nn.Module], found: list[Found], gpus: list[torch.device], fp8: bool
    ) -> None:
        self.vetted: dict[str, tuple[StockCode, Any]] = {}  # by the name of each module to patch
        self._refused: list[Entry] = []
        self._passed_over: list[Entry] = []  # `strict` does not mind these
        guards.vet_children(module for root in roots.values() for module in root.modules())
        self._judge(found, gpus)
        patched = [each for each in found if each.name in self.vetted]

        main = main_models(roots, found)
        no_card = next(filter(None, map(rules.fp8_skip_reason, gpus or _tested(gpus))), None) if fp8 else None
        # Also where nothing can run in FP8 now: adapters and hooks may go, and every call checks anew.
        self._in_fp8 = main if fp8 and not no_card else []
        self._uncovered: list[Entry] = []
        self._short_of_fp8: list[str] = []
        self._called: list[str] = []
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
        note += "".join(f"\nSome layers are called as they are: {reason}." for reason in self._called)
        note += "".join(f"\nFP8 is skipped: {reason}." for reason in self._short_of_fp8)
        if patched and self._in_fp8 and not self._short_of_fp8 and not self._uncovered:
            note += "\nLarge GEMMs run in FP8."
        entries = tuple(each.entry(each.patch.summary) for each in patched if each.patch)
        self.report = Report(
            "cuda" if gpus else "cpu", note, entries, (*self._refused, *self._passed_over), models=models
        )

    def precision(self, root: str) -> Precision:
        return Precision.FP8 if root in self._in_fp8 else Precision.NATIVE

    def _judge(self, found: list[Found], gpus: list[torch.device]) -> None:
        failure = next(filter(None, map(rules.skip_reason, _tested(gpus))), None)
        failure = failure or next(filter(None, map(_kernel_failure, gpus)), None)
        for each in found:
            if each.patch is None:
                self._passed_over.append(each.entry("no patch for it here"))
            elif each.path is not None and not all(takes(each.path, gpu) for gpu in gpus):
                self._passed_over.append(each.entry("off on this GPU, unless it wins in paths=selftest()"))
            else:
                try:
                    if failure:
                        raise Skip(failure)
                    self.vetted[each.name] = marks.vet(each.patch, each.module)
                except Skip as reason:
                    # Whether an optional path is on depends on the card and the release; `strict` must not.
                    (self._passed_over if each.path else self._refused).append(each.entry(str(reason)))

    def _main_model(self, model: Entry, patched: list[Found], fp8: bool, no_card: str | None) -> Entry:
        if not patched:
            self._uncovered.append(model)
            return model._replace(detail="is not covered, and runs the stock code")
        obstacles = Counter(map(_obstacle, _linears(patched)))
        total, clear = sum(obstacles.values()), obstacles.pop(None, 0)
        if called := {reason: count for reason, count in obstacles.items() if reason != TOO_WIDE}:
            self._called.append(f"{_describe(called, total)}, in {describe(model)}")
        if not fp8:
            return model._replace(detail="is patched")
        runs_fp8 = not no_card and clear > 0
        shortfall = no_card or (_describe(obstacles, total) if total else "none of its GEMMs is ours")
        if shortfall:
            self._short_of_fp8.append(f"{shortfall}, in {describe(model)}")
        extent = "without FP8" if not runs_fp8 else "partly in FP8" if shortfall else "in FP8"
        return model._replace(detail=f"is patched, {extent}")

    def complain(self, target: str, families: Sequence[Family], strict: bool) -> None:
        names = ", ".join(dict.fromkeys(family.name for family in families))
        supported = f"ltx-kernels supports {names}\n{self.report}"
        if not self.vetted:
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
