"""How kernels address tensors: a pointer travels with its strides."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow
from mixkern._versions.triton import INTERPRETED


class Strided(NamedTuple):
    pointer: Tensor
    strides: tuple[int, ...]


def strided(x: Tensor | None) -> Any:
    return None if x is None else Strided(x, x.stride())


@triton.jit
def at(x: tl.tuple, index: tl.tuple) -> tl.tensor:
    """Pointers to x[index], whose entries broadcast. Offsets have 64 bits."""
    # Scalars apart from tiles, so that a loop over a scalar keeps the tile's offsets.
    pointer, offsets = x.pointer, 0
    for axis in tl.static_range(len(index)):
        offset = tl.cast(index[axis], tl.int64) * x.strides[axis]
        if len(offset.shape) == 0:
            pointer += offset
        else:
            offsets += offset
    return pointer + offsets


@triton.jit
def _boolean(mask: tl.tensor) -> tl.tensor:
    return mask != 0 if INTERPRETED else mask  # it broadcasts a scalar condition as integers


@triton.jit
def load(x: tl.tuple, index: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """x[index], and 0 outside the mask."""
    return tl.load(at(x, index), _boolean(mask), 0.0)


@triton.jit
def read(x: tl.tuple, index: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """`load`, in float32."""
    return load(x, index, mask).to(tl.float32)


@triton.jit
def write(x: tl.tuple, index: tl.tuple, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(at(x, index), narrow(value, x.pointer.dtype.element_ty), _boolean(mask))


@triton.jit
def prefetch(x: tl.tuple, index: tl.tuple) -> None:
    """Start fetching into L1 now. ptxas would move a load down to its first use."""
    PTX: tl.constexpr = "prefetch.global.L1 [$1]; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(PTX, "=r,l", [at(x, index)], tl.int32, False, 1)
