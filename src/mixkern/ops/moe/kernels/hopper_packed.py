"""Many bfloat16 rows times FP8 or 4-bit weights on Hopper, in Gluon.

The tiles are those of `hopper_product`, but the weights are the MMA's left operand, so that they
go from the decoding registers straight into it. Each warpgroup has 64 columns of both halves and
all 128 rows, and decodes the next part while the last one is multiplied.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from mixkern._device.arithmetic import relu
from mixkern._device.gpu import Gpu
from mixkern._device.hopper import Ring, describe, make_barriers, mma_layout, place, release
from mixkern._device.plans import launch
from mixkern._versions.triton import (
    copy_to_shared,
    reinterpret,
    sync_partition,
    tma_load,
    tma_store,
)
from mixkern.ops.moe.kernels.activations import Epilogue, gated, in_halves, marked
from mixkern.ops.moe.kernels.configs import PACKED_TILES, Tiles
from mixkern.ops.moe.kernels.hopper_codes import NVFP4_SHIFT, code_pairs, scale_pairs, scaled
from mixkern.ops.moe.kernels.hopper_product import FAR, HALF, up_to_any_stop
from mixkern.ops.moe.kernels.hopper_tiles import (
    COLUMNS,
    PIECE,
    ROWS,
    Place,
    Work,
    as_blocks,
    first_place,
    halves,
    locate,
    matrices,
    next_place,
    store_piece,
)
from mixkern.ops.quant.kernels.values import as_fp8, as_scales, row_factors, stored
from mixkern.ops.quant.operands import BLOCK_COLUMNS, Operand

DEPTH, STAGES = gl.constexpr(PACKED_TILES.depth), gl.constexpr(PACKED_TILES.stages)
STRIP = gl.constexpr(64)  # how deep one product is
MX_SHIFT = gl.constexpr(63)  # so that scales may lie anywhere from 2^-62 to 2^64


def multiply(
    x: Tensor,
    tokens: Tensor | None,
    w: Operand,
    sizes: Tensor,
    epilogue: Epilogue,
    activation: str,
    tiles: Tiles,
    gpu: Gpu,
) -> None:
    (E, N, row_bytes), (bias, out, kept, limit) = w.data.shape, epilogue
    x = (
        x
        if x.dtype == torch.bfloat16
        else x.to(torch.bfloat16, memory_format=torch.contiguous_format)
    )
    block, (member, row, _) = (1, 1, HALF.value, tiles.depth // w.format.per_byte), w.data.stride()
    # With gates in alternate rows, the second axis tells them from their ups.
    ways = 2 if activation == "gpt_oss" else 1
    launch(
        hopper_packed_kernel,
        (gpu.multiprocessors,),
        describe(x, (tiles.rows, STRIP.value)) if tokens is None else (x, x.stride(0), tokens),
        describe(w.data, block, (E, ways, N // ways, row_bytes), (member, row, ways * row, 1)),
        stored(w),
        bias,
        up_to_any_stop(out, 1),
        None if kept is None else up_to_any_stop(kept, 2 if in_halves(activation) else 1),
        *(sizes, E, len(out), N, limit, w.columns, BLOCK_COLUMNS.get(w.format.scaling, 0)),
        *(*w.format, activation, tokens is not None),
        num_warps=tiles.warps,
        maxnreg=tiles.registers,
    )


class Buffers(NamedTuple):
    ring: Ring  # of the weights; its barriers stand for the others too
    xs: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor  # of 4-bit codes


@gluon.jit
def _first(
    column_tile: gl.tensor, half: gl.tensor, N: gl.tensor, ACTIVATION: gl.constexpr
) -> gl.tensor:
    """The column that a half of a tile starts at."""
    if in_halves(ACTIVATION):
        return column_tile * HALF + half * (N // 2)
    else:
        return column_tile * COLUMNS + half * (1 if ACTIVATION == "gpt_oss" else HALF)


@gluon.jit
def _columns(
    first: gl.tensor, places: gl.tensor, N: gl.tensor, ACTIVATION: gl.constexpr
) -> gl.tensor:
    """Past the end the last column repeats."""
    return gl.minimum(first + places * (2 if ACTIVATION == "gpt_oss" else 1), N - 1)


@gluon.jit
def load(
    X: gl.tensor,
    W: tma.tensor_descriptor,
    Scales: gl.tensor,
    buffers: Buffers,
    work: Work,
    N: gl.tensor,
    K: gl.constexpr,
    BLOCK: gl.constexpr,
    SCALING: gl.constexpr,
    ACTIVATION: gl.constexpr,
    GATHER: gl.constexpr,
) -> None:
    ring, xs, scales = buffers
    BYTES: gl.constexpr = W.block_shape[3]
    NIBBLES: gl.constexpr = BYTES < DEPTH
    ws = as_blocks(ring.tiles, W, 2 * STAGES)
    step = 0
    spot = first_place(work)
    while spot.group <= work.E:
        row_tile, column_tile = locate(work, spot)
        row, real = spot.start + row_tile * ROWS, spot.group < work.E
        if GATHER:
            FOR_X: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
            rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, FOR_X))
            tokens = gl.load(X[2] + gl.minimum(rows, spot.stop - 1)).to(gl.int64)
            within = gl.arange(0, STRIP, gl.SliceLayout(0, FOR_X))[None, :]
            pointers = X[0] + tokens[:, None] * X[1] + within
        if NIBBLES:
            BLOCKS: gl.constexpr = DEPTH // BLOCK
            ACROSS: gl.constexpr = K // BLOCK
            FOR_SCALES: gl.constexpr = gl.BlockedLayout(
                [1, 4], [128 // BLOCKS, BLOCKS // 4], [4, 1], [1, 0]
            )
            places = gl.arange(0, COLUMNS, gl.SliceLayout(1, FOR_SCALES))
            first = _first(column_tile, places // HALF, N, ACTIVATION)
            columns = _columns(first, places % HALF, N, ACTIVATION)
            blocks = gl.arange(0, BLOCKS, gl.SliceLayout(0, FOR_SCALES))[None, :]
            Own = Scales + (spot.group.to(gl.int64) * N + columns)[:, None] * ACROSS + blocks
        for i in range(gl.where(real, (K + DEPTH - 1) // DEPTH, 0)):
            if NIBBLES:
                given = gl.load(Own + i * BLOCKS, i * BLOCKS + blocks < ACROSS, 0)
            slot, phase = place(ring, step)
            mbarrier.wait(ring.drained.index(slot), phase ^ 1)
            filled = ring.filled.index(slot)
            mbarrier.expect(filled, COLUMNS * BYTES + (0 if GATHER else 2 * ROWS * DEPTH))
            for half in gl.static_range(2):
                if ACTIVATION == "gpt_oss":
                    at = (half, column_tile * HALF)
                else:
                    at = (0, _first(column_tile, half, N, ACTIVATION))
                tma_load(W, (spot.group,) + at + (i * BYTES,), filled, ws.index(2 * slot + half))
            for strip in gl.static_range(2):
                start, into = i * DEPTH + strip * STRIP, xs.index(2 * slot + strip)
                if GATHER:
                    copy_to_shared(into, pointers + start, start + within < K)
                else:
                    tma_load(X, [row, start], filled, into)
            if GATHER:
                async_copy.mbarrier_arrive(filled, increment_count=False)
            if NIBBLES:
                scales.index(slot).store(scale_pairs(given, MX_SHIFT, SCALING))
                sync_partition()
                mbarrier.arrive(filled)
            step += 1
        spot = next_place(work, spot)
    if GATHER:
        async_copy.commit_group()
        async_copy.wait_group(0)


@gluon.jit
def _twice(pairs: gl.tensor, LEFT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(
        gl.join(pairs, pairs).reshape([PIECE, STRIP]), LEFT, assert_trivial=True
    )


@gluon.jit
def _decode_nibbles(
    codes: gl.tensor, scales: gl.tensor, LEFT: gl.constexpr, ELEMENT: gl.constexpr
) -> gl.tensor:
    """A byte is one of the operand's pairs, so each thread reads only its own."""
    BLOCKS: gl.constexpr = scales.shape[1]
    by_byte = gl.zeros([PIECE, STRIP], gl.uint32, LEFT).reshape([PIECE, STRIP // 2, 2]).split()[0]
    pairs = code_pairs(codes.load(by_byte.type.layout).to(gl.uint32) * 0x1001, ELEMENT)
    by_block = by_byte.reshape([PIECE, BLOCKS, STRIP // 2 // BLOCKS])
    by_block += scales.load(gl.SliceLayout(2, by_block.type.layout))[:, :, None]
    return scaled(_twice(pairs, LEFT), _twice(by_block.reshape(pairs.shape), LEFT), ELEMENT)


@gluon.jit
def _decode(
    buffers: Buffers,
    slot: gl.tensor,
    by_row: gl.tensor,
    QUARTER: gl.constexpr,
    PART: gl.constexpr,
    ELEMENT: gl.constexpr,
) -> gl.tensor:
    """One strip of a quarter of the step's columns. `by_row` has FP8's scales, if any."""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, mma_layout(ROWS), 2)
    tiles = buffers.ring.tiles
    BYTES: gl.constexpr = tiles.shape[2]
    quarters = reinterpret(tiles, gl.uint8, [4 * STAGES, PIECE, BYTES], tiles.layout)
    codes = quarters.index(4 * slot + QUARTER).slice(PART * BYTES // 2, BYTES // 2, dim=1)
    if BYTES < DEPTH:
        BLOCKS: gl.constexpr = buffers.scales.shape[2]
        scales = buffers.scales.index(slot).slice(QUARTER * PIECE, PIECE)
        return _decode_nibbles(
            codes, scales.slice(PART * BLOCKS // 2, BLOCKS // 2, dim=1), LEFT, ELEMENT
        )
    else:
        values = as_fp8(codes.load(LEFT), ELEMENT).to(gl.float32)
        if by_row is not None:
            values *= gl.convert_layout(by_row, gl.SliceLayout(1, LEFT), assert_trivial=True)[
                :, None
            ]
        return values.to(gl.bfloat16)


@gluon.jit
def _sums(
    buffers: Buffers,
    step: gl.tensor,
    steps: gl.tensor,
    Scales: gl.tuple,
    ME: gl.constexpr,
    ELEMENT: gl.constexpr,
) -> gl.tuple:
    """Both halves' products, as (columns, rows). `Scales` points at each one's FP8 scales."""
    ring = buffers.ring
    low = gl.zeros([PIECE, ROWS], gl.float32, mma_layout(ROWS))
    high = gl.zeros([PIECE, ROWS], gl.float32, mma_layout(ROWS))
    if Scales is not None:
        given = gl.load(Scales[0], steps > 0), gl.load(Scales[1], steps > 0)
    for i in range(steps):
        if Scales is None:
            of_low, of_high = None, None
        else:
            of_low, of_high = as_scales(given[0], "", True), as_scales(given[1], "", True)
            ahead = gl.minimum(i + 1, steps - 1)
            given = gl.load(Scales[0] + ahead), gl.load(Scales[1] + ahead)
        slot, phase = place(ring, step + i)
        mbarrier.wait(ring.filled.index(slot), phase)
        near = buffers.xs.index(2 * slot).permute((1, 0))
        far = buffers.xs.index(2 * slot + 1).permute((1, 0))
        # A product's operand has to outlive it, so each wait names that too.
        a = _decode(buffers, slot, of_low, ME, 0, ELEMENT)
        first = hopper.warpgroup_mma(a, near, low, is_async=True)
        b = _decode(buffers, slot, of_high, 2 + ME, 0, ELEMENT)
        second = hopper.warpgroup_mma(b, near, high, is_async=True)
        low, a = hopper.warpgroup_mma_wait(1, deps=(first, a))
        a = _decode(buffers, slot, of_low, ME, 1, ELEMENT)
        first = hopper.warpgroup_mma(a, far, low, is_async=True)
        high, b = hopper.warpgroup_mma_wait(1, deps=(second, b))
        b = _decode(buffers, slot, of_high, 2 + ME, 1, ELEMENT)
        second = hopper.warpgroup_mma(b, far, high, is_async=True)
        low, high, a, b = hopper.warpgroup_mma_wait(0, deps=(first, second, a, b))
        release(ring, step + i)
    return low, high


@gluon.jit
def _store(Out: tma.tensor_descriptor, at: gl.tuple, x: gl.tensor, staging: gl.tensor) -> None:
    """Store (64 columns, 128 rows) at a stop, a part, a row and a column."""
    stop, part, row, column = at
    far, pieces = gl.to_tensor(FAR), halves(x.to(Out.dtype))
    for i in gl.static_range(2):
        where = (far, stop, part, far - stop + row + i * PIECE, column)
        store_piece(Out, where, pieces[i].permute((1, 0)), staging, i)


@gluon.jit
def _store_in_turns(
    Out: tma.tensor_descriptor, at: gl.tuple, gate: gl.tensor, up: gl.tensor, staging: gl.tensor
) -> None:
    """Like `_store`, with the columns of the two in turns. Each run of rows fills both buffers."""
    stop, part, row, column = at
    far, gates, ups = gl.to_tensor(FAR), halves(gate.to(Out.dtype)), halves(up.to(Out.dtype))
    both = reinterpret(staging, Out.dtype, [PIECE, 2 * PIECE], staging.layout)
    for i in gl.static_range(2):
        tma.store_wait(0)
        sync_partition()
        both.store(gl.join(gates[i].permute((1, 0)), ups[i].permute((1, 0))).reshape(both.shape))
        hopper.fence_async_shared()
        sync_partition()
        for j in gl.static_range(2):
            where = (far, stop, part, far - stop + row + i * PIECE, column + j * PIECE)
            tma_store(Out, where, as_blocks(staging, Out, 2).index(j))


@gluon.jit
def _finish(
    sums: gl.tuple,
    results: gl.tuple,
    staging: gl.tensor,
    stop: gl.tensor,
    row: gl.tensor,
    column_tile: gl.tensor,
    ME: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    Out, Kept, limit = results
    if in_halves(ACTIVATION) or ACTIVATION == "gpt_oss":
        unit = column_tile * HALF + ME * PIECE
        if Kept is not None:
            gate, up = marked(sums[0], -float("inf"), limit), marked(sums[1], -limit, limit)
            if ACTIVATION == "gpt_oss":
                _store_in_turns(Kept, (stop, 0, row, 2 * unit), gate, up, staging)
            else:
                _store(Kept, (stop, 0, row, unit), gate, staging)
                _store(Kept, (stop, 1, row, unit), up, staging)
        _store(Out, (stop, 0, row, unit), gated(sums[0], sums[1], limit, ACTIVATION), staging)
    else:
        for half in gl.static_range(2):
            x, at = sums[half], (stop, 0, row, column_tile * COLUMNS + half * HALF + ME * PIECE)
            if Kept is not None:
                _store(Kept, at, x, staging)
            _store(Out, at, x if ACTIVATION == "" else relu(x) * relu(x), staging)


@gluon.jit
def _own_columns(
    column_tile: gl.tensor, N: gl.tensor, ME: gl.constexpr, ACTIVATION: gl.constexpr
) -> gl.tuple:
    places = ME * PIECE + gl.arange(0, PIECE, gl.SliceLayout(1, mma_layout(ROWS)))
    low = _columns(_first(column_tile, 0, N, ACTIVATION), places, N, ACTIVATION)
    return low, _columns(_first(column_tile, 1, N, ACTIVATION), places, N, ACTIVATION)


@gluon.jit
def _fp8_scales(
    Scales: gl.tensor,
    spot: Place,
    columns: gl.tensor,
    N: gl.tensor,
    K: gl.constexpr,
    SCALING: gl.constexpr,
) -> gl.tensor:
    TALL: gl.constexpr = 128 if SCALING == "square" else 1
    rows = spot.group.to(gl.int64) * ((N + TALL - 1) // TALL) + columns // TALL
    return Scales + rows * ((K + 127) // 128)


@gluon.jit
def compute(
    ME: gl.constexpr,
    staging: gl.shared_memory_descriptor,
    buffers: Buffers,
    weights: gl.tuple,
    Bias: gl.tensor,
    results: gl.tuple,
    work: Work,
    N: gl.tensor,
    K: gl.constexpr,
    SCALING: gl.constexpr,
    ELEMENT: gl.constexpr,
    FACTOR: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    SHIFT: gl.constexpr = MX_SHIFT if SCALING == "mx" else NVFP4_SHIFT if SCALING == "nvfp4" else 0
    step = 0
    spot = first_place(work)
    while spot.group <= work.E:
        row_tile, column_tile = locate(work, spot)
        real, columns = spot.group < work.E, _own_columns(column_tile, N, ME, ACTIVATION)
        steps = gl.where(real, (K + DEPTH - 1) // DEPTH, 0)
        if SCALING == "square" or SCALING == "block":
            Scales = (
                _fp8_scales(weights.block_scales, spot, columns[0], N, K, SCALING),
                _fp8_scales(weights.block_scales, spot, columns[1], N, K, SCALING),
            )
            sums = _sums(buffers, step, steps, Scales, ME, ELEMENT)
        else:
            sums = _sums(buffers, step, steps, None, ME, ELEMENT)
        finished: gl.tuple = ()
        for half in gl.static_range(2):
            x, own = sums[half], columns[half][:, None]
            x *= row_factors(weights, spot.group, own, real, N, FACTOR) * 2.0**SHIFT
            if Bias is not None:
                x += gl.load(Bias + spot.group.to(gl.int64) * N + own, real, 0).to(gl.float32)
            finished += (x,)
        row = spot.start + row_tile * ROWS
        _finish(finished, results, staging, spot.stop, row, column_tile, ME, ACTIVATION)
        step += steps
        spot = next_place(work, spot)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["E", "M"])
def hopper_packed_kernel(
    X: gl.tensor,
    W: tma.tensor_descriptor,
    weights: gl.tuple,
    Bias: gl.tensor,
    Out: tma.tensor_descriptor,
    Kept: tma.tensor_descriptor,
    Sizes: gl.tensor,
    E: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    limit: gl.tensor,
    K: gl.constexpr,
    BLOCK: gl.constexpr,
    SCALING: gl.constexpr,
    ELEMENT: gl.constexpr,
    FACTOR: gl.constexpr,
    ACTIVATION: gl.constexpr,
    GATHER: gl.constexpr,
) -> None:
    """X is a descriptor, or with GATHER the rows, their stride and the tokens."""
    BYTES: gl.constexpr = W.block_shape[3]
    NIBBLES: gl.constexpr = BYTES < DEPTH
    work = Work(Sizes, E, M, (N + COLUMNS - 1) // COLUMNS)
    xs = matrices(gl.bfloat16, 2 * STAGES, [ROWS, STRIP])
    ws = gl.allocate_shared_memory(
        gl.uint8, [STAGES, COLUMNS, BYTES], gl.NVMMASharedLayout(BYTES, 8, 2)
    )
    first, second = matrices(Out.dtype, 2, [PIECE, PIECE]), matrices(Out.dtype, 2, [PIECE, PIECE])
    if NIBBLES:
        SHAPE: gl.constexpr = [STAGES, COLUMNS, DEPTH // BLOCK]
        scales = gl.allocate_shared_memory(
            gl.int32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        )
    else:
        scales = xs
    # Each gathering thread arrives too, and so does the loader once it has stored the scales.
    filled = make_barriers(STAGES, 1 + (128 if GATHER else 0) + (1 if NIBBLES else 0))
    buffers, results = (
        Buffers(Ring(ws, filled, make_barriers(STAGES, 2)), xs, scales),
        (Out, Kept, limit),
    )
    gl.warp_specialize(
        [
            (
                compute,
                (
                    0,
                    first,
                    buffers,
                    weights,
                    Bias,
                    results,
                    work,
                    N,
                    K,
                    SCALING,
                    ELEMENT,
                    FACTOR,
                    ACTIVATION,
                ),
            ),
            (
                compute,
                (
                    1,
                    second,
                    buffers,
                    weights,
                    Bias,
                    results,
                    work,
                    N,
                    K,
                    SCALING,
                    ELEMENT,
                    FACTOR,
                    ACTIVATION,
                ),
            ),
            (
                load,
                (
                    X,
                    W,
                    weights.block_scales,
                    buffers,
                    work,
                    N,
                    K,
                    BLOCK,
                    SCALING,
                    ACTIVATION,
                    GATHER,
                ),
            ),
        ],
        [4, 4 if GATHER or NIBBLES else 1],
        [216, 72] if GATHER or NIBBLES else [240, 24],
    )
