"""Loading a tile of an operand in any format, decoded in registers."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow
from mixkern._device.codes import NVFP4_UNIT, decode_e8m0, decode_fp4, decode_fp8
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.plans import allocate, launch
from mixkern._versions.triton import INTERPRETED
from mixkern.ops.moe.inputs import Operand
from mixkern.ops.moe.kernels.configs import Format
from mixkern.ops.moe.kernels.groups import blocks_before, find_tile, group_lanes, most_row_tiles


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
    member_scales: Any
    strides: tuple[int, ...]  # last: Triton 3.6 loses a nested tuple's constants if tensors follow


def stored(x: Operand) -> Stored:
    scales = x.data if x.scales is None else x.scales
    return Stored(x.data, scales, scales if x.amax is None else x.amax, x.data.stride())


def format_of(x: Operand) -> Format:
    if x.recipe is None:
        return Format()
    if x.recipe.per_tensor:
        return Format("tensor", x.recipe.element)
    scaling, element, square = x.recipe.format
    return Format("square" if square and scaling == "block" else scaling, element)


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
    """`across` is the number of scales in a row."""
    group, rows = group.to(tl.int64), rows.to(tl.int64)
    if SCALING == "square":
        scale_rows = group * tl.cdiv(N, 128) + rows // 128
    else:
        scale_rows = group * N + rows
    data = w.pointer + group * w.strides[0] + rows[:, None] * w.strides[1]
    width = K if SCALING == "" else w.strides[1]
    return RowPointers(data, w.strides[2], width, w.block_scales + scale_rows * across, live)


@triton.jit
def member_scale(
    x: tl.tuple, group: tl.tensor, live: tl.tensor, SCALING: tl.constexpr
) -> tl.tensor:
    """What `load_values` leaves out."""
    if SCALING == "tensor":
        return tl.load(x.member_scales + group, live, 0.0)
    elif SCALING == "nvfp4":
        return tl.load(x.member_scales + group, live, 0.0) * NVFP4_UNIT
    else:
        return 1.0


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
def _fp8_values(codes: tl.tensor, ELEMENT: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    if HAS_FP8:
        return as_fp8(codes, ELEMENT).to(tl.float32)
    else:
        return decode_fp8(codes, ELEMENT)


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
        if ELEMENT == "e2m1":
            x = decode_fp4(load_stored(rows, tl.multiple_of(first // 2, 16), COLUMNS // 2))
        else:
            x = _fp8_values(load_stored(rows, first, COLUMNS), ELEMENT, HAS_FP8)
        if SCALING == "block" or SCALING == "square":
            x *= tl.load(rows.scales + first // 128, rows.live, 0.0)[:, None]
        elif SCALING != "tensor":
            BLOCK: tl.constexpr = 32 if SCALING == "mx" else 16
            blocks = first // BLOCK + tl.arange(0, COLUMNS // BLOCK)[None, :]
            codes = tl.load(
                rows.scales[:, None] + blocks, rows.live[:, None] & (blocks * BLOCK < K), 0
            )
            scales = decode_e8m0(codes) if SCALING == "mx" else _fp8_values(codes, "e4m3", HAS_FP8)
            spread = tl.broadcast_to(scales[:, :, None], (ROWS, COLUMNS // BLOCK, BLOCK))
            x *= tl.reshape(spread, (ROWS, COLUMNS))
        return narrow(x, dtype)


def decode_rows(x: Operand, sizes: Tensor, dtype: torch.dtype) -> Tensor:
    assert x.scales is not None
    M, K, E = len(x.data), x.columns, len(sizes)
    out = allocate(x.data, M, K, dtype=dtype)
    launch(
        decode_rows_kernel,
        (most_row_tiles(M, E, 32) * cdiv(K, 128),),
        stored(x),
        out,
        sizes.contiguous(),
        E,
        M,
        K,
        x.data.shape[1],
        x.scales.shape[1],
        *format_of(x),
        gpu_of(out).fp8,
        group_lanes(E),
    )
    return out


@triton.jit(do_not_specialize=["E", "M", "across"])
def decode_rows_kernel(
    x: tl.tuple,
    Out: tl.tensor,
    Sizes: tl.tensor,
    E: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    row_bytes: tl.tensor,
    across: tl.tensor,
    SCALING: tl.constexpr,
    ELEMENT: tl.constexpr,
    HAS_FP8: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    tile = find_tile(Sizes, E, M, tl.cdiv(K, 128), 32, tl.arange(0, LANES))
    if tile.group >= E:
        return
    rows = (tile.row + tl.arange(0, 32)).to(tl.int64)
    scale_rows = rows
    if SCALING == "square":
        scale_rows = (
            blocks_before(Sizes, tile.group, E, M, tl.arange(0, LANES)) + (rows - tile.start) // 128
        )
    data = x.pointer + rows[:, None] * row_bytes
    source = RowPointers(data, 1, row_bytes, x.block_scales + scale_rows * across, rows < tile.stop)
    first = tile.column_tile * 128
    values = load_values(source, first, K, 128, tl.float32, SCALING, ELEMENT, HAS_FP8)
    values *= member_scale(x, tile.group, True, SCALING)
    columns = first + tl.arange(0, 128)[None, :]
    mask = source.live[:, None] & (columns < K)
    tl.store(Out + rows[:, None] * K + columns, narrow(values, Out.dtype.element_ty), mask)


def shuffled(x: Tensor) -> Tensor:
    """x as bfloat16, with column 8q + 4h + j of each run of 32 moved to 8j + 2q + h."""
    M, K = x.shape
    out = allocate(x, M, K, dtype=torch.bfloat16)
    launch(shuffle_kernel, (M * cdiv(K, 1024),), x, x.stride(), out, K)
    return out


@triton.jit
def shuffle_kernel(X: tl.tensor, strides: tl.tuple, Out: tl.tensor, K: tl.tensor) -> None:
    row = (tl.program_id(0) // tl.cdiv(K, 1024)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(K, 1024) * 1024 + tl.arange(0, 1024)
    x = tl.load(X + row * strides[0] + columns.to(tl.int64) * strides[1], columns < K)
    x = tl.reshape(tl.permute(tl.reshape(x, (32, 4, 2, 4)), (0, 3, 1, 2)), (1024,))
    tl.store(Out + row * K + columns, x.to(tl.bfloat16), columns < K)
