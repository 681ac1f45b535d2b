"""Loading the attention kernels' queries, keys and values, and casting them for the MMA."""

import triton
import triton.language as tl

from mixkern._device.arithmetic import narrow
from mixkern._device.codes import as_bits, as_float, decode_fp8


@triton.jit
def column(x: tl.tensor) -> tl.tensor:
    return tl.expand_dims(x, -1)


@triton.jit
def load_rows(
    Rows: tl.tensor, stride: tl.tensor, present: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, PADDED)
    at = column(Rows) + columns.to(tl.int64) * stride
    return tl.load(at, column(present) & (columns < SIZE), 0.0)


@triton.jit
def as_operand(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if x.dtype == dtype:
        return x
    elif x.dtype == tl.uint8:  # FP8, on a GPU that has no such type
        return narrow(decode_fp8(x, "e4m3"), dtype)
    elif x.dtype.is_fp8():
        return x.to(dtype)
    else:
        return narrow(x.to(tl.float32), dtype)


@triton.jit
def as_float16(q: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row over a power of two that brings it into float16's range, and those powers."""
    wide = q.to(tl.float32)
    exponent = as_bits(tl.max(tl.abs(wide), -1, keep_dims=True)) >> 23 & 255
    power = tl.maximum(exponent - 14, 1)
    return (wide * as_float(254 - power << 23)).to(tl.float16), as_float(power << 23)


@triton.jit
def page_ids(Table: tl.tensor, keys: tl.tensor, stop: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    return tl.load(Table + keys.to(tl.uint32) // PAGE, keys < stop, -1)
