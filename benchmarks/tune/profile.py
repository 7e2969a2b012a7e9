"""A few lines from Nsight Compute that name a kernel's bottleneck."""

from __future__ import annotations

import csv
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

from tools import PROJECT_ROOT

from .subject import Subject

UNITS = {
    "tensor cores": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "special functions": "sm__inst_executed_pipe_xu.avg.pct_of_peak_sustained_elapsed",
    "instruction issue": "sm__issue_active.avg.pct_of_peak_sustained_elapsed",
    "L1 and shared memory": "l1tex__throughput.avg.pct_of_peak_sustained_elapsed",
    "L2": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "DRAM": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
}
STALL = "smsp__average_warps_issue_stalled_"
BOUND_PERCENT = 60


def summarize(report: str) -> str:
    """From ncu's CSV, of the first kernel in it."""
    rows = csv.DictReader(line for line in report.splitlines() if line.startswith('"'))
    values = {
        row["Metric Name"]: float(row["Metric Value"].replace(",", ""))
        for row in rows
        if row["ID"] == "0" and row["Metric Value"][:1].isdigit()
    }
    busy = {unit: values[metric] for unit, metric in UNITS.items() if metric in values}
    if not busy:
        return f"ncu gave no counters: {report.strip()[-200:]}"
    stalls = {
        name[len(STALL) :].split("_per_")[0]: value
        for name, value in values.items()
        if name.startswith(STALL)
    }
    worst = sorted(stalls.keys() - {"selected"}, key=stalls.__getitem__, reverse=True)[:3]
    busiest = max(busy, key=busy.__getitem__)
    verdict = busiest if busy[busiest] >= BOUND_PERCENT else "latency"
    shares = ", ".join(f"{unit} {percent:.0f}%" for unit, percent in busy.items())
    return f"bound by {verdict}: {shares}; warps wait most for {', '.join(worst)}"


def profile(subject: Subject, library: Path) -> str:
    ncu = shutil.which("ncu")
    if ncu is None:
        return "ncu is not on the PATH"
    metrics = ",".join([*UNITS.values(), f"regex:{STALL}.*_per_issue_active.ratio"])
    command = [ncu, "--csv", "--clock-control=none", "--profile-from-start=off", f"--metrics={metrics}"]
    command += [sys.executable, "-m", f"{__package__}.steps", pickle.dumps((subject, library)).hex()]
    return summarize(
        subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True, check=False).stdout
    )
