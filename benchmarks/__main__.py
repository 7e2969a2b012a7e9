"""Times ops and models beside their peers, and saves the results as it goes."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from tools import PROJECT_ROOT

from . import chart, output, runner
from .case import Result

CHART = PROJECT_ROOT / "docs" / "speed.svg"


def report(outcomes: Iterable[runner.Outcome], device: str, path: Path) -> dict[str, Result]:
    machine = output.environment(device)
    print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    results = {}
    for name, outcome in outcomes:
        if isinstance(outcome, str):
            print(f"{name}: FAILED\n{outcome}", flush=True)
            continue
        results[name] = outcome
        print(output.describe(name, outcome), flush=True)
        output.save(path, machine, results)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("filter", nargs="*", help="run the cases whose name contains any of these")
    parser.add_argument("--list", action="store_true", help="print the cases' names and stop")
    parser.add_argument("--output", type=Path, default=PROJECT_ROOT / "results" / "benchmarks.json")
    parser.add_argument(
        "--jobs",
        type=int,
        default=0,
        help="compile in this many processes first (all the chosen models are then in memory at once)",
    )
    arguments = parser.parse_args()

    everything = runner.all_cases()
    words = [word.lower() for word in arguments.filter] or [""]
    cases = [case for case in everything if any(word in case.name.lower() for word in words)]
    if not cases:
        parser.error(f"filter {' '.join(arguments.filter)!r} matches no case; --list shows them")
    if arguments.list:
        print("\n".join(case.name for case in cases))
        return 0

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        print("No GPU: running the reference at tiny sizes. These times say nothing about the kernels.")
    with (
        runner.prepared_together(cases, device, arguments.jobs)
        if arguments.jobs > 0
        else contextlib.nullcontext(runner.run_in_turn(cases, device))
    ) as outcomes:
        results = report(outcomes, device, arguments.output)
    print(f"{len(results)} of {len(cases)} results are in {arguments.output}")

    charted = [case.name for case in everything if case.heavy and case.charted]
    if device == "cuda" and all(name in results for name in charted):
        chart.draw(CHART, torch.cuda.get_device_name(), {name: results[name] for name in charted})
        print(f"The chart is in {CHART}")
    return 0 if len(results) == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
