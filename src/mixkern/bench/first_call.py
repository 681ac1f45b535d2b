"""Timing a case's first call, as someone meets it who has just installed mixkern."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch

from mixkern.bench.case import Setup
from mixkern.bench.cases import choose
from mixkern.bench.run import describe


class FirstCall(NamedTuple):
    case: str
    seconds: float | None = None
    failure: str | None = None

    @property
    def ok(self) -> bool:
        return self.failure is None


def time_first_call(name: str, setup: Setup) -> FirstCall:
    """Run the case once in a fresh process, with an empty Triton cache."""
    fresh = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, fresh) as process:
        try:
            return process.submit(_in_fresh_process, name, setup, cache).result()
        except Exception as error:
            return FirstCall(name, failure=describe(error))


def _in_fresh_process(name: str, setup: Setup, cache: str) -> FirstCall:
    os.environ["TRITON_CACHE_DIR"] = cache
    wait = torch.get_device_module(setup.device).synchronize
    work = choose([name])[0].prepare(setup)
    call = work.timed(work.call)
    wait()
    start = time.perf_counter()
    call()
    wait()
    return FirstCall(name, time.perf_counter() - start)
