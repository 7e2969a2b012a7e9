"""Finds the modules of a pipeline or model that have a patch, and applies all of them or none."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from ..ops.norms import rmsnorm
from ..ops.paths import choices, takes, undone_on_error
from ..probing.result import Selftest, choose_from, describe_switches
from . import choice, forwards, fp8_weights, generation, hub_layers, replicas
from .families import FAMILIES, SUPPORTED
from .family import Family
from .forwards import Patch
from .report import Entry, Generation, Report


class _Found(NamedTuple):
    name: str
    module: nn.Module
    kind: type[Patch] | None  # None for a look-alike

    def entry(self, detail: str) -> Entry:
        return Entry(self.name, type(self.module).__name__, detail)


def _roots(target: object) -> dict[str, nn.Module]:
    if isinstance(target, nn.Module):
        return {"": target}
    components = getattr(target, "components", None)  # a diffusers pipeline
    if not isinstance(components, Mapping):
        components = {"model": getattr(target, "model", None)}  # a transformers pipeline
    roots = {name: part for name, part in components.items() if isinstance(part, nn.Module)}
    if not roots:
        raise TypeError(
            f"target must be a torch.nn.Module or a pipeline that holds one, got {type(target).__name__}"
        )
    return roots


def _walk(name: str, module: nn.Module, family: Family | None, seen: set[int]) -> Iterator[_Found]:
    if id(module) in seen:
        return
    seen.add(id(module))
    class_name = forwards.qualified_name(forwards.defining_class(module))
    family = next((each for each in FAMILIES if class_name in each.own), family)
    kind = None if family is None else family.own.get(class_name) or family.borrowed.get(class_name)
    if kind is not None or "RMSNorm" in type(module).__name__:
        yield _Found(name, module, kind)
    for child_name, child in module.named_children():
        yield from _walk(f"{name}.{child_name}" if name else child_name, child, family, seen)


def _find(target: object) -> list[_Found]:
    seen: set[int] = set()
    return [found for name, root in _roots(target).items() for found in _walk(name, root, None, seen)]


def _objection(kind: type[Patch], module: nn.Module) -> str | None:
    if forwards.is_patched(module):
        return None
    if not forwards.stock_places(module) and not hub_layers.holds_forward(module):
        return "an unfamiliar wrapper holds its forward"
    return kind.objection(module)


def _is_off(kind: type[Patch], gpus: list[torch.device]) -> bool:
    return kind.path is not None and not all(takes(kind.path, gpu) for gpu in gpus)


def _gpus(found: list[_Found]) -> list[torch.device]:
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


def _fp8_objection(found: list[_Found], gpus: list[torch.device]) -> str | None:
    modules = [each.module for each in found if each.kind and each.kind.path is None]
    layers = [layer for module in modules for layer in module.modules() if type(layer) is nn.Linear]
    # A quantised weight gives the dtype that it stands for.
    weights = [layer.weight for layer in layers if type(layer.weight) in (torch.Tensor, nn.Parameter)]
    if not any(weight.dtype in (torch.float16, torch.bfloat16) for weight in weights):
        return "it needs linear layers in float16 or bfloat16, in a family whose products are ours"
    return next(filter(None, map(choice.fp8_objection, gpus or _tested(gpus))), None)


def _note(gpus: list[torch.device], anything_patched: bool) -> str:
    if not anything_patched:
        return "The stock code runs."
    if gpus:
        return f"CUDA kernels run on {', '.join(sorted({torch.cuda.get_device_name(gpu) for gpu in gpus}))}."
    return "On the CPU the PyTorch reference runs, with no speed-up; on a GPU the CUDA kernels will."


def _install(
    target: object, found: list[_Found], patches: list[Patch], models: dict[str, nn.Module], fp8: bool
) -> tuple[Generation, ...]:
    """If it fails, the target is as it was, with what an earlier `patch` did."""
    new_modules = [new.module for new in patches]
    new_models = [model for model in models.values() if not generation.is_installed(model)]
    was_fp8 = {each: each.fp8 for each in forwards.patches_of([each.module for each in found])}
    progress_bar = vars(target).get("progress_bar")
    patched = new_modules + [each.module for each in found if forwards.is_patched(each.module)]
    kernelized = hub_layers.in_the_way(patched)
    try:
        hub_layers.set_aside(kernelized)
        for new in patches:
            forwards.install(new)
        outlooks = tuple(generation.install(name, model) for name, model in models.items())
        replicas.install(new_modules + new_models)
        for each in was_fp8:
            each.fp8 = fp8
        (fp8_weights.keep_while_denoising if fp8 else fp8_weights.stop_keeping)(target)
    except BaseException:
        for each, setting in was_fp8.items():
            each.fp8 = setting
        fp8_weights.stop_keeping(target)
        if progress_bar is not None:
            vars(target)["progress_bar"] = progress_bar
        _remove(new_modules + new_models + kernelized)
        raise
    return outlooks


def _remove(modules: list[nn.Module]) -> None:
    generation.remove(modules)
    forwards.remove(modules)
    hub_layers.put_back(modules)
    replicas.remove(modules)


def patch(
    target: object, *, fp8: bool = False, strict: bool = False, paths: Selftest | None = None
) -> Report:
    """Makes a pipeline or a model run our kernels, in place, and returns a report to print.

    With `fp8`, large products run in e4m3, which is less accurate; the latest call decides. With `strict`,
    it raises and changes nothing if there is nothing to patch, or a supported module or FP8 would be
    skipped. With `paths=selftest()`, that GPU takes the optional paths that passed and won, from now on and
    for every model in the process.
    """
    if not isinstance(fp8, bool):
        raise TypeError(f"fp8 must be True or False, got {type(fp8).__name__}")
    found = _find(target)
    gpus = _gpus(found)
    with undone_on_error():
        if paths is not None:
            choose_from(paths, gpus)
        return _patch(target, found, gpus, fp8, strict)


def _patch(target: object, found: list[_Found], gpus: list[torch.device], fp8: bool, strict: bool) -> Report:
    failed_test = next(filter(None, map(choice.failure, _tested(gpus))), None)
    failure = failed_test or next(filter(None, map(_kernel_failure, gpus)), None)
    patches: list[Patch] = []
    patched: list[Entry] = []
    refused: list[Entry] = []
    passed_over: list[Entry] = []  # `strict` does not mind these
    for each in found:
        if each.kind is None:
            passed_over.append(each.entry("no patch for it here"))
        elif _is_off(each.kind, gpus):
            passed_over.append(each.entry("off on this GPU, unless it wins in paths=selftest()"))
        elif objection := failure or _objection(each.kind, each.module):
            # Whether an optional path is on depends on the card and the release; `strict` must not.
            (passed_over if each.kind.path else refused).append(each.entry(objection))
        else:
            patched.append(each.entry(each.kind.summary))
            if not forwards.is_patched(each.module):
                patches.append(each.kind(each.module))

    note = _note(gpus, bool(patched))
    for gpu in _tested(gpus):
        note += f"\nOn {gpu}, selftest() switched {describe_switches(choices()[gpu])}."
    no_fp8 = _fp8_objection(found, gpus) if fp8 and patched else None
    fp8 = fp8 and bool(patched) and no_fp8 is None
    if no_fp8:
        note += f"\nFP8 is skipped: {no_fp8}."
    elif fp8:
        note += "\nLarge products run in FP8."
    report = Report("cuda" if gpus else "cpu", note, tuple(patched), (*refused, *passed_over))
    if not patched:
        message = f"nothing to patch in {type(target).__name__}; ltx-kernels supports {SUPPORTED}\n{report}"
        if strict:
            raise ValueError(f"target: {message}")
        warnings.warn(message, stacklevel=3)
    elif strict and refused:
        raise ValueError(
            f"target: {refused[0].name or refused[0].kind} cannot be patched: {refused[0].detail}"
        )
    elif no_fp8 and strict:
        raise ValueError(f"fp8 cannot be used: {no_fp8}")
    elif no_fp8:
        warnings.warn(f"FP8 is skipped: {no_fp8}", stacklevel=3)

    if failed_test:  # an earlier `patch` must not go on running those kernels
        unpatch(target)
        return report
    models = generation.language_models(_roots(target)) if patched else {}
    return dataclasses.replace(report, generation=_install(target, found, patches, models, fp8))


def unpatch(target: object) -> None:
    """Undoes `patch`. Hooks added before or after it stay."""
    _remove([module for root in _roots(target).values() for module in root.modules()])
    fp8_weights.stop_keeping(target)
