"""The kernel paths that a GPU takes only where they are known to be right and faster than PyTorch's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch.compiler import is_dynamo_compiling

from .._ops import ops

HOPPER = 9
BLACKWELL = 10  # on 10.0, attention and the GEMM are the tcgen05 kernels

EVERY_CARD = (7, 8, HOPPER, BLACKWELL, 11, 12)

# The compute capabilities, by major number, that take each path by default. Memory-bound kernels of one
# source need no tuning for a card. QR gains so much on Hopper, with every arch's kernels, that no card is
# likely to lose. INT8 runs only if it is asked for, but its mma.sync is slow where tcgen05 is the fast way.
PROVEN_ON: dict[str, tuple[int, ...]] = {
    "attention": (HOPPER,),
    "product": (HOPPER,),
    "vae": EVERY_CARD,
    "group_norm": EVERY_CARD,
    "backward": EVERY_CARD,
    "qr": EVERY_CARD,
    "int8": (7, 8, HOPPER, 11, 12),
}

_MAJOR_LIMIT: int = ops.arch_limit() // 10
_chosen: dict[torch.device, dict[str, bool]] = {}
_forced: frozenset[str] = frozenset()
_majors: dict[torch.device, int] = {}  # asking PyTorch takes as long as all of a GEMM's other checks


def _ask_major(gpu: torch.device) -> int:
    own = torch.cuda.get_device_properties(gpu).major
    return min(own, _MAJOR_LIMIT or own)


def major(gpu: torch.device) -> int:
    """A build for one older arch, run from its PTX, takes any newer card for that arch."""
    if is_dynamo_compiling():
        return _ask_major(gpu)
    return _majors.get(gpu) or _majors.setdefault(gpu, _ask_major(gpu))


def takes(path: str, device: torch.device) -> bool:
    """The CPU takes every path, as its reference, so that the code around it runs with no GPU."""
    kind = device.type
    return gpu_takes(path, device) if kind == "cuda" else kind == "cpu"


def gpu_takes(path: str, gpu: torch.device) -> bool:
    if path in _forced:
        return True
    if gpu in _chosen and path in _chosen[gpu]:
        return _chosen[gpu][path]
    return major(gpu) in PROVEN_ON[path]


def is_forced(path: str) -> bool:
    return path in _forced


def choose(gpu: torch.device, verdicts: Mapping[str, bool]) -> None:
    """Replaces the defaults of the named paths on one GPU, and any earlier choice, in this process."""
    _chosen[gpu] = dict(verdicts)


def choices() -> dict[torch.device, dict[str, bool]]:
    return dict(_chosen)


def failed(gpu: torch.device) -> list[str]:
    """The paths that were ruled out on this GPU, but have no switch."""
    return [path for path, taken in _chosen.get(gpu, {}).items() if not taken and path not in PROVEN_ON]


def describe_switches(verdicts: dict[str, bool]) -> str:
    on, off = ([path for path in PROVEN_ON if verdicts.get(path) is each] for each in (True, False))
    parts = [f"{word} {', '.join(names)}" for word, names in (("on", on), ("off", off)) if names]
    return "; ".join(parts) or "nothing"


def is_ruled_out(module: torch.nn.Module) -> bool:
    """Whether kernels that every patch uses have failed on a GPU that the module may run on."""
    if not _chosen:
        return False
    broken = [gpu for gpu in _chosen if any(path != "fp8" for path in failed(gpu))]
    return bool(broken) and not {each.device for each in module.parameters()}.difference(broken)


def setting() -> object:
    """Equal to an earlier one only if `takes` answers as it did then."""
    return choices(), _forced


@contextlib.contextmanager
def undone_on_error() -> Iterator[None]:
    before = choices()
    try:
        yield
    except BaseException:
        _chosen.clear()
        _chosen.update(before)
        raise


@contextlib.contextmanager
def force(*paths: str) -> Iterator[None]:
    """Takes these paths on every GPU, for tests and benchmarks."""
    global _forced  # noqa: PLW0603
    before, _forced = _forced, _forced.union(paths)
    try:
        yield
    finally:
        _forced = before
