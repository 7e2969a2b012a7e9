"""Builds configs of one kernel, checks each against the oracle, and times them beside the library peer."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from .. import cutile
from ..output import duration
from . import attention, configs, linear, steps
from .configs import Built
from .profile import profile
from .subject import Subject
from .worker import STARTUP_SECONDS, StepError, Worker

SUBJECTS: dict[str, Callable[[str, str], Subject]] = {
    **dict.fromkeys(attention.KERNELS, attention.Attention),
    **dict.fromkeys(("linear", "gemv"), linear.Linear),
    "fp8": linear.Fp8Linear,
}


def choose_gpu() -> bool:
    """Leaves the least busy of the visible GPUs to the child processes. False if there is none."""
    if shutil.which("nvidia-smi") is None:
        return False
    query = ["--query-gpu=utilization.gpu,memory.used,index,uuid,name", "--format=csv,noheader,nounits"]
    table = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, check=False).stdout
    gpus = [row for line in table.splitlines() if len(row := line.split(", ")) == 5]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = [row for row in gpus if {row[2], row[3]} & set(visible.split(","))]
    if gpus:
        load, _, index, uuid, name = min(
            gpus, key=lambda row: [int(x) if x.isdigit() else 0 for x in row[:2]]
        )
        os.environ["CUDA_VISIBLE_DEVICES"] = uuid
        print(f"GPU {index}: {name}, {load}% busy")
    return bool(gpus)


def compare(worker: Worker, subject: Subject, builds: list[Built], arguments: argparse.Namespace) -> None:
    passed, remarks, warm = {}, {}, False
    if subject.has_cutile and cutile.is_installed():
        builds = [*builds, Built("cutile", steps.CUTILE, "")]
    for config, library, remark in builds:
        name = config or "defaults"
        if library is None:
            continue
        if not warm:
            worker.call(STARTUP_SECONDS, steps.warm_up, subject)
        limit = STARTUP_SECONDS if library == steps.CUTILE else arguments.timeout  # its first call compiles
        try:
            fault, warm = worker.call(limit, steps.check, subject, library), True
        except StepError as error:
            fault, warm = str(error), False
        if fault:
            print(f"  FAILED {name}: {fault}", flush=True)
        else:
            passed[name], remarks[name] = library, remark

    seconds = STARTUP_SECONDS + arguments.timeout * len(passed)
    times = worker.call(seconds, steps.time_all, subject, passed, arguments.rounds)
    ranking = sorted(times, key=times.__getitem__)
    for name in ranking:
        median, spread = times[name]
        rates = f"{subject.flops / median / 1e12:4.0f} TFLOPS {subject.bytes / median / 1e12:4.2f} TB/s"
        label = subject.peer_name if name == "peer" else f"{name}  {remarks[name]}".rstrip()
        print(
            f"  {duration(median):>9} ±{spread:<5.1%} {rates} {times['peer'][0] / median:.3f}x  {label}",
            flush=True,
        )
    passed.pop("cutile", None)
    if arguments.ncu and passed:
        best = next(name for name in ranking if name in passed)
        print(f"  {best} is {profile(subject, passed[best])}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("kernel", choices=SUBJECTS)
    parser.add_argument(
        "shapes",
        nargs="+",
        help="batch,heads,kv_heads,queries,keys,head_dim[,causal|bias]; "
        "for linear, gemv and fp8, M,N,K[,gelu|gated]",
    )
    parser.add_argument(
        "--try", dest="grids", action="append", default=[], help='such as "kBlockN=64,128 kStages=2"'
    )
    parser.add_argument("--arch", default="90a", help="what to compile for")
    parser.add_argument("--rounds", type=int, default=6, choices=range(2, 101), metavar="N")
    parser.add_argument("--timeout", type=float, default=10, help="seconds until a config counts as hung")
    parser.add_argument("--ncu", action="store_true", help="profile the fastest config")
    arguments = parser.parse_args()
    try:
        subjects = [SUBJECTS[arguments.kernel](arguments.kernel, shape) for shape in arguments.shapes]
        wanted = configs.expand(arguments.grids)
    except ValueError as error:
        parser.error(str(error))

    has_gpu = choose_gpu()
    if not has_gpu:
        print("No GPU: the configs are built, and nothing is run.")
    worker = Worker()
    try:
        for subject in subjects:
            print(subject.label, flush=True)
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                jobs = [pool.submit(configs.build, subject, config, arguments.arch) for config in wanted]
            builds = [job.result() for job in jobs]
            for config, library, remark in builds:
                if library is None or not has_gpu:
                    print(f"  {'built' if library else 'FAILED'} {config or 'defaults'}  {remark}".rstrip())
            if has_gpu:
                compare(worker, subject, builds, arguments)
    except StepError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    finally:
        worker.close()
    return 0


if __name__ == "__main__":
    sys.exit(main())
