"""Scaling a gradient in place, at no cost if the factor is 1, which only the device knows."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.plans import launch

BLOCK = 4096


@triton.jit
def rescale_kernel(X: tl.tensor, Factor: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    factor = tl.load(Factor)
    if factor != 1.0:
        for block in range(
            tl.program_id(0), tl.cdiv(tl.cast(size, tl.int64), BLOCK), tl.num_programs(0)
        ):
            offsets = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            x = tl.load(X + offsets, offsets < size).to(tl.float32)
            tl.store(X + offsets, narrow(x * factor, X.dtype.element_ty), offsets < size)


def rescale(x: Tensor, factor: Tensor) -> None:
    """x is contiguous."""
    if programs := min(cdiv(x.numel(), BLOCK), 8 * gpu_of(x).multiprocessors):
        launch(rescale_kernel, (programs,), x, factor, x.numel(), BLOCK, num_warps=8)
