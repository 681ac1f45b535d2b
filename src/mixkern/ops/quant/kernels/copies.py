"""Quantize a block of 128 × 128 into a rowwise and a transposed copy, from one read.

A program holds its block as four tiles: tile i has rows i, i + 4, i + 8 and so on. A thread then
has four neighbours of a column, and packs their codes into a word. Words, unlike bytes, are cheap
to transpose.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow
from mixkern._device.codes import as_bits, as_float, encode_e4m3_words, encode_fp8, widen
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.plans import launch, planned
from mixkern._versions.triton import INTERPRETED
from mixkern.ops.quant import recipe
from mixkern.ops.quant.kernels import configs
from mixkern.ops.quant.kernels.scales import infinities_to_nan, is_finite, max_of_numbers
from mixkern.ops.quant.recipe import SQUARES, Recipe

BLOCK = tl.constexpr(recipe.BLOCK)
REGISTERS = 128  # so that one program loads while another encodes
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@planned
def write(
    x: Tensor,
    dtype: torch.dtype,
    recipes: tuple[Recipe, Recipe],
    rowwise: tuple[Tensor, Tensor] | None,
    columnwise: tuple[Tensor, Tensor] | None,
    fingerprints: Tensor | None = None,
) -> None:
    M, K = x.shape[-2:]
    members, member_stride = (len(x), x.stride(0)) if x.ndim == 3 else (1, 0)
    aligned = x.stride(-1) == 1 and x.stride(-2) % 16 == K % 16 == x.data_ptr() % 16 == 0
    launch(
        copies_kernel,
        (members * cdiv(M, BLOCK.value) * cdiv(K, BLOCK.value),),
        x,
        *(rowwise or (None, None)),
        *(columnwise or (None, None)),
        fingerprints,
        member_stride,
        *x.stride()[-2:],
        M,
        K,
        _DTYPES[dtype],
        recipes[0].square,
        recipes[1].square,
        recipes[0].power_of_2,
        torch.finfo(dtype).max,
        gpu_of(x).fp8 and not INTERPRETED,
        num_warps=configs.choose("quantize", SQUARES, aligned, False).warps,
        maxnreg=REGISTERS,
    )


@triton.jit(do_not_specialize=["M"])
def copies_kernel(
    X: tl.tensor,
    Rowwise: tl.tensor,
    RowwiseScales: tl.tensor,
    Columnwise: tl.tensor,
    ColumnwiseScales: tl.tensor,
    Fingerprints: tl.tensor,
    member_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    DTYPE: tl.constexpr,
    SQUARE_ROWWISE: tl.constexpr,
    SQUARE_COLUMNWISE: tl.constexpr,
    POWER_OF_2: tl.constexpr,
    LARGEST: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    down, across = tl.cdiv(M, BLOCK), tl.cdiv(K, BLOCK)
    member = (block // (down * across)).to(tl.int64)
    row_block, column_block = (block // across % down).to(tl.int64), block % across
    fourths = 4 * tl.arange(0, BLOCK // 4)
    rows = row_block * BLOCK + fourths[:, None]
    columns = column_block * BLOCK + tl.arange(0, BLOCK)[None, :]

    X += member * member_stride + columns.to(tl.int64) * column_stride
    given: tl.tuple = ()
    for i in tl.static_range(4):
        given += (tl.load(X + (rows + i) * row_stride, (rows + i < M) & (columns < K), 0.0),)
    if Fingerprints is not None:
        # Every warp reads it before the sum's barrier, and so before it is overwritten.
        known = tl.load(Fingerprints + block)
        fingerprint = _fingerprint(given, fourths)
        if fingerprint == known:
            return
    x: tl.tuple = ()
    for i in tl.static_range(4):
        tile = given[i] if given[i].dtype == DTYPE else narrow(widen(given[i]), DTYPE)
        x += (infinities_to_nan(widen(tile)),)
    largest = _larger(_larger(x[0], x[1]), _larger(x[2], x[3]))
    if (Rowwise is not None and SQUARE_ROWWISE) or (Columnwise is not None and SQUARE_COLUMNWISE):
        square_factor, square_scale = _scales(max_of_numbers(largest, None), POWER_OF_2, LARGEST)

    if Rowwise is not None:
        if SQUARE_ROWWISE:
            tl.store(RowwiseScales + block, square_scale)
        for i in tl.static_range(4):
            row, live = member * M + rows + i, rows + i < M
            if SQUARE_ROWWISE:
                factor = square_factor
            else:
                factor, scale = _scales(max_of_numbers(x[i], 1)[:, None], POWER_OF_2, LARGEST)
                tl.store(
                    RowwiseScales + (member * across + column_block) * M + rows + i, scale, live
                )
            codes = encode_fp8(x[i] * factor, "e4m3", NATIVE)
            tl.store(Rowwise + row * K + columns, codes, live & (columns < K))

    if Columnwise is not None:
        column = member * K + columns
        if SQUARE_COLUMNWISE:
            by_column = square_factor
            at = (member * across + column_block) * down + row_block
            tl.store(ColumnwiseScales + at, square_scale)
        else:
            by_column, scales = _scales(max_of_numbers(largest, 0)[None, :], POWER_OF_2, LARGEST)
            tl.store(
                ColumnwiseScales + (member * down + row_block) * K + columns, scales, columns < K
            )
        scaled = (x[0] * by_column, x[1] * by_column, x[2] * by_column, x[3] * by_column)
        places = (column * down + row_block) * (BLOCK // 4) + tl.arange(0, BLOCK // 4)[:, None]
        Words = Columnwise.to(tl.pointer_type(tl.uint32))
        tl.store(Words + places, encode_e4m3_words(scaled, NATIVE), columns < K)

    if Fingerprints is not None:
        tl.store(Fingerprints + block, fingerprint)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The larger magnitude that is not NaN."""
    if INTERPRETED:  # its maximum may pass a NaN on
        a, b = tl.where(a == a, a, 0.0), tl.where(b == b, b, 0.0)
    return tl.maximum(tl.abs(a), tl.abs(b))


