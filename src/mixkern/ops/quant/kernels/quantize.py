"""Quantize a group in one launch, after one more for recipes that need each member's amax first."""

import struct
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow
from mixkern._device.codes import as_bits, encode_fp8, widen
from mixkern._device.gpu import gpu_of
from mixkern._device.plans import launch, planned
from mixkern._versions.triton import INTERPRETED
from mixkern.ops.quant.kernels.fp4 import draw_fp4, encode_fp4
from mixkern.ops.quant.kernels.members import (
    Tile,
    find_tile,
    load_values,
    payloads_of,
    scales_of,
    square_scale_of,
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
from mixkern.ops.quant.kernels.tables import Tiling
from mixkern.ops.quant.recipe import ELEMENTS, Recipe


class Format(NamedTuple):
    """The part of a recipe that is compiled into the kernel."""

    scaling: str
    element: str
    square: bool
    power_of_2: bool
    round_up: bool
    signs: int | None
    block: int  # the columns that share a scale
    largest: float  # of the payloads
    largest_exponent: int


def _format_of(recipe: Recipe) -> Format:
    element = ELEMENTS[recipe.element]
    return Format(
        *recipe.format,
        power_of_2=recipe.power_of_2,
        round_up=recipe.round_up,
        signs=recipe.signs,
        block=recipe.block[1],
        largest=element.largest,
        largest_exponent=element.largest_exponent,
    )


def quantize(
    base: Tensor,
    tiling: Tiling,
    recipe: Recipe,
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    scale: Tensor | None,
    seed: Tensor | None,
) -> None:
    if amax is not None and scale is None:
        amax.zero_()
    _launch(base, tiling, recipe, data, scale_inv, amax, scale, seed)


@planned
def _launch(
    base: Tensor,
    tiling: Tiling,
    recipe: Recipe,
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    scale: Tensor | None,
    seed: Tensor | None,
) -> None:
    table, count, tile_count, tiles, aligned, transposed = tiling
    layout = tiles.rows, tiles.columns, aligned, transposed
    if amax is not None and scale is None:
        signs = recipe.signs if recipe.amax_after else None
        launch(
            amax_kernel,
            (tile_count,),
            base,
            table,
            count,
            amax,
            signs,
            torch.finfo(base.dtype).max,
            *layout,
            num_warps=tiles.warps,
            enable_fp_fusion=False,
        )
    launch(
        quantize_kernel,
        (tile_count,),
        base,
        table,
        count,
        data,
        scale_inv,
        amax,
        scale,
        seed,
        *struct.unpack("i", struct.pack("f", abs(recipe.amax_epsilon))),
        _format_of(recipe),
        torch.finfo(base.dtype).max,
        gpu_of(base).fp8 and not INTERPRETED,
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
    SIGNS: tl.constexpr,
    INPUT_MAX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    # Backwards, so that the next pass starts on what is still in L2.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    tile = find_tile(table, count, index, ROWS, COLUMNS, ALIGNED)
    x = load_values(base, tile, ROWS, COLUMNS, ALIGNED, TRANSPOSED, SIGNS is not None)
    if SIGNS is not None:
        x = _hadamard(x, SIGNS, base.dtype.element_ty, INPUT_MAX)
    _raise_amax(amax + tile.member, infinities_to_nan(x))


@triton.jit(
    do_not_specialize=["count", "epsilon_bits"],
    do_not_specialize_on_alignment=["scale_inv", "amax", "scale"],
)
def quantize_kernel(
    base: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    data: tl.tensor,
    scale_inv: tl.tensor,
    amax: tl.tensor,
    scale: tl.tensor,
    seed: tl.tensor,
    epsilon_bits: tl.tensor,
    FORMAT: tl.constexpr,
    INPUT_MAX: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    tile = find_tile(table, count, tl.program_id(0), ROWS, COLUMNS, ALIGNED)
    x = load_values(base, tile, ROWS, COLUMNS, ALIGNED, TRANSPOSED, True)
    if FORMAT.signs is not None:
        x = _hadamard(x, FORMAT.signs, base.dtype.element_ty, INPUT_MAX)
    SCALING: tl.constexpr = FORMAT.scaling
    ELEMENT: tl.constexpr = FORMAT.element
    BLOCK: tl.constexpr = FORMAT.block
    BLOCKS: tl.constexpr = COLUMNS // BLOCK

    if SCALING == "delayed" or SCALING == "current":
        x = infinities_to_nan(x)
        if SCALING == "delayed":
            factor = tl.load(scale + tile.member)
            _raise_amax(amax + tile.member, x)
        else:
            whole = tl.load(amax + tile.member)
            factor, _ = float_scale(whole, epsilon_bits, FORMAT, FLOAT32_MAX)
        codes = encode_fp8(x * factor, ELEMENT, NATIVE)
        if (tile.top | tile.left) == 0:
            tl.store(scale_inv + tile.member, tl.div_rn(1.0, factor))
    elif SCALING == "block" and FORMAT.square:
        x = infinities_to_nan(x)
        largest = max_of_numbers(x, None)
        factor, inverse = float_scale(largest, epsilon_bits, FORMAT, INPUT_MAX)
        codes = encode_fp8(x * factor, ELEMENT, NATIVE)
        tl.store(
            square_scale_of(scale_inv, tile, BLOCK), inverse, (tile.rows > 0) & (tile.columns > 0)
        )
    elif SCALING == "block":
        x = infinities_to_nan(tl.reshape(x, (ROWS, BLOCKS, BLOCK)))
        largest = max_of_numbers(x, 2)
        factor, inverse = float_scale(largest, epsilon_bits, FORMAT, INPUT_MAX)
        codes = encode_fp8(x * factor[:, :, None], ELEMENT, NATIVE)
        _store_scales(scale_inv, tile, inverse, BLOCK)
    else:
        x = tl.reshape(x, (ROWS, BLOCKS, BLOCK))
        largest = max_or_nan(x, 2)
        if FORMAT.square:
            by_tile = tl.reshape(largest, (ROWS // BLOCK, BLOCK, BLOCKS))
            by_tile = tl.broadcast_to(max_or_nan(by_tile, 1)[:, None, :], by_tile.shape)
            largest = tl.reshape(by_tile, (ROWS, BLOCKS))
        if SCALING == "mx":
            factor, byte = mx_scale(largest, FORMAT)
        else:
            factor, byte = nvfp4_scale(largest, tl.load(amax + tile.member))
        finite = is_finite(largest)
        x *= factor[:, :, None]
        if seed is not None:
            codes = tl.where(finite[:, :, None], draw_fp4(x, tl.load(seed), tl.program_id(0)), 0)
        elif ELEMENT == "e2m1":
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
def _hadamard(
    x: tl.tensor, SIGNS: tl.constexpr, dtype: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """Each run of 16 times diag(signs) · H16 / 4, saturated at LIMIT and rounded to `dtype`."""
    ROWS: tl.constexpr = x.shape[0]
    RUNS: tl.constexpr = x.shape[1] // 16
    negated = (tl.full((16,), SIGNS, tl.int32) >> tl.arange(0, 16) & 1) == 1
    # A sixteenth first, so that no sum overflows.
    x = tl.reshape(x, (ROWS, RUNS, 16)) * tl.where(negated, -0.0625, 0.0625)[None, None, :]
    for _ in tl.static_range(4):
        even, odd = tl.split(tl.reshape(x, (ROWS, RUNS, 8, 2)))
        x = tl.permute(tl.join(even + odd, even - odd), (0, 1, 3, 2))
    x = infinities_to_nan(tl.reshape(x, (ROWS, RUNS * 16))) * 4.0
    return widen(narrow(tl.clamp(x, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL), dtype))


@triton.jit
def _raise_amax(amax: tl.tensor, x: tl.tensor) -> None:
    # Magnitudes are ordered as their bits are.
    bits = as_bits(max_of_numbers(x, None))
    tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")


@triton.jit
def _store_scales(scale_inv: tl.tensor, tile: Tile, scales: tl.tensor, BLOCK: tl.constexpr) -> None:
    pointers, mask = scales_of(scale_inv, tile, scales.shape[0], scales.shape[1] * BLOCK, BLOCK)
    tl.store(pointers, scales, mask)
