"""The weights' gradient on Hopper, in Gluon: each group's doutᵀ · x, summed over its rows."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from mixkern._device.gpu import Gpu, cdiv
from mixkern._device.hopper import Ring, describe, mma_layout
from mixkern._device.plans import launch
from mixkern._versions.triton import copy_to_shared, reinterpret, tma_load
from mixkern.ops.moe.inputs import Gather
from mixkern.ops.moe.kernels.configs import HOPPER_TILES, Tiles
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
)

DEPTH = gl.constexpr(HOPPER_TILES.depth)
GATHERED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


def weight_gradient(
    dout: Tensor,
    x: Tensor,
    tokens: Gather,
    M: int,
    sizes: Tensor,
    out: Tensor,
    tiles: Tiles,
    gpu: Gpu,
) -> None:
    (E, N, K), (of_dout, of_x) = out.shape, tokens
    launch(
        hopper_gradient_kernel,
        (gpu.multiprocessors,),
        _from_any_start(dout, tiles.rows)
        if of_dout is None
        else (dout, of_dout, dout.stride(0), N),
        _from_any_start(x, tiles.columns) if of_x is None else (x, of_x, x.stride(0), K),
        describe(out, (1, PIECE.value, PIECE.value)),
        sizes,
        E,
        M,
        cdiv(N, tiles.rows),
        cdiv(K, tiles.columns),
        "dout" if of_dout is not None else "" if of_x is None else "x",
        num_warps=tiles.warps,
        maxnreg=tiles.registers,
    )


def _from_any_start(x: Tensor, columns: int) -> object:
    """Address x as (start, row − start, column).

    TMA gives zeros for a negative coordinate, so steps taken downwards from a group's end read no
    other group's rows.
    """
    (M, K), stride = x.shape, x.stride(0)
    return describe(x, (1, DEPTH.value, columns), (M, M, K), (stride, stride, 1))


@gluon.jit
def _tokens(source: gl.tuple, place: Place, row: gl.tensor) -> gl.tensor:
    """Those of a step's rows, or −1 before the group's first."""
    rows = row + gl.arange(0, DEPTH, gl.SliceLayout(1, GATHERED))[:, None]
    return gl.load(source[1] + place.start + rows, rows >= 0, -1)


@gluon.jit
def _gather(source: gl.tuple, tokens: gl.tensor, column: gl.tensor, tile: gl.tensor) -> None:
    Rows, _, stride, width = source
    columns = column + gl.arange(0, tile.shape[1], gl.SliceLayout(0, GATHERED))[None, :]
    pointers = Rows + tokens.to(gl.int64) * stride + columns
    copy_to_shared(tile, pointers, (tokens >= 0) & (columns < width))


@gluon.jit
def load(
    Dout: tma.tensor_descriptor,
    X: tma.tensor_descriptor,
    left: gl.shared_memory_descriptor,
    ring: Ring,
    work: Work,
    row_tiles: gl.tensor,
    GATHER: gl.constexpr,
) -> None:
    GATHERED_BYTES: gl.constexpr = 128 * (
        ROWS if GATHER == "dout" else COLUMNS if GATHER == "x" else 0
    )
    picked = Dout if GATHER == "dout" else X
    step = 0
    place = first_place(work, row_tiles)
    while place.group < work.E:
        row_tile, column_tile = locate(work, place, row_tiles)
        size = place.stop - place.start
        if GATHER != "":
            ahead = _tokens(picked, place, size - DEPTH)
        for done in range(0, size, DEPTH):
            slot, row = slot_of(step), size - done - DEPTH
            if GATHER != "":
                tokens, ahead = ahead, _tokens(picked, place, row - DEPTH)
            filled = claim(ring, step, STEP_BYTES - GATHERED_BYTES)
            if GATHER == "dout":
                douts = reinterpret(left, left.dtype, [STAGES, DEPTH, ROWS], left.layout)
                _gather(Dout, tokens, row_tile * ROWS, douts.index(slot))
            else:
                douts = as_blocks(left, Dout, STAGES)
                tma_load(Dout, [place.start, row, row_tile * ROWS], filled, douts.index(slot))
            if GATHER == "x":
                _gather(X, tokens, column_tile * COLUMNS, ring.tiles.index(slot))
            else:
                xs = as_blocks(ring.tiles, X, STAGES)
                tma_load(X, [place.start, row, column_tile * COLUMNS], filled, xs.index(slot))
            if GATHER != "":
                async_copy.mbarrier_arrive(filled, increment_count=False)
            step += 1
        place = next_place(work, place, row_tiles)
    if GATHER != "":
        async_copy.commit_group()
        async_copy.wait_group(0)


@gluon.jit
def multiply(
    ME: gl.constexpr,
    Out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    left: gl.shared_memory_descriptor,
    ring: Ring,
    work: Work,
    row_tiles: gl.tensor,
) -> None:
    step = 0
    place = first_place(work, row_tiles)
    while place.group < work.E:
        row_tile, column_tile = locate(work, place, row_tiles)
        steps = (place.stop - place.start + DEPTH - 1) // DEPTH
        acc = gl.zeros([PIECE, COLUMNS], gl.float32, mma_layout(COLUMNS))
        low, high = halves(accumulate(acc, left, ring, step, steps, ME, True, False))
        at = (place.group, row_tile * ROWS + ME * PIECE)
        store_pair(Out, at, column_tile * COLUMNS, low, staging)
        store_pair(Out, at, column_tile * COLUMNS + COLUMNS // 2, high, staging)
        step += steps
        place = next_place(work, place, row_tiles)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["E", "M", "row_tiles", "column_tiles"])
def hopper_gradient_kernel(
    Dout: tma.tensor_descriptor,
    X: tma.tensor_descriptor,
    Out: tma.tensor_descriptor,
    Sizes: gl.tensor,
    E: gl.tensor,
    M: gl.tensor,
    row_tiles: gl.tensor,
    column_tiles: gl.tensor,
    GATHER: gl.constexpr,
) -> None:
    """The operand that GATHER names is no descriptor, but its rows, tokens, stride and width."""
    work = Work(Sizes, E, M, column_tiles)
    left = matrices(Out.dtype, 2 * STAGES, [DEPTH, PIECE])
    ring = ring_of(matrices(Out.dtype, STAGES, [DEPTH, COLUMNS]), 1 if GATHER == "" else 129)
    first, second = matrices(Out.dtype, 2, [PIECE, PIECE]), matrices(Out.dtype, 2, [PIECE, PIECE])
    gl.warp_specialize(
        [
            (multiply, (0, Out, first, left, ring, work, row_tiles)),
            (multiply, (1, Out, second, left, ring, work, row_tiles)),
            (load, (Dout, X, left, ring, work, row_tiles, GATHER)),
        ],
        [4, 1 if GATHER == "" else 4],
        [232, 40] if GATHER == "" else [216, 72],
    )
