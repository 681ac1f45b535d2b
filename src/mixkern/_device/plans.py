"""Repeating a launcher's work without running its Python.

Choosing tiles, and Triton's inspection of every argument, take longer than a small call's
kernels. All of it follows from shapes, strides, dtypes and alignment. So when a launcher meets
those a second time, its allocations and launches are recorded as a plan, and later calls only
fill in the addresses. Plans live in the host cache, and are off when it is.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from mixkern._core.cache import entry
from mixkern._core.tracing import SCALARS, active
from mixkern._device.recording import Plan, Recording

Launcher = TypeVar("Launcher", bound=Callable[..., Any])

_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)
_rehearsing = ContextVar("rehearsing", default=False)


def planned(launcher: Launcher) -> Launcher:
    """Replay `launcher` from plans, where that is possible.

    It takes tensors, hashable values and tuples of those, and depends on nothing else. Its only
    effects come from `allocate` and `launch`, and it returns None, a tensor or a tuple of those.
    A call that launches on, or returns, any other tensor than its arguments themselves and what
    it allocated is not planned.
    """

    @functools.wraps(launcher)
    def call(*args: Any) -> Any:
        if (trace := active.get()) is not None:
            function, given = trace.unseen(as_step, args)
            return trace.step(function, given, {})
        tensors: list[Tensor] = []
        signature = _signature(args, tensors)
        device = tensors[0].get_device()
        if device < 0 or _recording.get() is not None or _rehearsing.get():
            return launcher(*args)
        known = entry(launcher, device, signature)
        if known.value is not None:
            return known.value(tensors)
        known.calls += 1
        if known.calls != 2:
            return launcher(*args)
        results, known.value = _record(launcher, args, tensors)
        return results

    def as_step(args: tuple[Any, ...]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        tensors: list[Tensor] = []
        signature = _signature(args, tensors)
        plan = entry(launcher, tensors[0].get_device(), signature).value
        return (call, args) if plan is None else (plan, (tensors,))

    return cast(Launcher, call)


def _record(
    launcher: Callable[..., Any], args: tuple[Any, ...], tensors: list[Tensor]
) -> tuple[Any, Plan | None]:
    recording = Recording(tensors)
    token = _recording.set(recording)
    try:
        results = launcher(*args)
    finally:
        _recording.reset(token)
    return results, recording.finish(results)


def rehearsed(launcher: Launcher) -> Launcher:
    """Before `launcher` first runs, walk through it once to compile all its kernels side by side.

    That walk launches nothing, so only `launch` may read or write what `launcher` allocates.
    """
    pending = True

    def rehearse(*args: Any) -> None:
        from triton import AsyncCompileMode

        _rehearsing.set(True)
        # A kernel that does not compile raises again in the real run.
        with ThreadPoolExecutor() as threads, AsyncCompileMode(threads, ignore_errors=True):
            launcher(*args)

    @functools.wraps(launcher)
    def call(*args: Any) -> Any:
        nonlocal pending
        if pending:
            pending = False
            tensors: list[Tensor] = []
            _signature(args, tensors)
            if tensors[0].is_cuda:
                Context().run(rehearse, *args)
        return launcher(*args)

    return cast(Launcher, call)


def allocate(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, for a planned launcher."""
    buffer = like.new_empty(shape, dtype=dtype)
    if (recording := _recording.get()) is not None:
        recording.add_buffer(buffer)
    return buffer


def allocate_like(x: Tensor | None) -> Any:
    """Contiguous room for x's gradient, or None."""
    return None if x is None else allocate(x, *x.shape)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """`kernel[grid](*args, **options)`, for a planned launcher."""
    if (trace := active.get()) is not None:  # a program repeats only planned launchers
        trace.possible = False
    options.setdefault("enable_fp_fusion", True)  # after 3.9, Triton's own default is False
    if _rehearsing.get():
        kernel.warmup(*args, grid=grid, **options)
    elif (recording := _recording.get()) is not None:
        recording.add_launch(kernel, kernel[grid](*args, **options), grid, args, options)
    else:
        _unplanned()(kernel, grid, args, options, entry)


@functools.cache  # this module loads no Triton, and an import statement takes a microsecond
def _unplanned() -> Callable[..., None]:
    from mixkern._versions.triton import launch_by_variant

    return launch_by_variant


def _signature(args: tuple[Any, ...], tensors: list[Tensor]) -> tuple[Any, ...]:
    """What a plan depends on. Adds the tensors among `args` to `tensors`."""
    parts = []
    for arg in args:
        if type(arg) in SCALARS:  # asking whether something is a Tensor is slow when it is not
            pass
        elif isinstance(arg, tuple):
            arg = _signature(arg, tensors)
        elif isinstance(arg, Tensor):
            tensors.append(arg)
            arg = arg.shape, arg.stride(), arg.dtype, arg.data_ptr() % 16
        parts.append(arg)
    return tuple(parts)
