"""The README's chart: the times of the best-known models, eager, compiled and patched."""

from __future__ import annotations

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from .case import Result
from .output import duration

CASES = [
    "model LTX-2B step 49 frames",
    "adapter rank 64",
    "precision LTX-13B 1216x704 121 frames, 4 layers",
    "precision LTX-2 1280x704 121 frames, 3 layers",
    "precision Wan 14B 832x480 81 frames, 2 layers",
    "precision Qwen-Image 1328, 4 layers",
    "precision FLUX.2 klein 1024, 4 layers",
    "pipeline LTX-2 VAE decode 49 frames",
    "model Llama-3-8B prefill 4096",
]
LABELS = {"adapter rank 64": "LTX-2B with a rank-64 LoRA, 14 layers"}
BARS = [
    ("eager", "eager", "#b8bec7"),
    ("compiled", "torch.compile", "#6b7787"),
    ("ours", "patch()", "#1a7f5a"),
    ("int8", "patch(int8=True)", "#d9822b"),
]


def draw(path: Path, card: str, results: dict[str, Result]) -> None:
    figure = Figure(figsize=(8, 1.1 + 0.72 * len(results)), layout="constrained")
    axes = figure.subplots()
    for offset, (contender, label, colour) in enumerate(BARS):
        rows = {row: each.seconds for row, each in enumerate(results.values()) if contender in each.seconds}
        places = [row + 0.21 * (offset - 1.5) for row in rows]
        speeds = [seconds["eager"] / seconds[contender] for seconds in rows.values()]
        bars = axes.barh(places, speeds, height=0.19, color=colour, label=label)
        axes.bar_label(bars, [duration(seconds[contender]) for seconds in rows.values()], padding=3, size=8)
    axes.set_yticks(range(len(results)), [LABELS.get(name, name.partition(" ")[2]) for name in results])
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.set_xlabel(f"speed over eager on one {card}, with random weights")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ltx-kernels"}):
        figure.savefig(path, metadata={"Date": None})
