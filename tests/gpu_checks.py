"""Checks that every CUDA op must pass, whatever it computes."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.accuracy import as_tuple
from tools import PROJECT_ROOT
from tools.local import load_kernels

on_the_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


def gpu_major():
    """Of the GPU as the build sees it: one made with ARCH=80-ptx takes a Hopper card for an A100."""
    return load_kernels().dispatch.paths.major(torch.device("cuda", 0))


def is_hopper():
    return gpu_major() == 9


def gpu_half():
    """The 16-bit dtype that the decoding kernels take on this GPU, bf16 if they can."""
    return torch.bfloat16 if gpu_major() >= 8 else torch.float16


def make_up_gpus(k, monkeypatch, *cards):
    """`cards` stand for the GPUs' properties, and no path has been chosen on any."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: cards[gpu.index])
    monkeypatch.setattr(k.dispatch.paths, "_chosen", {})
    monkeypatch.setattr(k.dispatch.paths, "_majors", {})


def require_tensor_cores(device, dtype):
    if device == "cuda" and dtype == torch.bfloat16 and gpu_major() < 8:
        pytest.skip("needs tensor cores for bf16")


def assert_same(first, second):
    assert all(torch.equal(a, b) for a, b in zip(as_tuple(first), as_tuple(second), strict=True))


def assert_replays(call, inputs, new_inputs):
    """Captured on a side stream, then replayed on new values. Capture also rules out a host sync."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = call(*inputs)
    for old, new in zip(inputs, new_inputs, strict=True):
        old.copy_(new)
    graph.replay()
    assert_same(captured, call(*new_inputs))


def assert_repeats(call, inputs):
    first = call(*inputs)
    for _ in range(5):  # each run of calls is back to back, and its results fit in memory
        for result in [call(*inputs) for _ in range(50)]:
            assert_same(result, first)


def assert_sanitizer_clean(tool, workload_module):
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None:
        pytest.skip("needs compute-sanitizer")
    command = [sanitizer, f"--tool={tool}", "--kernel-name=kns=3ltx", "--error-exitcode=1"]
    result = subprocess.run(
        [*command, "--report-api-errors=no", sys.executable, "-m", workload_module],
        cwd=PROJECT_ROOT,
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # each tensor gets its own bounds
        capture_output=True,
        text=True,
        timeout=170,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    assert "workload done" in result.stdout
