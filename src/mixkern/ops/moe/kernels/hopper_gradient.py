"""The weights' gradient on Hopper, in Gluon: each group's doutᵀ · x, summed over its rows."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from mixkern._device.gpu import Gpu, cdiv
from mixkern._device.hopper import Ring, describe, mma_layout
from mixkern._device.plans import launch
from mixkern._versions.triton import tma_load
from mixkern.ops.moe.kernels.configs import HOPPER_TILES, Tiles
from mixkern.ops.moe.kernels.hopper_tiles import (
    COLUMNS,
    PIECE,
    ROWS,
    STAGES,
    STEP_BYTES,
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


def weight_gradient(
    dout: Tensor, x: Tensor, sizes: Tensor, out: Tensor, tiles: Tiles, gpu: Gpu
) -> None:
    E, N, K = out.shape
    launch(
        hopper_gradient_kernel,
        (gpu.multiprocessors,),
        _from_any_start(dout, tiles.rows),
        _from_any_start(x, tiles.columns),
        describe(out, (1, PIECE.value, PIECE.value)),
        sizes,
        E,
        len(x),
        cdiv(N, tiles.rows),
        cdiv(K, tiles.columns),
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
def load(
    Dout: tma.tensor_descriptor,
    X: tma.tensor_descriptor,
    left: gl.shared_memory_descriptor,
    ring: Ring,
    work: Work,
    row_tiles: gl.tensor,
) -> None:
    douts, xs = as_blocks(left, Dout, STAGES), as_blocks(ring.tiles, X, STAGES)
    step = 0
    place = first_place(work, row_tiles)
    while place.group < work.E:
        row_tile, column_tile = locate(work, place, row_tiles)
        size = place.stop - place.start
        for done in range(0, size, DEPTH):
            filled, row = claim(ring, step, STEP_BYTES), size - done - DEPTH
            tma_load(Dout, [place.start, row, row_tile * ROWS], filled, douts.index(slot_of(step)))
            tma_load(X, [place.start, row, column_tile * COLUMNS], filled, xs.index(slot_of(step)))
            step += 1
        place = next_place(work, place, row_tiles)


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
) -> None:
    work = Work(Sizes, E, M, column_tiles)
    left = matrices(Dout.dtype, 2 * STAGES, [DEPTH, PIECE])
    ring = ring_of(matrices(X.dtype, STAGES, [DEPTH, COLUMNS]), 1)
    first, second = matrices(Out.dtype, 2, [PIECE, PIECE]), matrices(Out.dtype, 2, [PIECE, PIECE])
    gl.warp_specialize(
        [
            (multiply, (0, Out, first, left, ring, work, row_tiles)),
            (multiply, (1, Out, second, left, ring, work, row_tiles)),
            (load, (Dout, X, left, ring, work, row_tiles)),
        ],
        [4, 1],
        [232, 40],
    )
