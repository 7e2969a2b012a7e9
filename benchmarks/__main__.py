"""Times ops and models beside their peers, and saves the results as it goes."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path

import torch

from tools import PROJECT_ROOT

from . import chart, output, runner, side_by_side

CHART = PROJECT_ROOT / "docs" / "speed.svg"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("filter", nargs="*", help="run the cases whose name contains any of these")
    parser.add_argument("--list", action="store_true", help="print the cases' names and stop")
    parser.add_argument("--output", type=Path, default=PROJECT_ROOT / "results" / "benchmarks.json")
    parser.add_argument("--jobs", type=int, default=0, help="compile in up to this many processes at once")
    parser.add_argument("--resume", action="store_true", help="keep the output's results, and run the rest")
    return parser


def main() -> int:
    parser = _parser()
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
    machine = output.environment(device)
    try:
        results = output.load(arguments.output, machine) if arguments.resume else {}
    except ValueError as error:
        parser.error(f"--resume: {error}")
    if device == "cpu":
        print("No GPU: running the reference at tiny sizes. These times say nothing about the kernels.")
    print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)

    left, jobs = [case for case in cases if case.name not in results], arguments.jobs
    outcomes = side_by_side.run(left, device, jobs) if jobs > 0 else runner.run_in_turn(left, device)
    with contextlib.closing(outcomes):
        for name, outcome in outcomes:
            if isinstance(outcome, str):
                print(f"{name}: FAILED\n{outcome}", flush=True)
                continue
            results[name] = outcome
            print(output.describe(name, outcome), flush=True)
            output.save(arguments.output, machine, results)
    done = sum(case.name in results for case in cases)
    print(f"{done} of {len(cases)} results are in {arguments.output}")

    if device == "cuda" and all(name in results for name in chart.CASES):
        chart.draw(CHART, machine["card"], {name: results[name] for name in chart.CASES})
        print(f"The chart is in {CHART}")
    return 0 if done == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
