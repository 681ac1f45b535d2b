"""What the Gluon kernels for Hopper share: descriptors, rings of tiles and turns.

A ring carries tiles from a loading partition to the partitions that use them. Both sides number
the tiles 0, 1, 2, ... over the whole kernel; that `step` picks the slot and the barriers' phase.

Which barriers the compiler adds varies with Triton's version, so rely on none of them. Call
`sync_partition` before one thread speaks for all (an arrival, a TMA store), and between a read of
shared memory and another warp's write to it.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mixkern._versions.triton import sync_partition, tma_load, unchecked_descriptor


def describe(
    x: Tensor,
    block: Sequence[int],
    shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> TensorDescriptor:
    """A descriptor of x, or of another view of its memory, whose blocks can feed an MMA.

    x must be `tma_ready`, and a block must have at least 8 rows of at least 32 bytes.
    """
    layout = _swizzled(block[-1], x.element_size(), len(block))
    return unchecked_descriptor(x, shape or x.shape, strides or x.stride(), list(block), layout)


@functools.cache
def _swizzled(columns: int, element_bytes: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(columns * element_bytes, 128), 8 * element_bytes, rank)


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    """The layout of one warpgroup's product of 16-bit operands."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


class Ring(NamedTuple):
    tiles: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    drained: gl.shared_memory_descriptor


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(source: tma.tensor_descriptor, SLOTS: gl.constexpr, USERS: gl.constexpr) -> Ring:
    """A ring of `source`'s blocks. USERS partitions release each one."""
    tiles = gl.allocate_shared_memory(
        source.dtype, stacked(SLOTS, source.block_shape), source.layout
    )
    return Ring(tiles, make_barriers(SLOTS, 1), make_barriers(SLOTS, USERS))


@gluon.constexpr_function
def stacked(count: int, shape: Sequence[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def fill(ring: Ring, step: gl.tensor, source: tma.tensor_descriptor, at: gl.tuple) -> None:
    """Wait for the step's slot to be free, then start loading the block at `at` into it."""
    slot, phase = place(ring, step)
    mbarrier.wait(ring.drained.index(slot), phase ^ 1)  # passes at once on the first lap
    mbarrier.expect(ring.filled.index(slot), source.block_type.nbytes)
    tma_load(source, at, ring.filled.index(slot), ring.tiles.index(slot))


@gluon.jit
def acquire(ring: Ring, step: gl.tensor) -> gl.shared_memory_descriptor:
    """Wait for the step's tile, and return it."""
    slot, phase = place(ring, step)
    mbarrier.wait(ring.filled.index(slot), phase)
    return ring.tiles.index(slot)


@gluon.jit
def release(ring: Ring, step: gl.tensor) -> None:
    """Hand the step's slot back, once every read of it has finished."""
    slot, _ = place(ring, step)
    sync_partition()  # one thread arrives for all the partition's warps
    mbarrier.arrive(ring.drained.index(slot))


@gluon.jit
def place(ring: Ring, step: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The step's slot, and the phase of that slot's barriers."""
    SLOTS: gl.constexpr = ring.tiles.shape[0]
    count = gl.to_tensor(step).to(gl.uint32)  # a signed remainder takes more instructions
    return (count % SLOTS).to(gl.int32), (count // SLOTS & 1).to(gl.int32)


@gluon.jit
def await_turn(WARPGROUP: gl.constexpr) -> None:
    """Hold this warpgroup, numbered 0 to 3, until another one calls `give_turn` for it."""
    _run(_on_turn_barrier("sync", WARPGROUP))


@gluon.jit
def give_turn(WARPGROUP: gl.constexpr) -> None:
    """Each turn must be awaited before the same warpgroup is given another."""
    _run(_on_turn_barrier("arrive", WARPGROUP))


@gluon.constexpr_function
def _on_turn_barrier(action: str, warpgroup: int) -> str:
    # Triton numbers its own barriers from 0: two, and one for each partition after the first.
    return f"bar.{action} {12 + warpgroup}, 256; mov.b32 $0, 0;"


@gluon.jit
def _run(PTX: gl.constexpr) -> None:
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def per_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]
