"""The grouped product on Hopper, in Gluon: 16-bit or FP8, with the gather and the activation.

A step sums 128 bytes of each row. The weights arrive as two halves of 128 columns, which for
most activations are the gates and their ups.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from mixkern._device.arithmetic import relu
from mixkern._device.gpu import Gpu
from mixkern._device.hopper import Ring, acquire, describe, mma_layout, release
from mixkern._device.plans import launch
from mixkern._versions.triton import copy_to_shared, reinterpret, tma_load
from mixkern.ops.moe.kernels.activations import Epilogue, gated, in_halves, marked
from mixkern.ops.moe.kernels.configs import Tiles
from mixkern.ops.moe.kernels.hopper_tiles import (
    COLUMNS,
    PIECE,
    ROWS,
    STAGES,
    STEP_BYTES,
    Place,
    Work,
    accumulate,
    as_blocks,
    claim,
    first_place,
    halves,
    locate,
    matrices,
    next_place,
    ring_of,
    slot_of,
    store_pair,
    store_piece,
)
from mixkern.ops.quant.kernels.values import as_scales
from mixkern.ops.quant.operands import Operand

HALF = gl.constexpr(128)
FAR = gl.constexpr(2**30)  # no row's number reaches it
FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def multiply(
    x: Operand,
    tokens: Tensor | None,
    w: Operand,
    sizes: Tensor,
    epilogue: Epilogue,
    activation: str,
    tiles: Tiles,
    gpu: Gpu,
) -> None:
    (E, N, K), depth, (bias, out, kept, limit) = w.data.shape, tiles.depth, epilogue
    rows, weights, scales = x.data, w.data, None
    if x.quantized:
        rows, weights = rows.view(FP8[x.format.element]), weights.view(FP8[w.format.element])
        of_x = (x.factors, (1, 0, 0)) if x.scales is None else (x.scales, (0, x.scales.shape[1], 1))
        of_w = (w.factors, (1, 0, 0)) if w.scales is None else (w.scales, w.scales.stride())
        scales = *of_x, *of_w
    by_rows = weights.stride(2) == 1
    launch(
        hopper_product_kernel,
        (gpu.multiprocessors,),
        describe(rows, (tiles.rows, depth)) if tokens is None else (rows, rows.stride(0), tokens),
        describe(weights, (1, HALF.value, depth))
        if by_rows
        else describe(weights.mT, (1, depth, HALF.value)),
        scales,
        bias,
        up_to_any_stop(out, 1),
        None if kept is None else up_to_any_stop(kept, 2 if in_halves(activation) else 1),
        sizes,
        E,
        len(out),
        N,
        K,
        limit,
        activation,
        tokens is not None,
        by_rows,
        num_warps=tiles.warps,
        maxnreg=tiles.registers,
    )


def up_to_any_stop(out: Tensor, parts: int, columns: int = PIECE.value) -> object:
    """Address a row, cut into equal parts, as (FAR, stop, part, FAR − stop + row, column).

    TMA then drops the rows from `stop` on, which are the next group's. The first axis takes FAR
    rows off the address again, by wrapping around 64 bits.
    """
    row, width = out.stride(0), out.shape[1] // parts
    shape = 2**31 - 2**16, 2**31 - 2**16, parts, FAR.value, width
    block = 1, 1, 1, PIECE.value, columns
    return describe(out, block, shape, (2**34 - row, row, width, row, 1))


class Tile(NamedTuple):
    row: gl.tensor
    column_tile: gl.tensor
    columns: gl.tuple  # the first of each half
    steps: gl.tensor


@gluon.jit
def tile_at(
    work: Work, place: Place, N: gl.tensor, steps: gl.tensor, ACTIVATION: gl.constexpr
) -> Tile:
    row_tile, column_tile = locate(work, place)
    if in_halves(ACTIVATION):
        columns = (column_tile * HALF, column_tile * HALF + N // 2)
    else:
        columns = (column_tile * COLUMNS, column_tile * COLUMNS + HALF)
    steps = gl.where(place.group < work.E, steps, 0)
    return Tile(place.start + row_tile * ROWS, column_tile, columns, steps)


@gluon.jit
def load(
    X: gl.tensor,
    W: tma.tensor_descriptor,
    left: gl.shared_memory_descriptor,
    ring: Ring,
    work: Work,
    shape: gl.tuple,
    ACTIVATION: gl.constexpr,
    GATHER: gl.constexpr,
    BY_ROWS: gl.constexpr,
) -> None:
    N, K, steps = shape
    DEPTH: gl.constexpr = left.shape[2]
    xs = reinterpret(left, left.dtype, [STAGES, ROWS, DEPTH], left.layout)
    ws = as_blocks(ring.tiles, W, 2 * STAGES)
    step = 0
    place = first_place(work)
    while place.group <= work.E:
        tile = tile_at(work, place, N, steps, ACTIVATION)
        if GATHER:
            LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
            rows = tile.row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
            tokens = gl.load(X[2] + gl.minimum(rows, place.stop - 1)).to(gl.int64)
            within = gl.arange(0, DEPTH, gl.SliceLayout(0, LAYOUT))[None, :]
            pointers = X[0] + tokens[:, None] * X[1] + within
        for i in range(tile.steps):
            filled = claim(ring, step, STEP_BYTES * 2 // 3 if GATHER else STEP_BYTES)
            slot, first = slot_of(step), i * DEPTH
            for half in gl.static_range(2):
                at = (tile.columns[half], first) if BY_ROWS else (first, tile.columns[half])
                tma_load(W, (place.group,) + at, filled, ws.index(2 * slot + half))
            if GATHER:
                copy_to_shared(xs.index(slot), pointers + first, first + within < K)
                async_copy.mbarrier_arrive(filled, increment_count=False)
            else:
                tma_load(X, [tile.row, first], filled, xs.index(slot))
            step += 1
        place = next_place(work, place)
    if GATHER:
        async_copy.commit_group()
        async_copy.wait_group(0)


@gluon.jit
def accumulate_fp8(
    low: gl.tensor,
    high: gl.tensor,
    left: gl.shared_memory_descriptor,
    ring: Ring,
    step: gl.tensor,
    scales: gl.tuple,
    place: Place,
    tile: Tile,
    N: gl.tensor,
    ME: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Scale each step's product into a float32 sum, while the other warpgroup multiplies."""
    XScales, x_strides, WScales, w_strides = scales
    rows = tile.row + ME * PIECE + gl.arange(0, PIECE, gl.SliceLayout(1, low.type.layout))
    rows = gl.minimum(rows, place.stop - 1).to(gl.int64)
    XScales += place.group * x_strides[0] + rows * x_strides[1]
    WScales += place.group.to(gl.int64) * w_strides[0]
    Low = WScales + tile.columns[0] // HALF * w_strides[1]
    High = WScales + gl.minimum(tile.columns[1], N - 1) // HALF * w_strides[1]
    ws = reinterpret(ring.tiles, ring.tiles.dtype, [2 * STAGES, HALF, 128], ring.tiles.layout)
    unused = gl.zeros_like(low)
    some = tile.steps > 0
    by_row, of_low, of_high = gl.load(XScales, some), gl.load(Low, some), gl.load(High, some)
    for i in range(tile.steps):
        low_scale, high_scale = (
            by_row * as_scales(of_low, "square", True),
            by_row * as_scales(of_high, "square", True),
        )
        ahead = gl.minimum(i + 1, tile.steps - 1)
        by_row = gl.load(XScales + ahead * x_strides[2])
        of_low, of_high = gl.load(Low + ahead * w_strides[2]), gl.load(High + ahead * w_strides[2])
        acquire(ring, step + i)
        slot = slot_of(step + i)
        x = left.index(2 * slot + ME)
        part = hopper.warpgroup_mma(
            x, ws.index(2 * slot).permute((1, 0)), unused, use_acc=False, is_async=True
        )
        part = hopper.warpgroup_mma_wait(0, deps=(part,))
        # Both waits pass at once. They keep LLVM and ptxas from starting the next product before
        # this one's registers are free, which would spill.
        low = hopper.warpgroup_mma_wait(0, deps=(gl.fma(part, low_scale[:, None], low),))
        acquire(ring, step + i)
        part = hopper.warpgroup_mma(
            x, ws.index(2 * slot + 1).permute((1, 0)), unused, use_acc=False, is_async=True
        )
        part = hopper.warpgroup_mma_wait(0, deps=(part,))
        release(ring, step + i)
        high = gl.fma(part, high_scale[:, None], high)
    return low, high


