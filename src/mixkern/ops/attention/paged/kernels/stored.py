"""A cache's keys or values, as the kernels that read and write them take them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.gpu import gpu_of
from mixkern._versions.triton import INTERPRETED


class Stored(NamedTuple):
    """A `Strided` of (pages, page size, heads, dim), with its scale."""

    pointer: Tensor
    scale: tuple[Tensor, int] | tuple[float]  # a pointer and its stride, or a number
    strides: tuple[int, ...]


def stored(pool: Tensor, scale: Tensor | float) -> Stored:
    """An FP8 cache goes as bytes where Triton cannot convert that type."""
    if pool.dtype == torch.float8_e4m3fn and (INTERPRETED or not gpu_of(pool).fp8):
        pool = pool.view(torch.uint8)
    if isinstance(scale, Tensor):
        return Stored(pool, (scale, scale.stride(0) if scale.ndim else 0), pool.stride())
    return Stored(pool, (scale,), pool.stride())


@triton.jit
def scale_of(scale: tl.tuple, head: tl.tensor) -> tl.tensor:
    if len(scale) == 2:
        return tl.load(scale[0] + head * scale[1]).to(tl.float32)
    else:
        return scale[0]
