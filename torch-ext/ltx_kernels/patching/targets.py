"""The models in what `patch` is given, and those of their modules that have a patch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from .patch import Family, Patch
from .report import Entry
from .stock_code import defining_class, qualified_name

# A word of the names that diffusers' pipelines give their denoisers, as in `transformer_2`.
DENOISER_WORDS = frozenset(("transformer", "unet", "prior", "dit", "denoiser"))


class Found(NamedTuple):
    root: str  # the name of its model in the target
    name: str
    module: nn.Module
    patch: Patch | None  # None for a look-alike
    path: str | None  # its family's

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
    supported = {each.root for each in found if each.patch}
    return list(filter(_is_denoiser, roots)) or [name for name in roots if name in supported]


def find(roots: Mapping[str, nn.Module], families: Sequence[Family]) -> list[Found]:
    seen: set[int] = set()

    def walk(root: str, name: str, module: nn.Module, family: Family | None) -> Iterator[Found]:
        if id(module) in seen:
            return
        seen.add(id(module))
        class_name = qualified_name(defining_class(module))
        family = next((each for each in families if class_name in each.own), family)
        patch = None if family is None else family.own.get(class_name) or family.borrowed.get(class_name)
        if patch is not None or "RMSNorm" in type(module).__name__:
            yield Found(root, name, module, patch, None if family is None else family.path)
        for child_name, child in module.named_children():
            yield from walk(root, f"{name}.{child_name}" if name else child_name, child, family)

    return [each for name, root in roots.items() for each in walk(name, name, root, None)]


def find_generators(
    roots: Mapping[str, nn.Module], families: Sequence[Family]
) -> list[tuple[str, nn.Module, Callable[..., Any]]]:
    """The models whose `generate` has a patch, by name, each with what installs that."""
    installers = {name: install for family in families for name, install in family.generators.items()}
    return [
        (name, module, installers[qualified_name(cls)])
        for prefix, root in roots.items()
        for name, module in root.named_modules(prefix=prefix)
        for cls in type(module).__mro__
        if qualified_name(cls) in installers
    ]