@gluon.jit
def biased(
    Bias: gl.tensor,
    work: Work,
    place: Place,
    N: gl.tensor,
    firsts: gl.tuple,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    """A sum's start, for one half of a tile or for both."""
    WIDTH: gl.constexpr = LAYOUT.instr_shape[1]
    acc = gl.zeros([PIECE, WIDTH], gl.float32, LAYOUT)
    if Bias is not None:
        places = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
        columns = gl.where(places < HALF, firsts[0], firsts[1] - HALF) + places
        wanted = (columns < N) & (place.group < work.E)
        bias = gl.load(Bias + place.group.to(gl.int64) * N + columns, wanted, 0)
        acc += bias.to(gl.float32)[None, :]
    return acc


@gluon.jit
def finish(
    sums: gl.tuple,
    results: gl.tuple,
    staging: gl.shared_memory_descriptor,
    stop: gl.tensor,
    row: gl.tensor,
    tile: Tile,
    ACTIVATION: gl.constexpr,
) -> None:
    Out, Kept, limit = results
    far = gl.to_tensor(FAR)
    at = (far, stop, 0, far - stop + row)
    column = tile.column_tile * HALF
    if in_halves(ACTIVATION):
        if Kept is not None:
            store_pair(Kept, at, column, marked(sums[0], -float("inf"), limit), staging)
            ups = (far, stop, 1, far - stop + row)
            store_pair(Kept, ups, column, marked(sums[1], -limit, limit), staging)
        store_pair(Out, at, column, gated(sums[0], sums[1], limit, ACTIVATION), staging)
    elif ACTIVATION == "gpt_oss":
        if Kept is not None:
            for half in gl.static_range(2):
                gate, up = sums[half].reshape([PIECE, PIECE, 2]).split()
                kept = gl.join(marked(gate, -float("inf"), limit), marked(up, -limit, limit))
                store_pair(Kept, at, tile.columns[half], kept.reshape([PIECE, HALF]), staging)
        for half in gl.static_range(2):
            gate, up = sums[half].reshape([PIECE, PIECE, 2]).split()
            inner = gated(gate, up, limit, ACTIVATION)
            store_piece(Out, at + (column + half * PIECE,), inner, staging, half)
    else:
        for half in gl.static_range(2):
            x = sums[half]
            if Kept is not None:
                store_pair(Kept, at, tile.columns[half], x, staging)
            if ACTIVATION == "relu2":
                x = relu(x) * relu(x)
            store_pair(Out, at, tile.columns[half], x, staging)


@gluon.jit
def compute(
    ME: gl.constexpr,
    staging: gl.shared_memory_descriptor,
    inputs: gl.tuple,
    results: gl.tuple,
    work: Work,
    shape: gl.tuple,
    ACTIVATION: gl.constexpr,
    BY_ROWS: gl.constexpr,
) -> None:
    left, ring, scales, Bias = inputs
    N, _, steps = shape
    step = 0
    place = first_place(work)
    while place.group <= work.E:
        tile = tile_at(work, place, N, steps, ACTIVATION)
        row = tile.row + ME * PIECE
        if row >= place.stop:
            for i in range(tile.steps):
                acquire(ring, step + i)
                release(ring, step + i)
        else:
            if scales is None:
                acc = biased(Bias, work, place, N, tile.columns, mma_layout(COLUMNS))
                sums = halves(accumulate(acc, left, ring, step, tile.steps, ME, False, BY_ROWS))
            else:
                LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 32])
                low = biased(Bias, work, place, N, tile.columns, LAYOUT)
                high = biased(Bias, work, place, N, (tile.columns[1], 0), LAYOUT)
                sums = accumulate_fp8(low, high, left, ring, step, scales, place, tile, N, ME)
            finish(sums, results, staging, place.stop, row, tile, ACTIVATION)
        step += tile.steps
        place = next_place(work, place)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["E", "M"])
