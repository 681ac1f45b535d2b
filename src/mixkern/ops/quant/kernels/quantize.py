"""Quantize a group in one launch, after one more for recipes that need each member's amax first."""

import struct
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._core.gpu import gpu_of
from mixkern._core.jit import INTERPRETED
from mixkern.ops.quant.kernels import configs
from mixkern.ops.quant.kernels.codes import as_bits, encode_fp4, encode_fp8, widen
from mixkern.ops.quant.kernels.members import (
    Tile,
    find_tile,
    load_values,
    payloads_of,
    plan,
    scales_of,
    square_scale_of,
    values_of,
)
from mixkern.ops.quant.kernels.scales import (
    FLOAT32_MAX,
    float_scale,
    infinities_to_nan,
    is_finite,
    max_of_numbers,
    max_or_nan,
    mx_scale,
    nvfp4_scale,
)
from mixkern.ops.quant.recipe import ELEMENTS, Recipe


def quantize(
    tensors: Sequence[Tensor],
    recipe: Recipe,
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    scale: Tensor | None,
    compiled: bool,
) -> None:
    base = tensors[0]
    start = base.data_ptr()
    places = tuple([(x.data_ptr() - start, x.shape, x.stride()) for x in tensors])
    table, tile_count, tiles, aligned = plan(base, places, recipe, configs.quantize_tiles, compiled)
    layout = tiles.rows, tiles.columns, aligned
    if amax is not None and scale is None:
        amax.zero_()
        amax_kernel[(tile_count,)](base, table, len(tensors), amax, *layout, num_warps=tiles.warps)
    element = ELEMENTS[recipe.element]
    quantize_kernel[(tile_count,)](
        base,
        table,
        len(tensors),
        data,
        scale_inv,
        amax,
        scale,
        *struct.unpack("i", struct.pack("f", abs(recipe.amax_epsilon))),
        *recipe.format,
        recipe.power_of_2,
        recipe.round_up,
        recipe.block[1],
        element.largest,
        element.largest_exponent,
        torch.finfo(base.dtype).max,
        gpu_of(base).capability >= 89 and not INTERPRETED,
        *layout,
        num_warps=tiles.warps,
        enable_fp_fusion=False,  # the formats round after every product
    )


@triton.jit(do_not_specialize=["count"])
def amax_kernel(
    base: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    amax: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    # Backwards, so that the next pass starts on what is still in L2.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    tile = find_tile(table, count, index, ROWS, COLUMNS, ALIGNED)
    # Plain loads: here it does not matter which values a thread gets.
    pointers, mask = values_of(base, tile, ROWS, tl.arange(0, COLUMNS), ALIGNED)
    _raise_amax(amax + tile.member, infinities_to_nan(widen(tl.load(pointers, mask, 0))))


@triton.jit(do_not_specialize=["count", "epsilon_bits"], do_not_specialize_on_alignment=["scale"])
def quantize_kernel(
    base: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    data: tl.tensor,
    scale_inv: tl.tensor,
    amax: tl.tensor,
    scale: tl.tensor,
    epsilon_bits: tl.tensor,
    SCALING: tl.constexpr,
    ELEMENT: tl.constexpr,
    SQUARE: tl.constexpr,
    POWER_OF_2: tl.constexpr,
    ROUND_UP: tl.constexpr,
    BLOCK: tl.constexpr,
    LARGEST: tl.constexpr,
    EXPONENT: tl.constexpr,
    INPUT_MAX: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    tile = find_tile(table, count, tl.program_id(0), ROWS, COLUMNS, ALIGNED)
    x = load_values(base, tile, ROWS, COLUMNS, ALIGNED)
    BLOCKS: tl.constexpr = COLUMNS // BLOCK

    if SCALING == "delayed" or SCALING == "current":
        x = infinities_to_nan(x)
        if SCALING == "delayed":
            factor = tl.load(scale + tile.member)
            _raise_amax(amax + tile.member, x)
        else:
            whole = tl.load(amax + tile.member)
            factor, _ = float_scale(whole, epsilon_bits, POWER_OF_2, LARGEST, FLOAT32_MAX)
        codes = encode_fp8(x * factor, ELEMENT, NATIVE)
        if (tile.top | tile.left) == 0:
            tl.store(scale_inv + tile.member, tl.div_rn(1.0, factor))
    elif SCALING == "block" and SQUARE:
        x = infinities_to_nan(x)
        largest = max_of_numbers(x, None)
        factor, inverse = float_scale(largest, epsilon_bits, POWER_OF_2, LARGEST, INPUT_MAX)
        codes = encode_fp8(x * factor, ELEMENT, NATIVE)
        tl.store(square_scale_of(scale_inv, tile, BLOCK), inverse, tile.rows > 0)
    elif SCALING == "block":
        x = infinities_to_nan(tl.reshape(x, (ROWS, BLOCKS, BLOCK)))
        largest = max_of_numbers(x, 2)
        factor, inverse = float_scale(largest, epsilon_bits, POWER_OF_2, LARGEST, INPUT_MAX)
        codes = encode_fp8(x * factor[:, :, None], ELEMENT, NATIVE)
        _store_scales(scale_inv, tile, inverse, BLOCK)
    else:
        x = tl.reshape(x, (ROWS, BLOCKS, BLOCK))
        largest = max_or_nan(x, 2)
        if SQUARE:
            by_tile = tl.reshape(largest, (ROWS // BLOCK, BLOCK, BLOCKS))
            by_tile = tl.broadcast_to(max_or_nan(by_tile, 1)[:, None, :], by_tile.shape)
            largest = tl.reshape(by_tile, (ROWS, BLOCKS))
        if SCALING == "mx":
            factor, byte = mx_scale(largest, ROUND_UP, LARGEST, EXPONENT)
        else:
            factor, byte = nvfp4_scale(largest, tl.load(amax + tile.member), NATIVE)
        finite = is_finite(largest)
        x *= factor[:, :, None]
        if ELEMENT == "e2m1":
            codes = tl.where(finite[:, :, None], encode_fp4(x), 0)
        else:
            codes = encode_fp8(tl.where(finite[:, :, None], x, 0.0), ELEMENT, NATIVE)
        _store_scales(
            scale_inv, tile, tl.where(finite, byte, 255 if SCALING == "mx" else 127), BLOCK
        )

    PER_BYTE: tl.constexpr = 2 if ELEMENT == "e2m1" else 1
    pointers, mask = payloads_of(data, tile, ROWS, COLUMNS, PER_BYTE, ALIGNED)
    tl.store(pointers, tl.reshape(codes, (ROWS, COLUMNS // PER_BYTE)), mask)


@triton.jit
def _raise_amax(amax: tl.tensor, x: tl.tensor) -> None:
    # Magnitudes are ordered as their bits are.
    bits = as_bits(max_of_numbers(x, None))
    tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")


@triton.jit
def _store_scales(scale_inv: tl.tensor, tile: Tile, scales: tl.tensor, BLOCK: tl.constexpr) -> None:
    pointers, mask = scales_of(scale_inv, tile, scales.shape[0], scales.shape[1] * BLOCK, BLOCK)
    tl.store(pointers, scales, mask)
