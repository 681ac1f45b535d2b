"""What the Gluon products share: walking the tiles, the 16-bit sum, and storing results.

A program stays on its multiprocessor and takes every P-th tile of 128 × 256. One partition loads
both operands into a ring; two warpgroups take 64 rows each.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from mixkern._device.hopper import Ring, acquire, make_barriers, release, stacked
from mixkern._versions.triton import reinterpret, sync_partition, tma_store
from mixkern.ops.moe.kernels.configs import HOPPER_TILES
from mixkern.ops.moe.kernels.groups import in_bands

ROWS, COLUMNS = gl.constexpr(HOPPER_TILES.rows), gl.constexpr(HOPPER_TILES.columns)
PIECE = gl.constexpr(64)  # a warpgroup's rows, and the columns of one store
STAGES = gl.constexpr(HOPPER_TILES.stages)
STEP_BYTES = gl.constexpr((ROWS.value + COLUMNS.value) * 128)


class Work(NamedTuple):
    Sizes: gl.tensor
    E: gl.tensor
    M: gl.tensor
    column_tiles: gl.tensor


class Place(NamedTuple):
    """The `index`th tile of a group, whose rows are start..stop."""

    group: gl.tensor
    start: gl.tensor
    stop: gl.tensor
    index: gl.tensor


@gluon.jit
def _row_tiles(
    start: gl.tensor, stop: gl.tensor, fixed: gl.tensor, TALL: gl.constexpr
) -> gl.tensor:
    return (stop - start + TALL - 1) // TALL if fixed is None else fixed


@gluon.jit
def _group_stop(work: Work, group: gl.tensor, start: gl.tensor) -> gl.tensor:
    """Sizes are cut down to what fits, and group E has the rows that are left."""
    size = gl.load(work.Sizes + group, group < work.E, work.M)
    return start + gl.minimum(gl.maximum(size, 0), work.M - start).to(gl.int32)


@gluon.jit
def _settle(work: Work, place: Place, fixed: gl.tensor, TALL: gl.constexpr) -> Place:
    group, start, stop, index = place
    count = _row_tiles(start, stop, fixed, TALL) * work.column_tiles
    while (index >= count) & (group <= work.E):
        index -= count
        group += 1
        start = stop
        stop = _group_stop(work, group, start)
        count = _row_tiles(start, stop, fixed, TALL) * work.column_tiles
    return Place(group, start, stop, index)


@gluon.jit
def first_place(work: Work, fixed: gl.tensor = None, TALL: gl.constexpr = ROWS) -> Place:
    """`fixed` is each group's number of row tiles, if its size and their TALL rows do not."""
    zero = gl.to_tensor(0)
    return _settle(
        work, Place(zero, zero, _group_stop(work, zero, zero), gl.program_id(0)), fixed, TALL
    )


@gluon.jit
def next_place(
    work: Work, place: Place, fixed: gl.tensor = None, TALL: gl.constexpr = ROWS
) -> Place:
    """After the last tile its group is past E."""
    index = place.index + gl.num_programs(0)
    return _settle(work, Place(place.group, place.start, place.stop, index), fixed, TALL)


@gluon.jit
def locate(
    work: Work, place: Place, fixed: gl.tensor = None, TALL: gl.constexpr = ROWS
) -> tuple[gl.tensor, gl.tensor]:
    """The row tile and the column tile."""
    return in_bands(
        place.index, _row_tiles(place.start, place.stop, fixed, TALL), work.column_tiles
    )


@gluon.constexpr_function
def _swizzled(bits: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, bits, 2)


@gluon.jit
def matrices(dtype: gl.constexpr, COUNT: gl.constexpr, SHAPE: gl.constexpr) -> gl.tensor:
    """COUNT matrices, each laid out as strips 128 bytes wide, one after another."""
    return gl.allocate_shared_memory(
        dtype, stacked(COUNT, SHAPE), _swizzled(dtype.primitive_bitwidth)
    )


@gluon.jit
def as_blocks(tiles: gl.tensor, source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.tensor:
    """The same memory as COUNT of a descriptor's blocks."""
    return reinterpret(tiles, source.dtype, stacked(COUNT, source.block_shape), source.layout)


@gluon.jit
def ring_of(right: gl.tensor, LOADERS: gl.constexpr) -> Ring:
    """Its barriers stand for the left operand's slots too."""
    return Ring(right, make_barriers(STAGES, LOADERS), make_barriers(STAGES, 2))


@gluon.jit
def slot_of(step: gl.tensor) -> gl.tensor:
    return step & (STAGES - 1)


@gluon.jit
def claim(ring: Ring, step: gl.tensor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Wait for the step's slot to be free. Returns the barrier that BYTES of loads complete."""
    mbarrier.wait(ring.drained.index(slot_of(step)), (step // STAGES & 1) ^ 1)
    filled = ring.filled.index(slot_of(step))
    mbarrier.expect(filled, BYTES)
    return filled


@gluon.jit
def accumulate(
    acc: gl.tensor,
    left: gl.shared_memory_descriptor,
    ring: Ring,
    step: gl.tensor,
    steps: gl.tensor,
    ME: gl.constexpr,
    FLIP_LEFT: gl.constexpr,
    FLIP_RIGHT: gl.constexpr,
) -> gl.tensor:
    """Add the products of `steps` steps to acc. Each is issued before the last one has finished."""
    for i in range(steps):
        a, b = left.index(2 * slot_of(step + i) + ME), acquire(ring, step + i)
        pending = hopper.warpgroup_mma(
            a.permute((1, 0)) if FLIP_LEFT else a,
            b.permute((1, 0)) if FLIP_RIGHT else b,
            acc,
            is_async=True,
        )
        acc = hopper.warpgroup_mma_wait(1, deps=(pending,))
        if i > 0:
            release(ring, step + i - 1)
    acc = hopper.warpgroup_mma_wait(0, deps=(acc,))
    if steps > 0:
        release(ring, step + steps - 1)
    return acc


@gluon.jit
def halves(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The left and the right columns. No data moves."""
    return x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute((0, 2, 1)).split()


@gluon.jit
def store_piece(
    Out: tma.tensor_descriptor, at: gl.tuple, x: gl.tensor, staging: gl.tensor, BUFFER: gl.constexpr
) -> None:
    """Store 64 × 64 values. Successive calls must take the two buffers in turn."""
    piece = x.to(Out.dtype)
    tma.store_wait(1)
    sync_partition()
    staging.index(BUFFER).store(piece)
    hopper.fence_async_shared()
    sync_partition()
    tma_store(Out, at, as_blocks(staging, Out, 2).index(BUFFER))


@gluon.jit
def store_pair(
    Out: tma.tensor_descriptor, at: gl.tuple, column: gl.tensor, x: gl.tensor, staging: gl.tensor
) -> None:
    """Store 64 × 128 values from `column` on. `at` has the other coordinates."""
    left, right = halves(x)
    store_piece(Out, at + (column,), left, staging, 0)
    store_piece(Out, at + (column + PIECE,), right, staging, 1)
