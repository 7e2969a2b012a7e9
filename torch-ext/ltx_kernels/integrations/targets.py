"""The models in what `patch` is given, and those of their modules that have a patch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn

from .families import FAMILIES
from .family import Family
from .forwards import Patch
from .report import Entry
from .stock_code import defining_class, qualified_name

# A word of the names that diffusers' pipelines give their denoisers, as in `transformer_2`.
DENOISER_WORDS = frozenset(("transformer", "unet", "prior", "dit", "denoiser"))


class Found(NamedTuple):
    root: str  # the name of its model in the target
    name: str
    module: nn.Module
    kind: type[Patch] | None  # None for a look-alike

    def entry(self, detail: str) -> Entry:
        return Entry(self.name, type(self.module).__name__, detail)


def roots_of(target: object) -> dict[str, nn.Module]:
    """Denoisers come first."""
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
    return dict(sorted(roots.items(), key=lambda root: not _is_denoiser(root[0])))


def _is_denoiser(name: str) -> bool:
    return not DENOISER_WORDS.isdisjoint(name.split("_"))


def main_models(roots: Mapping[str, nn.Module], found: list[Found]) -> list[str]:
    """A pipeline's denoisers, or every supported model if it has none."""
    supported = {each.root for each in found if each.kind}
    return list(filter(_is_denoiser, roots)) or [name for name in roots if name in supported]


def find(roots: Mapping[str, nn.Module]) -> list[Found]:
    seen: set[int] = set()

    def walk(root: str, name: str, module: nn.Module, family: Family | None) -> Iterator[Found]:
        if id(module) in seen:
            return
        seen.add(id(module))
        class_name = qualified_name(defining_class(module))
        family = next((each for each in FAMILIES if class_name in each.own), family)
        kind = None if family is None else family.own.get(class_name) or family.borrowed.get(class_name)
        if kind is not None or "RMSNorm" in type(module).__name__:
            yield Found(root, name, module, kind)
        for child_name, child in module.named_children():
            yield from walk(root, f"{name}.{child_name}" if name else child_name, child, family)

    return [each for name, root in roots.items() for each in walk(name, name, root, None)]
