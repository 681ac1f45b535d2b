"""Reading the rows that a token names by index."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow
from mixkern._device.windows import dense

# The kernel arguments that `naming` fills. A new length or offset must not compile anew.
LENGTHS = ["index_stride", "count", "runs", "length"]
POINTERS = ["indices", "ranges"]


def naming(
    indices: Tensor | None, ranges: Tensor | None, length: int
) -> tuple[Tensor | None, int, int, Tensor | None, int, int]:
    """The kernel arguments (indices, index_stride, count, ranges, runs, length)."""
    runs = 0 if ranges is None else ranges.shape[1]
    if indices is None:
        return None, 0, 0, dense(ranges), runs, length
    indices = indices if indices.stride(1) == 1 else indices.contiguous()
    return indices, indices.stride(0), indices.shape[1], dense(ranges), runs, length


@triton.jit
def indexed_rows(named: tl.tuple, token: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The token's indices at these slots, as int32. A skipped one is negative."""
    return checked_rows(load_indices(named, token, slot), named)


@triton.jit
def load_indices(named: tl.tuple, token: tl.tensor, slot: tl.tensor) -> tl.tensor:
    indices, index_stride, count, _, _, _ = named
    if indices is None:
        return (slot * 0 - 1).to(tl.int32)
    else:
        return tl.load(indices + token * index_stride + slot, slot < count, -1)


@triton.jit
def checked_rows(indices: tl.tensor, named: tl.tuple) -> tl.tensor:
    return tl.where((indices >= 0) & (indices < named[5]), indices, -1).to(tl.int32)


@triton.jit
def load_columns(
    rows: tl.tensor, stride: int, valid: tl.tensor, first: int,
    WIDTH: tl.constexpr, END: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """WIDTH columns from `first`, a multiple of WIDTH. Invalid rows and columns past END are 0."""
    column = first + tl.arange(0, WIDTH)[None, :]
    inside = first < END if END % WIDTH == 0 else column < END
    return tl.load(rows[:, None] + column.to(tl.int64) * stride, valid[:, None] & inside, 0.0)


@triton.jit
def store_columns(
    rows: tl.tensor, x: tl.tensor, valid: tl.tensor, first: int, END: tl.constexpr
) -> None:
    column = first + tl.arange(0, x.shape[1])[None, :]
    x = narrow(x, rows.dtype.element_ty)
    tl.store(rows[:, None] + column, x, valid[:, None] & (column < END))
