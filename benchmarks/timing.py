"""Timers. Each returns the seconds that one call takes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Timer = Callable[[], float]

MAX_INPUT_SETS = 200


def input_sets(make: Callable[[], Any], bytes_per_call: int, device: str) -> list[Any]:
    """Enough to be six times the L2 cache. Tiny inputs stay in it all the same, for every contender."""
    if device == "cpu":
        return [make()]
    wanted = 6 * torch.cuda.get_device_properties().L2_cache_size // bytes_per_call
    return [make() for _ in range(min(max(wanted, 3), MAX_INPUT_SETS))]


def wall_timer(call: Callable[[], object], device: str) -> Timer:
    synchronize = getattr(torch, device).synchronize

    def timer() -> float:
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        return time.perf_counter() - start

    return timer


def graph_timer(call: Callable[..., object], sets: Sequence[Sequence[Any]], device: str) -> Timer:
    """Replays one graph that calls `call` on every set of inputs."""
    if device == "cpu":
        return wall_timer(lambda: call(*sets[0]), device)
    call(*sets[0])
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        outputs = [call(*inputs) for inputs in sets]  # held, so that the outputs rotate too
        graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    replays = 4

    def timer() -> float:
        graph.replay()  # keeps the GPU busy while the timed replays are queued
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / replays / len(outputs)

    return timer


def sample(timers: Mapping[str, Timer], rounds: int) -> dict[str, tuple[float, float]]:
    """Each timer's median and spread. The order turns every round: a warm card is a slower card."""
    names = list(timers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names if turn % 2 else reversed(names):
            samples[name].append(timers[name]())
    quartiles = {
        name: statistics.quantiles(values[1:], method="inclusive") for name, values in samples.items()
    }
    return {name: (median, (high - low) / median) for name, (low, median, high) in quartiles.items()}


def alternate(timers: Mapping[str, Timer], rounds: int) -> tuple[dict[str, float], float]:
    """The medians, and the spread of "ours"."""
    results = sample(timers, rounds)
    return {name: median for name, (median, _) in results.items()}, results["ours"][1]


def alternate_with_copy(
    timers: Mapping[str, Timer], moved_bytes: int, sets: int, device: str
) -> tuple[dict[str, float], float]:
    """As `alternate`, with a "copy" that reads and writes this many bytes in all."""
    blocks = [[torch.randn(moved_bytes // 4, device=device, dtype=torch.bfloat16)] for _ in range(sets)]
    # At some sizes a memcpy is a third slower than a kernel that copies; the faster one counts.
    memcpy, copy = (graph_timer(each, blocks, device) for each in (torch.clone, torch.neg))
    seconds, spread = alternate({**timers, "memcpy": memcpy, "copy": copy}, rounds=8)
    seconds["copy"] = min(seconds["copy"], seconds.pop("memcpy"))
    return seconds, spread
