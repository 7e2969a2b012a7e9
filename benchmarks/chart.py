"""The README's chart: the time of each model benchmark, eager, compiled and patched."""

from __future__ import annotations

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from .case import Result
from .output import duration

BARS = [
    ("eager", "eager", "#b8bec7"),
    ("compiled", "torch.compile", "#6b7787"),
    ("ours", "patch()", "#1a7f5a"),
]


def draw(path: Path, card: str, results: dict[str, Result]) -> None:
    figure = Figure(figsize=(8, 1.1 + 0.72 * len(results)), layout="constrained")
    axes = figure.subplots()
    for offset, (contender, label, colour) in enumerate(BARS):
        places = [row + 0.27 * (offset - 1) for row in range(len(results))]
        speeds = [result.seconds["eager"] / result.seconds[contender] for result in results.values()]
        bars = axes.barh(places, speeds, height=0.25, color=colour, label=label)
        axes.bar_label(
            bars, [duration(each.seconds[contender]) for each in results.values()], padding=3, size=8
        )
    axes.set_yticks(range(len(results)), [name.removeprefix("model ") for name in results])
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.set_xlabel(f"speed over eager on one {card}, bf16, random weights")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ltx-kernels"}):
        figure.savefig(path, metadata={"Date": None})
