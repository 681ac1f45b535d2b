"""Loading a tile of an operand in any format, decoded in registers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mixkern._device.arithmetic import narrow
from mixkern._device.codes import NVFP4_UNIT, decode_e8m0, decode_fp4, decode_fp8, widen
from mixkern._versions.triton import INTERPRETED
from mixkern.ops.quant.operands import Operand


class RowPointers(NamedTuple):
    """Some rows of one matrix."""

    data: tl.tensor  # a column of pointers
    stride: tl.tensor
    width: tl.tensor  # in stored elements
    scales: tl.tensor  # a vector of pointers to each row's scales
    live: tl.tensor


class Stored(NamedTuple):
    """An operand as a kernel's argument. Scales that it lacks are never read."""

    pointer: Any
    block_scales: Any
    factors: Any
    # Last, since Triton 3.6 loses a nested tuple's constants if other fields follow or are ones.
    strides: tuple[int, ...]  # the data's; then how many factors a member has


def stored(x: Operand) -> Stored:
    data, scales, factors, _ = x
    scales = data if scales is None else scales
    if factors is None:
        return Stored(data, scales, scales, (*data.stride(), 1))
    return Stored(data, scales, factors, (*data.stride(), factors.shape[-1]))


def across_of(x: Operand) -> int:
    """The number of scales in a row."""
    return 0 if x.scales is None else x.scales.shape[-1]


@triton.jit
def weight_rows(
    w: tl.tuple,
    group: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    across: tl.tensor,
    SCALING: tl.constexpr,
) -> RowPointers:
    group, rows = group.to(tl.int64), rows.to(tl.int64)
    if SCALING == "square":
        scale_rows = group * tl.cdiv(N, 128) + rows // 128
    else:
        scale_rows = group * N + rows
    data = w.pointer + group * w.strides[0] + rows[:, None] * w.strides[1]
    width = K if SCALING == "" else w.strides[1]
    return RowPointers(data, w.strides[2], width, w.block_scales + scale_rows * across, live)


@triton.jit
def row_factors(
    x: tl.tuple,
    group: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    N: tl.tensor,
    FACTOR: tl.constexpr,
) -> tl.tensor:
    """What `load_values` leaves out, for some of a member's N rows."""
    if FACTOR == "":
        return 1.0
    else:
        parts = x.strides[len(x.strides) - 1]
        at = group.to(tl.int64) * parts + rows // (N // parts)
        return as_factors(tl.load(x.factors + at, live, 1.0), FACTOR)


@triton.jit
def as_factors(given: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    if FACTOR == "divisor":
        return 1.0 / widen(given)
    else:
        return widen(given) * (NVFP4_UNIT if FACTOR == "amax" else 1.0)


@triton.jit
def load_stored(rows: RowPointers, first: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    columns = first + tl.arange(0, COLUMNS)[None, :]
    pointers = rows.data + columns.to(tl.int64) * rows.stride
    return tl.load(pointers, rows.live[:, None] & (columns < rows.width), 0)


@triton.jit
def as_fp8(codes: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """For sm_89 and newer."""
    if INTERPRETED:  # its FP8 has no NaN
        return decode_fp8(codes, ELEMENT)
    else:
        return codes.to(tl.float8e4nv if ELEMENT == "e4m3" else tl.float8e5, bitcast=True)


@triton.jit
def fp8_values(codes: tl.tensor, ELEMENT: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    if HAS_FP8:
        return as_fp8(codes, ELEMENT).to(tl.float32)
    else:
        return decode_fp8(codes, ELEMENT)


@triton.jit
def as_scales(given: tl.tensor, SCALING: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    if SCALING == "nvfp4":
        return fp8_values(given, "e4m3", HAS_FP8)
    elif given.dtype == tl.uint8:
        return decode_e8m0(given)
    else:
        return widen(given)


@triton.jit
def load_values(
    rows: RowPointers,
    first: tl.tensor,
    K: tl.tensor,
    COLUMNS: tl.constexpr,
    dtype: tl.constexpr,
    SCALING: tl.constexpr,
    ELEMENT: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tl.tensor:
    """COLUMNS, at most 128, from a multiple of that on; zeros outside the matrix."""
    ROWS: tl.constexpr = rows.live.shape[0]
    if SCALING == "":
        x = load_stored(rows, first, COLUMNS)
        if x.dtype != dtype:
            x = narrow(x.to(tl.float32), dtype)
        return x
    else:
        if ELEMENT == "e2m1" or ELEMENT == "int4":
            pairs = load_stored(rows, tl.multiple_of(first // 2, 16), COLUMNS // 2)
            if ELEMENT == "e2m1":
                x = decode_fp4(pairs)
            else:  # a code of 0 stands for −8
                x = tl.interleave(pairs & 15, pairs >> 4).to(tl.float32) - 8.0
                x = tl.where(first + tl.arange(0, COLUMNS)[None, :] < K, x, 0.0)
        else:
            x = fp8_values(load_stored(rows, first, COLUMNS), ELEMENT, HAS_FP8)
        if SCALING == "block" or SCALING == "square":
            given = tl.load(rows.scales + first // 128, rows.live, 0)
            x *= as_scales(given, SCALING, HAS_FP8)[:, None]
        elif SCALING != "tensor" and SCALING != "rows":
            BLOCK: tl.constexpr = 16 if SCALING == "nvfp4" else 32
            blocks = first // BLOCK + tl.arange(0, COLUMNS // BLOCK)[None, :]
            given = tl.load(
                rows.scales[:, None] + blocks, rows.live[:, None] & (blocks * BLOCK < K), 0
            )
            scales = as_scales(given, SCALING, HAS_FP8)
            spread = tl.broadcast_to(scales[:, :, None], (ROWS, COLUMNS // BLOCK, BLOCK))
            x *= tl.reshape(spread, (ROWS, COLUMNS))
        return narrow(x, dtype)
