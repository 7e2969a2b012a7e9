"""Results as lines of text and as JSON."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import json
from pathlib import Path
from typing import Any

import torch

from tools.local import load_kernels

from .case import Result


def duration(seconds: float) -> str:
    return (
        f"{seconds * 1e3:.1f} ms" if seconds >= 0.01 else f"{seconds * 1e6:.{2 if seconds < 1e-4 else 0}f} us"
    )


def describe(name: str, result: Result) -> str:
    parts = [f"{name:<40}", f"{duration(result.seconds['ours']):>10} ±{result.spread:<5.1%}"]
    parts.append(f"{result.speedup(result.peer):.3f}x {result.peer:<8}")
    if "eager" in result.seconds:
        parts.append(f"{result.speedup('eager'):.2f}x eager")
    if result.ceiling:
        parts.append(f"{result.speedup(result.ceiling):4.0%} of {result.ceiling}")
    parts += [f"{name} {result.seconds[result.peer] / result.seconds[name]:.3f}x" for name in result.variants]
    if result.flops:
        parts.append(f"{result.flops / result.seconds['ours'] / 1e12:.0f} TFLOPS")
    if result.tokens:
        ours, peer = (result.tokens / result.seconds[each] for each in ("ours", result.peer))
        parts.append(f"{ours:.1f} tokens/s, {result.peer} {peer:.1f}")
    if result.first_call_extra is not None:
        parts.append(f"first call {result.first_call_extra:+.2f} s")
    if "step" in result.seconds:
        parts.append(f"step {duration(result.seconds['step'])}")
    if result.peak_bytes:
        parts.append(
            "peak MB: " + ", ".join(f"{name} {each / 1e6:.0f}" for name, each in result.peak_bytes.items())
        )
    return "  ".join(parts)


def environment(device: str) -> dict[str, Any]:
    card = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    versions = {name: importlib.metadata.version(name) for name in ("diffusers", "transformers")}
    return {
        "card": card,
        "build": load_kernels()._ops.ops.name,
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        **versions,
    }


def load(path: Path, machine: dict[str, Any]) -> dict[str, Result]:
    """What `save` left there, if anything. Figures of two cards or builds must not pass for one run's."""
    if not path.exists():
        return {}
    try:
        saved = json.loads(path.read_text())
        theirs = dict(saved["environment"])
        results = {
            name: Result(**entry | {key: tuple(entry[key]) for key in ("peers", "variants")})
            for name, entry in saved["results"].items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} holds no benchmark results") from error
    for name, value in machine.items():
        if theirs.get(name) != value:
            raise ValueError(f"{path} was measured with {name} {theirs.get(name)}, and this is {value}")
    return results


def save(path: Path, machine: dict[str, Any], results: dict[str, Result]) -> None:
    """Whole or not at all, so that an interrupted run keeps what it had measured."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    entries = {name: dataclasses.asdict(result) for name, result in results.items()}
    draft.write_text(json.dumps({"environment": machine, "results": entries}, indent=1) + "\n")
    draft.replace(path)
