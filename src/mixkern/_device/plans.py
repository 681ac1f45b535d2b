"""Repeating a launcher's work without running its Python.

Choosing tiles, and Triton's inspection of every argument, take longer than a small call's
kernels. All of it follows from shapes, strides, dtypes and alignment. So when a launcher meets
those a second time, its allocations and launches are recorded as a plan, and later calls only
fill in the addresses.
"""

import functools
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

Launcher = TypeVar("Launcher", bound=Callable[..., Any])

# A plan holds all its scratch buffers at once. Larger calls hide their host time anyway.
MAX_SCRATCH = 64 << 20
ALIGNMENT = 512
_SCALARS = frozenset({type(None), bool, int, float})

_recording: ContextVar["_Recording | None"] = ContextVar("recording", default=None)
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
        tensors: list[Tensor] = []
        signature = _signature(args, tensors)
        if not tensors[0].is_cuda or _recording.get() is not None or _rehearsing.get():
            return launcher(*args)
        entry = _entry(launcher, tensors[0].get_device(), signature)
        if entry.plan is not None:
            return entry.plan(tensors)
        entry.calls += 1
        if entry.calls != 2:
            return launcher(*args)
        recording = _Recording(tensors)
        token = _recording.set(recording)
        try:
            results = launcher(*args)
        finally:
            _recording.reset(token)
        entry.plan = recording.finish(results)
        return results

    return cast(Launcher, call)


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
    if _rehearsing.get():
        kernel.warmup(*args, grid=grid, **options)
        return
    compiled = kernel[grid](*args, **options)
    if (recording := _recording.get()) is not None:
        named = tuple(options[name] for name in kernel.arg_names[len(args) :])
        recording.add_launch(compiled, (*grid, 1, 1)[:3], args + named)


def forget_plans() -> None:
    """Call it after changing anything that launchers read, such as a tile configuration."""
    _entry.cache_clear()


class _Entry:
    calls = 0
    plan: Callable[[list[Tensor]], Any] | None = None


@functools.lru_cache(maxsize=1024)
def _entry(launcher: Callable[..., Any], device: int, signature: tuple[Any, ...]) -> _Entry:
    return _Entry()


def _signature(args: tuple[Any, ...], tensors: list[Tensor]) -> tuple[Any, ...]:
    """What a plan depends on. Adds the tensors among `args` to `tensors`."""
    parts = []
    for arg in args:
        if type(arg) in _SCALARS:  # asking whether something is a Tensor is slow when it is not
            pass
        elif isinstance(arg, tuple):
            arg = _signature(arg, tensors)
        elif isinstance(arg, Tensor):
            tensors.append(arg)
            arg = arg.shape, arg.stride(), arg.dtype, arg.data_ptr() % 16
        parts.append(arg)
    return tuple(parts)


class _Address(NamedTuple):
    value: int

    def data_ptr(self) -> int:
        return self.value


def _descriptor(kind: type, fields: dict[str, Any], address: int) -> Any:
    descriptor: Any = object.__new__(kind)  # its checks passed when it was recorded
    descriptor.__dict__.update(fields, base=_Address(address))
    return descriptor


class _Recording:
    """Writes a plan as Python source. Walking nested arguments at each call would be too slow."""

    def __init__(self, tensors: list[Tensor]) -> None:
        from triton.runtime import driver

        self.inputs = {id(x): i for i, x in enumerate(tensors)}
        # One tensor passed twice could not be told from itself.
        self.possible = len(self.inputs) == len(tensors)
        self.buffers: list[tuple[torch.Size, torch.dtype]] = []
        self.storages: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.constants: dict[str, Any] = {"descriptor": _descriptor, "byte": torch.uint8}
        # Inductor's way to allocate on the current device, which skips the dispatcher.
        self.constants["empty"] = cast(Any, torch._C._dynamo.guards)._empty_strided_cuda
        self.constants["current_stream"] = driver.active.get_current_stream
        self.launches: list[str] = []

    def add_buffer(self, buffer: Tensor) -> None:
        self.storages[buffer.untyped_storage()] = len(self.buffers)
        self.buffers.append((buffer.shape, buffer.dtype))

    def add_launch(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...]) -> None:
        # The Nones stand for Triton's launch hooks, which cost microseconds even when unset.
        rest = kernel.function, kernel.packed_metadata, None, None, None, *args
        arguments = f"*{self._argument(grid)}, stream, {self._argument(rest)[1:-1]}"
        self.launches.append(f"{self._constant(kernel.run)}({arguments})")
        self._constant(kernel)  # Triton unloads a kernel that nothing refers to

    def finish(self, results: Any) -> Callable[[list[Tensor]], Any] | None:
        returned: set[int] = set()
        ending = f"return {self._result(results, returned)}"
        lines, scratch = [f"input{i} = tensors[{i}].data_ptr()" for i in self.inputs.values()], 0
        for i, (shape, dtype) in enumerate(self.buffers):
            if i in returned:
                strides = torch.empty(shape, device="meta").stride()
                lines += [f"result{i} = empty({tuple(shape)}, {strides}, {self._constant(dtype)})"]
                lines += [f"buffer{i} = result{i}.data_ptr()"]
            else:
                lines += [f"buffer{i} = scratch.data_ptr() + {scratch}"]
                scratch += (shape.numel() * dtype.itemsize // ALIGNMENT + 1) * ALIGNMENT
        if not self.possible or scratch > MAX_SCRATCH:
            return None
        lines.append("stream = current_stream(tensors[0].get_device())")
        if scratch:
            lines.insert(0, f"scratch = empty(({scratch},), (1,), byte)")
        exec("\n    ".join(["def plan(tensors):", *lines, *self.launches, ending]), self.constants)
        return cast(Callable[[list[Tensor]], Any], self.constants["plan"])

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = value
        return name

    def _argument(self, arg: Any) -> str:
        if isinstance(arg, Tensor):
            if id(arg) in self.inputs:
                return f"input{self.inputs[id(arg)]}"
            buffer = self.storages.get(arg.untyped_storage())
            self.possible &= buffer is not None
            return f"buffer{buffer} + {arg.storage_offset() * arg.element_size()}"
        if isinstance(arg, tuple):
            return f"({''.join(f'{self._argument(part)}, ' for part in arg)})"
        if type(arg).__name__ == "TensorDescriptor":  # Triton's or Gluon's
            kind, fields = self._constant(type(arg)), self._constant(vars(arg) | {"base": None})
            return f"descriptor({kind}, {fields}, {self._argument(arg.base)})"
        return repr(arg) if type(arg) is int else self._constant(arg)

    def _result(self, result: Any, returned: set[int]) -> str:
        if result is None:
            return "None"
        if isinstance(result, tuple):
            self.possible &= type(result) is tuple
            return f"({''.join(f'{self._result(part, returned)}, ' for part in result)})"
        buffer = self.storages.get(result.untyped_storage(), -1)
        whole = buffer >= 0 and self.buffers[buffer] == (result.shape, result.dtype)
        self.possible &= whole and result.is_contiguous()
        returned.add(buffer)
        return f"result{buffer}"
