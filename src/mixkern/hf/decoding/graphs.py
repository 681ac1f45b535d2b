"""Capturing CUDA graphs beside other threads, and leaving CUDA usable if that fails."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from mixkern._core.backends import missing_kernels
from mixkern._versions.torch import stop_allocating_to, without_collection
from mixkern.hf.refusals import Obstacle

# One capture runs at a time. Drawing tokens waits for it too, since it swaps the generator's state.
CAPTURING = threading.RLock()
_IDLE_SHARE = 64  # between calls, a model's graphs keep at most this part of the GPU's memory
_SMALL_SCRATCH = 256 << 20

_capturers: weakref.WeakValueDictionary[Any, "Capturer"] = weakref.WeakValueDictionary()
_failed: list[torch.cuda.CUDAGraph] = []  # PyTorch's allocators may still point to these


class Graph(NamedTuple):
    replay: Callable[[], Any]
    nbytes: int = 0  # of its scratch, unless that is small and shared


class Capturer:
    """For the graphs that replay on one stream. They never overlap, so they share their scratch."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.idle_bytes = torch.cuda.get_device_properties(device).total_memory // _IDLE_SHARE
        self.was_large = False
        self._renew()

    def _renew(self) -> None:
        """A new pool needs a new stream, since cuBLAS keeps each stream's workspace in the pool."""
        # Another thread's work on this stream would be captured, and few ask for this priority.
        self.stream = torch.cuda.Stream(self.device, priority=-1)
        self.latest: torch.cuda.CUDAGraph | None = None  # it keeps the pool for the next graph
        self.nbytes = 0

    def capture(self, run: Callable[[], None]) -> Graph:
        """`run` has to leave its results in tensors that exist already. None of it runs now."""
        with CAPTURING, torch.cuda.device(self.device), without_collection():
            if not self.was_large:
                with contextlib.suppress(torch.OutOfMemoryError):
                    return self._capture(run)
            torch.cuda.empty_cache()  # during a capture the allocator frees nothing
            return self._capture(run)

    def _capture(self, run: Callable[[], None]) -> Graph:
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(self.device)
        pool = torch.cuda.graph_pool_handle() if self.latest is None else self.latest.pool()
        # `torch.cuda.graph` would wait for the GPU and empty the allocator's cache.
        with torch.cuda.stream(self.stream):
            with _spare_generator(self.device):
                graph.capture_begin(pool=pool, capture_error_mode="relaxed")
            try:
                run()
            finally:
                self._end(graph, pool)
        nbytes = self.nbytes = self.nbytes + torch.cuda.memory_reserved(self.device) - before
        self.was_large = nbytes > _SMALL_SCRATCH
        if self.was_large:  # such a pool is to go with its graphs
            self._renew()
        return Graph(graph.replay, nbytes * self.was_large)

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except Exception:
            _failed.append(graph)
            stop_allocating_to(self.device, pool)
            with contextlib.suppress(RuntimeError):  # CUDA may report the error once more
                torch.zeros(1, device=self.device).add_(1)
            self._renew()
            raise
        self.latest = graph


def capturer_for(device: torch.device) -> Capturer:
    """That of the current stream."""
    if device.type != "cuda":
        raise Obstacle("the model is not on a CUDA GPU")
    if reason := missing_kernels(device):
        raise Obstacle(reason)
    if torch.cuda.is_current_stream_capturing():
        raise Obstacle("a graph is being captured already")
    key = device, torch.cuda.current_stream(device).cuda_stream
    with CAPTURING:
        if (found := _capturers.get(key)) is None:
            found = _capturers[key] = Capturer(device)
    return found


@contextlib.contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """A capture locks the generator's state against other threads, and for good if it fails."""
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)
