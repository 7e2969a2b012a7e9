"""Chooses the device, the dtype and the build, and measures time and memory there."""

import argparse
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType

import torch

from tools import PROJECT_ROOT, local
from tools.build.manifest import read_manifest

from .options import UsageError, summary

GIB = 2**30


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        return f"{torch.cuda.get_device_name(self.device) if self.on_gpu else 'CPU'}, {self.dtype_name}"

    def clock(self) -> float:
        """Seconds, read once the device has finished its work."""
        if self.on_gpu:
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def median_seconds(self, work: Callable[[], object], repeats: int) -> float:
        """Of `repeats` calls, after one to warm up."""
        work()
        durations = []
        for _ in range(repeats):
            start = self.clock()
            work()
            durations.append(self.clock() - start)
        return statistics.median(durations)

    def reset_peak_memory(self) -> None:
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)

    def peak_memory(self) -> str:
        if self.on_gpu:
            return f"{torch.cuda.max_memory_allocated(self.device) / GIB:.2f} GiB allocated on the GPU"
        return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB:.2f} GiB of RAM"


def _choose_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = ("cuda:0" if name == "cuda" else name).partition(":")
    if kind != "cuda" or not index.isdecimal():
        raise UsageError("--device", f"must be cpu, cuda or cuda:N, got {name}")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index) >= gpus:
        raise UsageError("--device", f"there is no {name}: PyTorch sees {gpus} GPU(s)")
    torch.cuda.set_device(int(index))
    return torch.device("cuda", int(index))


def choose_runtime(args: argparse.Namespace) -> Runtime:
    device = _choose_device(args.device)
    default = args.cpu_dtype
    if device.type == "cuda":
        # torch.cuda.is_bf16_supported() also counts slow emulation.
        default = "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    return Runtime(device, getattr(torch, args.dtype or default))


def load_kernels(repo_id: str | None) -> ModuleType:
    """The package through `get_kernel`: the local build, or the one published as `repo_id`."""
    from kernels import get_kernel

    try:
        if repo_id is None:
            return local.load_kernels()
        return get_kernel(repo_id, version=read_manifest(PROJECT_ROOT).version, trust_remote_code=True)
    except Exception as error:  # the classes differ between releases of kernels and huggingface_hub
        source = repo_id or "its default, the local build"
        raise UsageError("--kernels-repo", f"cannot load {source}: {summary(error)}") from error


@contextmanager
def advice_if_out_of_memory(argument: str, advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UsageError(argument, f"the GPU ran out of memory: {advice}") from error


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def show(label: str, value: object) -> None:
    print(f"{label:<12} {value}", flush=True)


def show_setup(runtime: Runtime, args: argparse.Namespace) -> None:
    show("Device", runtime)
    kernels = f"optimized, from {args.kernels_repo or 'the local build'}" if args.patch else "stock"
    show("Kernels", f"{kernels}, with torch.compile" if args.compile else kernels)
    if args.compile and not args.warmup_iterations:
        show("Note", "with no warm-up, the times include compilation")
