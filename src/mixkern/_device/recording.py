"""Turning one run of a launcher into a plan.

A plan is written as Python source, since walking nested arguments at each call would be too slow.
Triton is imported only when a kernel is launched: the torch backend shares some launchers.
"""

import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from mixkern._versions.torch import current_stream, empty_strided_cuda

Plan = Callable[[list[Tensor]], Any]  # from a launcher's tensors to its results

# A plan holds all its scratch buffers at once. Past this, it may only if the launcher did too.
MAX_SCRATCH = 64 << 20
ALIGNMENT = 512


class Recording:
    def __init__(self, tensors: list[Tensor]) -> None:
        self.device = tensors[0].get_device()
        self.inputs = {id(x): i for i, x in enumerate(tensors)}
        # One tensor passed twice could not be told from itself.
        self.possible = len(self.inputs) == len(tensors)
        self.buffers: list[tuple[torch.Size, torch.dtype]] = []
        self.storages: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.constants: dict[str, Any] = {
            "empty": empty_strided_cuda,
            "current_stream": current_stream,
            "byte": torch.uint8,
        }
        self.launches: list[str] = []
        self.frees = False  # whether a buffer was freed before a later one was allocated

    def add_buffer(self, buffer: Tensor) -> None:
        self.frees |= len(self.storages) < len(self.buffers)
        self.storages[buffer.untyped_storage()] = len(self.buffers)
        self.buffers.append((buffer.shape, buffer.dtype))

    def add_launch(
        self,
        kernel: Any,
        compiled: Any,
        grid: tuple[int, ...],
        args: tuple[Any, ...],
        options: dict[str, Any],
    ) -> None:
        from mixkern._versions.triton import REPLAYABLE, direct_launch

        if not REPLAYABLE:
            self.possible = False
            return
        run, rest = direct_launch(kernel, compiled, args, options)
        arguments = f"{self._arguments((*grid, 1, 1)[:3])}stream, {self._arguments(rest)}"
        self.launches.append(f"{self._constant(run)}({arguments})")
        self._constant(compiled)  # Triton unloads a kernel that nothing refers to

    def finish(self, results: Any) -> Plan | None:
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
        if not self.possible or (scratch > MAX_SCRATCH and self.frees):
            return None
        lines.append(f"stream = current_stream({self.device})")
        if scratch:
            lines.insert(0, f"scratch = empty(({scratch},), (1,), byte)")
        exec("\n    ".join(["def plan(tensors):", *lines, *self.launches, ending]), self.constants)
        return cast(Plan, self.constants["plan"])

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = value
        return name

    def _arguments(self, args: tuple[Any, ...]) -> str:
        return "".join(f"{self._argument(arg)}, " for arg in args)

    def _argument(self, arg: Any) -> str:
        from mixkern._versions.triton import DESCRIPTORS, movable

        if isinstance(arg, Tensor):
            if id(arg) in self.inputs:
                return f"input{self.inputs[id(arg)]}"
            if not arg.numel():
                return "0"  # as its `data_ptr` is
            buffer = self.storages.get(arg.untyped_storage())
            self.possible &= buffer is not None
            return f"buffer{buffer} + {arg.storage_offset() * arg.element_size()}"
        if isinstance(arg, tuple):
            return f"({self._arguments(arg)})"
        if isinstance(arg, DESCRIPTORS):
            return f"{self._constant(movable(arg))}({self._argument(arg.base)})"
        self.possible &= not hasattr(arg, "data_ptr")  # a wrapper would keep this call's address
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
