"""Compile the kernels that a call would launch, for a GPU that this machine need not have.

with compiling_for(90) as builds:
    mixkern.ssd(*cpu_tensors, backend="triton")  # returns unwritten buffers
print(*builds, sep="\\n")
"""

import contextlib
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import CompiledKernel

from mixkern._core import backends
from mixkern._device import gpu, plans
from tests.mock_cuda import cuda
from tests.ptxas_fault import loses_a_swizzle, mixes_swizzles
from tests.replays import checking_replays

MOCKED = not torch.cuda.is_available()  # the mock cannot stand beside a real driver

# A100, RTX 4090, H100 and B200.
GPUS = {
    80: gpu.Gpu(80, 108, 166912),
    89: gpu.Gpu(89, 128, 101376),
    90: gpu.Gpu(90, 132, 232448),
    100: gpu.Gpu(100, 148, 232448),
}


class Build(NamedTuple):
    name: str
    kernel: CompiledKernel

    @property
    def shared_bytes(self):
        return self.kernel.metadata.shared

    @property
    def miscompiled(self):
        return mixes_swizzles(self.kernel.asm["ptx"]) and loses_a_swizzle(self._dump("-sass"))

    @property
    def buries_a_barrier(self):
        """Whether one lies far from the others, under a tile that a context switch would spoil."""
        # Outside Gluon the barriers are the compiler's own, as on sm_100, and so is their lifetime.
        if not self.kernel.src.fn.is_gluon() or "mbarrier.init" not in self.kernel.asm["ptx"]:
            return False
        found = re.findall(r"SYNCS.EXCH.64 URZ, \[UR\d+\+(0x\w+)\]", self._dump("-sass"))
        offsets = [int(offset, 16) for offset in found] or [0]
        return max(offsets) - min(offsets) > 4096

    def _dump(self, what):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(self.kernel.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, what, cubin.name]
            return subprocess.check_output(command, text=True)

    def __str__(self):
        usage = self._dump("-res-usage")
        registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
        return (
            f"{self.name}: {registers} registers, {stack} B spilled, {self.shared_bytes} B shared"
        )


class _AbsentDriver(NamedTuple):
    capability: int
    launcher_cls = CudaLauncher

    @property
    def utils(self):
        return cuda().utils

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton caches per device, so each target poses as its own.

    def get_current_stream(self, device):
        return cuda().stream if MOCKED else 0

    def get_active_torch_device(self):
        return torch.device("cpu")


@contextlib.contextmanager
def pretending(capability):
    """Inside, a launch compiles its kernel, adds it to the yielded list and runs nothing."""
    builds = []
    run = triton.JITFunction.run

    def build(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        builds.append(Build(f"{function.fn.__module__}.{function.fn.__name__}", kernel))
        if MOCKED and not warmup:
            cuda().load(kernel)
            run(function, *args, warmup=False, **kwargs)
        return kernel

    triton.runtime.driver.set_active(_AbsentDriver(capability))
    with (
        mock.patch.object(triton.JITFunction, "run", build),
        mock.patch.object(backends, "missing_kernels", return_value=None),
        mock.patch.object(gpu, "_describe", return_value=GPUS[capability]),
    ):
        yield builds


@contextlib.contextmanager
def compiling_for(capability):
    """`pretending`, and check each planned launcher's replay while its kernels are at hand."""
    replays = checking_replays() if MOCKED else contextlib.nullcontext()
    with pretending(capability) as builds, replays, mock.patch.object(plans, "_unplanned", _plain):
        yield builds


def _plain():
    return lambda kernel, grid, args, options, _: kernel[grid](*args, **options)
