"""Many bfloat16 rows times FP8 or 4-bit weights on Hopper, in Gluon.

The weights are the MMA's left operand, so that they go from the decoding registers straight into
it. A tile has 256 rows, which share that work, and 64 columns for each warpgroup; one decodes while
the other multiplies. Eight gates are followed by their eight ups, which puts both in one thread.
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
from mixkern.ops.moe.kernels.hopper_codes import NVFP4_SHIFT, decode_bytes, scale_pairs
from mixkern.ops.moe.kernels.hopper_product import FAR, HALF, up_to_any_stop
from mixkern.ops.moe.kernels.hopper_tiles import (
    PIECE,
    Work,
    as_blocks,
    first_place,
    halves,
    locate,
    matrices,
    next_place,
)
from mixkern.ops.quant.kernels.values import as_fp8, as_scales, row_factors, stored
from mixkern.ops.quant.operands import BLOCK_COLUMNS, Operand

ROWS, COLUMNS, DEPTH = map(gl.constexpr, PACKED_TILES[:3])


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
    if x.dtype != torch.bfloat16:  # float16 is too narrow for some formats' values
        x = x.to(torch.bfloat16, memory_format=torch.contiguous_format)
    split = 2 if in_halves(activation) else 1
    # How many columns lie between two sixteens, two eights and two neighbours of a tile.
    apart = (8, N // 2, 1) if split == 2 else (16, 1, 2) if activation == "gpt_oss" else (16, 8, 1)
    block = 1, tiles.columns // 16, 2, 8, tiles.depth // w.format.per_byte
    strides = N * row_bytes, *(columns * row_bytes for columns in apart), 1
    launch(
        hopper_packed_kernel,
        (gpu.multiprocessors,),
        describe(x, (HALF.value, tiles.depth)) if tokens is None else (x, x.stride(0), tokens),
        describe(w.data, block, (E, N // 16, 2, 8, row_bytes), strides),
        stored(w),
        bias,
        up_to_any_stop(out, 1, PIECE.value * out.shape[1] // N),
        None if kept is None else up_to_any_stop(kept, split, PIECE.value // split),
        *(sizes, E, len(out), N, limit, w.columns, BLOCK_COLUMNS.get(w.format.scaling, 0)),
        *(*w.format, activation, tokens is not None, tiles.stages),
        num_warps=tiles.warps,
        maxnreg=tiles.registers,
    )


class Buffers(NamedTuple):
    ring: Ring  # of the weights; its barriers stand for the others too
    xs: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor  # of 4-bit codes


@gluon.jit
def _columns(
    tile: gl.tensor, places: gl.tensor, N: gl.tensor, ACTIVATION: gl.constexpr
) -> gl.tensor:
    """Past the end the last column repeats."""
    units, up = tile * (COLUMNS // 2) + places // 16 * 8 + places % 8, places // 8 % 2
    if in_halves(ACTIVATION):
        columns = units + up * (N // 2)
    else:
        columns = 2 * units + up if ACTIVATION == "gpt_oss" else tile * COLUMNS + places
    return gl.minimum(columns, N - 1)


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
    BYTES: gl.constexpr = W.block_shape[4]
    ws = as_blocks(ring.tiles, W, ring.tiles.shape[0])
    step = 0
    spot = first_place(work, None, ROWS)
    while spot.group <= work.E:
        row_tile, tile = locate(work, spot, None, ROWS)
        row, real = spot.start + row_tile * ROWS, spot.group < work.E
        tall = row + HALF < spot.stop
        if GATHER:
            FOR_X: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
            rows = row + gl.arange(0, HALF, gl.SliceLayout(1, FOR_X))[:, None]
            within = gl.arange(0, DEPTH, gl.SliceLayout(0, FOR_X))[None, :]
            upper = X[0] + gl.load(X[2] + gl.minimum(rows, spot.stop - 1)).to(gl.int64) * X[1]
            lower = (
                X[0] + gl.load(X[2] + gl.minimum(rows + HALF, spot.stop - 1)).to(gl.int64) * X[1]
            )
        if BYTES < DEPTH:
            BLOCKS: gl.constexpr = DEPTH // BLOCK
            FOR_SCALES: gl.constexpr = gl.BlockedLayout([1, BLOCKS], [32, 1], [4, 1], [1, 0])
            columns = _columns(
                tile, gl.arange(0, COLUMNS, gl.SliceLayout(1, FOR_SCALES)), N, ACTIVATION
            )
            blocks = gl.arange(0, BLOCKS, gl.SliceLayout(0, FOR_SCALES))[None, :]
            Own = Scales + (spot.group.to(gl.int64) * N + columns)[:, None] * (K // BLOCK) + blocks
            across = gl.where(real, K // BLOCK, 0)
            given = gl.load(Own, blocks < across, 0)
        for i in range(gl.where(real, (K + DEPTH - 1) // DEPTH, 0)):
            slot, phase = place(ring, step)
            mbarrier.wait(ring.drained.index(slot), phase ^ 1)
            filled, first = ring.filled.index(slot), i * DEPTH
            if GATHER:
                mbarrier.expect(filled, COLUMNS * BYTES)
                copy_to_shared(xs.index(2 * slot), upper + (first + within), first + within < K)
                if tall:
                    copy_to_shared(
                        xs.index(2 * slot + 1), lower + (first + within), first + within < K
                    )
                async_copy.mbarrier_arrive(filled, increment_count=False)
            else:
                if tall:
                    mbarrier.expect(filled, COLUMNS * BYTES + 2 * ROWS * DEPTH)
                    tma_load(X, [row + HALF, first], filled, xs.index(2 * slot + 1))
                else:
                    mbarrier.expect(filled, COLUMNS * BYTES + ROWS * DEPTH)
                tma_load(X, [row, first], filled, xs.index(2 * slot))
            at = (spot.group, tile * (COLUMNS // 16), 0, 0, i * BYTES)
            tma_load(W, at, filled, ws.index(slot))
            if BYTES < DEPTH:
                scales.index(slot).store(scale_pairs(given, 126, SCALING))
                given = gl.load(Own + (i + 1) * BLOCKS, (i + 1) * BLOCKS + blocks < across, 0)
                sync_partition()
                mbarrier.arrive(filled)
            step += 1
        spot = next_place(work, spot, None, ROWS)
    if GATHER:
        async_copy.commit_group()
        async_copy.wait_group(0)


@gluon.jit
def _sum(
    buffers: Buffers,
    step: gl.tensor,
    steps: gl.tensor,
    Scales: gl.tensor,
    HEIGHT: gl.constexpr,
    ME: gl.constexpr,
    SCALING: gl.constexpr,
    ELEMENT: gl.constexpr,
) -> gl.tensor:
    """The product for HEIGHT rows, transposed. `Scales` points at its FP8 scales, if any."""
    ring, xs, scales = buffers
    STAGES: gl.constexpr = ring.tiles.shape[0]
    BYTES: gl.constexpr = ring.tiles.shape[2]
    LEFT: gl.constexpr = gl.DotOperandLayout(0, mma_layout(HEIGHT), 2)
    ws = reinterpret(ring.tiles, gl.uint8, [2 * STAGES, PIECE, BYTES], ring.tiles.layout)
    rows = reinterpret(xs, xs.dtype, [STAGES * ROWS // HEIGHT, HEIGHT, DEPTH], xs.layout)
    acc = gl.zeros([PIECE, HEIGHT], gl.float32, mma_layout(HEIGHT))
    if Scales is not None:
        Own = gl.convert_layout(Scales, gl.SliceLayout(1, LEFT), assert_trivial=True)
        given = gl.load(Own, steps > 0)
    for i in range(steps):
        if Scales is not None:
            by_column = as_scales(given, "", True)
            given = gl.load(Own + gl.minimum(i + 1, steps - 1) // (128 // DEPTH))
        slot, phase = place(ring, step + i)
        mbarrier.wait(ring.filled.index(slot), phase)
        codes = ws.index(2 * slot + ME)
        if BYTES < DEPTH:
            left = decode_bytes(
                codes, scales.index(slot).slice(ME * PIECE, PIECE), LEFT, ELEMENT, SCALING == "mx"
            )
        else:
            values = as_fp8(codes.load(LEFT), ELEMENT).to(gl.float32)
            left = (values if Scales is None else values * by_column[:, None]).to(gl.bfloat16)
        x = rows.index(slot * (ROWS // HEIGHT)).permute((1, 0))
        pending = hopper.warpgroup_mma(left, x, acc, is_async=True)
        acc, left = hopper.warpgroup_mma_wait(0, deps=(pending, left))
        release(ring, step + i)
    return acc


@gluon.jit
def _sums(
    buffers: Buffers,
    step: gl.tensor,
    steps: gl.tensor,
    Scales: gl.tensor,
    tall: gl.tensor,
    ME: gl.constexpr,
    SCALING: gl.constexpr,
    ELEMENT: gl.constexpr,
) -> gl.tuple:
    """Those of the upper and the lower rows. A group's last tile may have only the upper."""
    LAYOUT: gl.constexpr = mma_layout(HALF)
    if tall:
        both = halves(_sum(buffers, step, steps, Scales, ROWS, ME, SCALING, ELEMENT))
        upper = gl.convert_layout(both[0], LAYOUT, assert_trivial=True)
        lower = gl.convert_layout(both[1], LAYOUT, assert_trivial=True)
    else:
        upper = _sum(buffers, step, steps, Scales, HALF, ME, SCALING, ELEMENT)
        lower = gl.zeros([PIECE, HALF], gl.float32, LAYOUT)
    return upper, lower


