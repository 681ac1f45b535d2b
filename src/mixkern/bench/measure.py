"""The time and the memory of one call."""

import itertools
import os
import statistics
import time

import torch

from mixkern._versions.torch import cpu_allocations
from mixkern.bench.case import Call, Setup

WALL_CALLS = 200
CPU_CALLS = range(3, 51)
CPU_SECONDS = 0.2


def milliseconds(
    call: Call, setup: Setup, wall: bool, graph: bool = False, brief: bool = False
) -> float:
    share = 0.2 if brief else 1
    if not setup.gpu:
        return _cpu_time(call, share * CPU_SECONDS)
    if wall:
        call()
        return statistics.median(_wall_time(call) for _ in range(3))
    from triton.testing import do_bench, do_bench_cudagraph

    if graph:
        return float(do_bench_cudagraph(call, rep=20 * share, return_mode="median"))
    # A shorter warm-up would end before short calls are replayed.
    return float(do_bench(call, warmup=25, rep=100 * share, return_mode="median"))


def fastest(call: Call, setup: Setup, calls: int) -> float:
    wait, times = torch.get_device_module(setup.device).synchronize, []
    for _ in range(calls):
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def _wall_time(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(WALL_CALLS):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / WALL_CALLS


def _cpu_time(call: Call, seconds: float) -> float:
    times: list[float] = []
    while len(times) < CPU_CALLS[0] or (len(times) < CPU_CALLS[-1] and sum(times) < seconds):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def peak_bytes(call: Call, setup: Setup) -> int:
    """The most tensor memory that the call holds at once, its results included."""
    if setup.gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop to stderr
    return max(itertools.accumulate(cpu_allocations(call), initial=0))
