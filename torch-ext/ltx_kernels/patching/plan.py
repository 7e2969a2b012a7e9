"""What `patch` is about to do, and where that is less than was asked for."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..dispatch import rules
from ..dispatch.paths import choices, describe_switches, takes
from ..ops.norms import rmsnorm
from . import coverage, guards, marks
from .coverage import Coverage
from .patch import Family
from .precision import Precision
from .report import Entry, Report, describe
from .stock_code import Skip, StockCode
from .targets import Found, main_models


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


class _Feature:
    """One of the things that a precision asks for, and where it falls short."""

    def __init__(
        self,
        argument: str,
        name: str,
        success: str,
        cover: Callable[[list[Found]], Coverage],
        gpus: list[torch.device],
    ) -> None:
        self.argument, self.name, self.success, self._cover = argument, name, success, cover
        self.no_card = next(filter(None, (rules.format_skip_reason(argument, gpu) for gpu in gpus)), None)
        self.shortfalls: list[str] = []

    def extent(self, model: Entry, patched: list[Found]) -> str:
        is_any, shortfall = Coverage(False, self.no_card) if self.no_card else self._cover(patched)
        if shortfall:
            self.shortfalls.append(f"{shortfall}, in {describe(model)}")
        return f"{'without' if not is_any else 'partly in' if shortfall else 'in'} {self.name}"


class Plan:
    def __init__(
        self, roots: Mapping[str, nn.Module], found: list[Found], gpus: list[torch.device], asked: Precision
    ) -> None:
        self.vetted: dict[str, tuple[StockCode, Any]] = {}  # by the name of each module to patch
        self._refused: list[Entry] = []
        self._passed_over: list[Entry] = []  # `strict` does not mind these
        guards.vet_children(module for root in roots.values() for module in root.modules())
        self._judge(found, gpus)
        patched = [each for each in found if each.name in self.vetted]

        self._main = main_models(roots, found)
        self._features: list[_Feature] = []
        self._precision = self._grant(asked, gpus or _tested(gpus))
        self._uncovered: list[Entry] = []
        self._called: list[str] = []
        models = tuple(
            self._main_model(
                Entry(name, type(roots[name]).__name__, ""), [each for each in patched if each.root == name]
            )
            for name in self._main
        )
        lines = [_note(gpus, bool(patched))]
        lines += [
            f"On {gpu}, selftest() switched {describe_switches(choices()[gpu])}." for gpu in _tested(gpus)
        ]
        lines += [f"Some layers are called as they are: {reason}." for reason in self._called]
        for feature in self._features:
            lines += [f"{feature.name} is skipped: {reason}." for reason in feature.shortfalls]
            if patched and not feature.shortfalls and not self._uncovered:
                lines.append(feature.success)
        entries = tuple(each.entry(each.patch.summary) for each in patched if each.patch)
        self.report = Report(
            "cuda" if gpus else "cpu",
            "\n".join(lines),
            entries,
            (*self._refused, *self._passed_over),
            models=models,
        )

    def precision(self, root: str) -> Precision:
        return self._precision if root in self._main else Precision()

    def _grant(self, asked: Precision, gpus: list[torch.device]) -> Precision:
        """All that the cards have, even if no layer takes it now: hooks may go, and each call checks."""
        format, int8_attention = asked
        if format is not None:
            name, cover = format.name.upper(), functools.partial(coverage.of_linears, format=format)
            self._features.append(_Feature(format.name, name, f"Large GEMMs run in {name}.", cover, gpus))
            format = None if self._features[-1].no_card else format
        if int8_attention:
            success = "Long attention runs in 8 bits."
            self._features.append(
                _Feature("int8", "8-bit attention", success, coverage.of_int8_attention, gpus)
            )
            int8_attention = not self._features[-1].no_card
        return Precision(format, int8_attention)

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

    def _main_model(self, model: Entry, patched: list[Found]) -> Entry:
        if not patched:
            self._uncovered.append(model)
            return model._replace(detail="is not covered, and runs the stock code")
        if called := coverage.of_linears(patched).shortfall:
            self._called.append(f"{called}, in {describe(model)}")
        extents = [feature.extent(model, patched) for feature in self._features]
        return model._replace(detail=", ".join(["is patched", *extents]))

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
        elif short := next((each for each in self._features if each.shortfalls), None):
            if strict:
                raise ValueError(f"{short.argument} cannot be used: {short.shortfalls[0]}")
            warning = f"{short.name} is skipped: {short.shortfalls[0]}"
        else:
            return
        if strict:
            raise ValueError(f"target: {error}")
        warnings.warn(warning, stacklevel=3)