@gluon.jit
def _store(Out: tma.tensor_descriptor, at: gl.tuple, x: gl.tensor, staging: gl.tensor) -> None:
    """Store (32 or 64 columns, 128 rows) at a stop, a part, a row and a column."""
    WIDTH: gl.constexpr = x.shape[0]
    COUNT: gl.constexpr = 2 * PIECE // WIDTH
    stop, part, row, column = at
    far, pieces = gl.to_tensor(FAR), halves(x.to(Out.dtype))
    views = reinterpret(
        staging, Out.dtype, [COUNT, PIECE, WIDTH], gl.NVMMASharedLayout(2 * WIDTH, 16, 2)
    )
    for i in gl.static_range(2):
        tma.store_wait(1)
        sync_partition()
        views.index(i * COUNT // 2).store(pieces[i].permute((1, 0)))
        hopper.fence_async_shared()
        sync_partition()
        where = (far, stop, part, far - stop + row + i * PIECE, column)
        tma_store(Out, where, as_blocks(staging, Out, COUNT).index(i * COUNT // 2))


@gluon.jit
def _finish(
    x: gl.tensor,
    results: gl.tuple,
    staging: gl.tensor,
    stop: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    ACTIVATION: gl.constexpr,
) -> None:
    Out, Kept, limit = results
    at, by_unit = (stop, 0, row, column), (stop, 0, row, column // 2)
    if in_halves(ACTIVATION) or ACTIVATION == "gpt_oss":
        pairs = x.reshape([4, 2, 8, HALF]).permute((0, 2, 3, 1)).reshape([PIECE // 2, HALF, 2])
        gate, up = pairs.split()
        if Kept is not None:
            kept_gate, kept_up = marked(gate, -float("inf"), limit), marked(up, -limit, limit)
            if ACTIVATION == "gpt_oss":
                in_turns = gl.join(kept_gate, kept_up).permute((0, 2, 1)).reshape(x.shape)
                _store(Kept, at, in_turns, staging)
            else:
                _store(Kept, by_unit, kept_gate, staging)
                _store(Kept, (stop, 1, row, column // 2), kept_up, staging)
        _store(Out, by_unit, gated(gate, up, limit, ACTIVATION), staging)
    else:
        if Kept is not None:
            _store(Kept, at, x, staging)
        _store(Out, at, x if ACTIVATION == "" else relu(x) * relu(x), staging)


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
    SHIFT: gl.constexpr = NVFP4_SHIFT if SCALING == "nvfp4" else 0
    places = ME * PIECE + gl.arange(0, PIECE, gl.SliceLayout(1, mma_layout(HALF)))
    step = 0
    spot = first_place(work, None, ROWS)
    while spot.group <= work.E:
        row_tile, tile = locate(work, spot, None, ROWS)
        row, real, group = (
            spot.start + row_tile * ROWS,
            spot.group < work.E,
            spot.group.to(gl.int64),
        )
        tall, columns = row + HALF < spot.stop, _columns(tile, places, N, ACTIVATION)
        steps = gl.where(real, (K + DEPTH - 1) // DEPTH, 0)
        # Both are loaded ahead of the sum, which hides the wait.
        factors = row_factors(weights, group, columns[:, None], real, N, FACTOR) * 2.0**SHIFT
        if Bias is not None:
            bias = gl.load(Bias + group * N + columns[:, None], real, 0)
        if SCALING == "square" or SCALING == "block":
            TALL: gl.constexpr = 128 if SCALING == "square" else 1
            blocks = (group * ((N + TALL - 1) // TALL) + columns // TALL) * ((K + 127) // 128)
            sums = _sums(
                buffers, step, steps, weights.block_scales + blocks, tall, ME, SCALING, ELEMENT
            )
        else:
            sums = _sums(buffers, step, steps, None, tall, ME, SCALING, ELEMENT)
        for half in gl.static_range(2):
            if row + half * HALF < spot.stop:
                x = sums[half] * factors
                if Bias is not None:
                    x += bias.to(gl.float32)
                column = tile * COLUMNS + ME * PIECE
                _finish(x, results, staging, spot.stop, row + half * HALF, column, ACTIVATION)
        step += steps
        spot = next_place(work, spot, None, ROWS)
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
    STAGES: gl.constexpr,
) -> None:
    """X is a descriptor, or with GATHER the rows, their stride and the tokens."""
    BYTES: gl.constexpr = W.block_shape[4]
    NIBBLES: gl.constexpr = BYTES < DEPTH
    work = Work(Sizes, E, M, (N + COLUMNS - 1) // COLUMNS)
    xs = matrices(gl.bfloat16, 2 * STAGES, [HALF, DEPTH])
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
        [208, 88],
    )