@triton.jit
def _scales(
    amax: tl.tensor, POWER_OF_2: tl.constexpr, LARGEST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`float_scale` for E4M3. Powers of two need no division."""
    if POWER_OF_2:  # 448 is 1.75 · 2⁸
        field = tl.maximum(((as_bits(amax) + 0x1FFFFF) >> 23) - 8, 0)
        field = tl.where(amax == 0, 127, field)
        return as_float((254 - field) << 23), as_float(tl.maximum(field << 23, 0x400000))
    else:
        scale = tl.div_rn(448.0, tl.where(amax == 0, 448.0, amax))
        scale = tl.where(is_finite(scale), scale, LARGEST)
        return scale, tl.div_rn(1.0, scale)


@triton.jit
def _fingerprint(tiles: tl.tuple, fourths: tl.tensor) -> tl.tensor:
    """A sum of the block's bits, each times odd keys of its row and column. It is never zero."""
    BITS: tl.constexpr = tl.uint32 if tiles[0].dtype == tl.float32 else tl.uint16
    across = _keys(tl.arange(0, BLOCK) + BLOCK)[None, :]
    sums = tl.zeros(tiles[0].shape, tl.uint64)
    for i in tl.static_range(4):
        sums += tiles[i].to(BITS, bitcast=True).to(tl.uint64) * _keys(fourths + i)[:, None]
    total = tl.sum(sums * across).to(tl.int64, bitcast=True)
    return tl.where(total == 0, 1, total)


@triton.jit
def _keys(places: tl.tensor) -> tl.tensor:
    """Odd numbers of 32 bits that look random."""
    key = (places + 1).to(tl.uint32) * 0x61C88647
    key = (key ^ key >> 15) * 0x2C1B3C6D
    key = (key ^ key >> 13) * 0x297A2D39
    return (key ^ key >> 16 | 1).to(tl.uint64)
