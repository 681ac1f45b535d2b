"""Triton's real launcher on top of a mock of the CUDA driver, which records what it is given.

The mock takes the real driver's name, so it serves only on a machine that has none.
"""

import contextlib
import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver

from mixkern._device import recording


class Launch(NamedTuple):
    kernel: triton.compiler.CompiledKernel
    geometry: tuple[int, ...]  # grid, block and shared bytes
    stream: int
    parameters: list[bytes]


class _Config(ctypes.Structure):
    _fields_ = (("geometry", ctypes.c_uint * 7), ("stream", ctypes.c_uint64))


_OnLaunch = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(_Config), ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p)
)


class Cuda:
    def __init__(self):
        self.stream = 0
        self.launches = []
        self.allocations = []  # those of plans
        self._kernels = {}
        self._folder = tempfile.TemporaryDirectory()
        self._callback = _OnLaunch(self._on_launch)
        path, source = f"{self._folder.name}/libcuda.so.1", Path(__file__).with_suffix(".c")
        flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{driver.include_dirs[0]}"
        subprocess.run(["cc", *flags, source, "-o", path], check=True)
        hook = ctypes.c_void_p.in_dll(ctypes.CDLL(path), "on_launch")
        hook.value = ctypes.cast(self._callback, ctypes.c_void_p).value
        triton.knobs.nvidia.libcuda_path = self._folder.name
        self.utils = driver.CudaUtils()

    def load(self, kernel):
        """Call it before a kernel's launch: only its PTX says how large the parameters are."""
        kernel._init_handles()
        entry = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1]
        declared = re.findall(r"\.param .*?\.[bsuf](\d+) .*?(?:\[(\d+)\])?,?$", entry, re.MULTILINE)
        assert len(declared) == entry.count(".param")
        sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
        self._kernels[kernel.function] = kernel, sizes

    def _on_launch(self, config, function, parameters):
        kernel, sizes = self._kernels[function]
        values = [ctypes.string_at(parameters[i], size) for i, size in enumerate(sizes)]
        self.launches.append(Launch(kernel, tuple(config[0].geometry), config[0].stream, values))

    def _empty(self, shape, strides, dtype):
        self.allocations.append(torch.empty_strided(shape, strides, dtype=dtype))
        return self.allocations[-1]

    @contextlib.contextmanager
    def planning(self):
        """Inside, plans take CPU tensors for a GPU's."""
        with (
            mock.patch.object(torch.Tensor, "get_device", lambda x: 0),
            mock.patch.object(recording, "current_stream", lambda device: self.stream),
            mock.patch.object(recording, "empty_strided_cuda", self._empty),
        ):
            yield

    def watch(self, call, *args):
        """Call on a new stream. Returns the results and the launches."""
        self.stream += 16
        self.launches, self.allocations = [], []
        results = call(*args)
        assert all(launch.stream == self.stream for launch in self.launches)
        return results, self.launches


cuda = functools.cache(Cuda)