def hopper_product_kernel(
    X: gl.tensor,
    W: tma.tensor_descriptor,
    scales: gl.tuple,
    Bias: gl.tensor,
    Out: tma.tensor_descriptor,
    Kept: tma.tensor_descriptor,
    Sizes: gl.tensor,
    E: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    limit: gl.tensor,
    ACTIVATION: gl.constexpr,
    GATHER: gl.constexpr,
    BY_ROWS: gl.constexpr,
) -> None:
    """X is a descriptor, or with GATHER the rows, their stride and the tokens."""
    DEPTH: gl.constexpr = 1024 // W.dtype.primitive_bitwidth
    work = Work(Sizes, E, M, (N + COLUMNS - 1) // COLUMNS)
    shape = (N, K, (K + DEPTH - 1) // DEPTH)
    left = matrices(W.dtype if GATHER else X.dtype, 2 * STAGES, [PIECE, DEPTH])
    right = matrices(W.dtype, STAGES, [COLUMNS, DEPTH] if BY_ROWS else [DEPTH, COLUMNS])
    ring = ring_of(right, 129 if GATHER else 1)  # each gathering thread arrives too
    first, second = matrices(Out.dtype, 2, [PIECE, PIECE]), matrices(Out.dtype, 2, [PIECE, PIECE])
    inputs, results = (left, ring, scales, Bias), (Out, Kept, limit)
    gl.warp_specialize(
        [
            (compute, (0, first, inputs, results, work, shape, ACTIVATION, BY_ROWS)),
            (compute, (1, second, inputs, results, work, shape, ACTIVATION, BY_ROWS)),
            (load, (X, W, left, ring, work, shape, ACTIVATION, GATHER, BY_ROWS)),
        ],
        [4, 4 if GATHER else 1],
        [216, 72] if GATHER else [240, 24],
    )
