"""Dequantize a group in one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow
from mixkern._device.codes import NVFP4_UNIT, decode_e8m0, decode_fp4, decode_fp8
from mixkern._device.plans import launch
from mixkern.ops.quant.kernels import tables
from mixkern.ops.quant.kernels.members import (
    find_tile,
    payloads_of,
    scales_of,
    square_scale_of,
    values_of,
)
from mixkern.ops.quant.kernels.scales import is_finite
from mixkern.ops.quant.recipe import Recipe, Shape


def dequantize(
    out: Tensor,
    shapes: Sequence[Shape],
    recipe: Recipe,
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    compiled: bool,
) -> None:
    tiling = tables.tile_output(out, shapes, recipe, compiled)
    launch(
        dequantize_kernel,
        (tiling.tile_count,),
        out,
        tiling.table,
        tiling.members,
        data,
        scale_inv,
        amax,
        *recipe.format,
        recipe.block[1],
        torch.finfo(out.dtype).max,
        tiling.tiles.rows,
        tiling.tiles.columns,
        tiling.aligned,
        num_warps=tiling.tiles.warps,
    )


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["scale_inv", "amax"])
def dequantize_kernel(
    out: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    data: tl.tensor,
    scale_inv: tl.tensor,
    amax: tl.tensor,
    SCALING: tl.constexpr,
    ELEMENT: tl.constexpr,
    SQUARE: tl.constexpr,
    BLOCK: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    tile = find_tile(table, count, tl.program_id(0), ROWS, COLUMNS, ALIGNED)
    pointers, mask = payloads_of(data, tile, ROWS, COLUMNS, 2 if ELEMENT == "e2m1" else 1, ALIGNED)
    codes = tl.load(pointers, mask)
    if ELEMENT == "e2m1":
        payload = decode_fp4(codes)
    else:
        payload = decode_fp8(codes, ELEMENT)

    if SCALING == "delayed" or SCALING == "current":
        x = payload * tl.load(scale_inv + tile.member)
    elif SCALING == "block" and SQUARE:
        x = payload * tl.load(square_scale_of(scale_inv, tile, BLOCK), tile.rows > 0)
    else:
        pointers, mask = scales_of(scale_inv, tile, ROWS, COLUMNS, BLOCK)
        scales = tl.load(pointers, mask)
        if SCALING == "mx":
            scales = decode_e8m0(scales)
        elif SCALING == "nvfp4":
            scales, whole = decode_fp8(scales, "e4m3"), tl.load(amax + tile.member)
            product = scales * whole
            reordered = scales * (whole * NVFP4_UNIT)
            scales = tl.where(is_finite(tl.abs(product)), product * NVFP4_UNIT, reordered)
        x = tl.reshape(payload, (ROWS, COLUMNS // BLOCK, BLOCK)) * scales[:, :, None]
        x = tl.reshape(x, (ROWS, COLUMNS))

    saturated = tl.clamp(x, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    if ELEMENT == "e5m2":  # the one format with infinities of its own
        saturated = tl.where(is_finite(tl.abs(payload)), saturated, x)
    pointers, mask = values_of(out, tile, ROWS, tl.arange(0, COLUMNS), ALIGNED)
    tl.store(pointers, narrow(saturated, out.dtype.element_ty), mask)
