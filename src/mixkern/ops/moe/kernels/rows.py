"""Getting a product's rows ready: decoding quantized ones, and reordering their columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.plans import allocate, launch
from mixkern.ops.moe.kernels.groups import blocks_before, find_tile, group_lanes, most_row_tiles
from mixkern.ops.quant.kernels.values import (
    RowPointers,
    across_of,
    load_values,
    row_factors,
    stored,
)
from mixkern.ops.quant.operands import Operand


def decode_rows(x: Operand, sizes: Tensor, dtype: torch.dtype) -> Tensor:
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
        across_of(x),
        *x.format,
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
    FACTOR: tl.constexpr,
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
    values *= row_factors(x, tile.group, 0, True, 1, FACTOR)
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
