"""Heads of up to 192 as a tile of 128 columns and a tail of 64, since tiles are powers of two."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from mixkern._device.hopper import Ring, fill, place, stacked
from mixkern._versions.triton import tma_load

MAIN = gl.constexpr(128)


class Tails(NamedTuple):
    """Each tile belongs to the same slot of a ring, and shares that slot's barriers."""

    source: tma.tensor_descriptor
    tiles: gl.shared_memory_descriptor


@gluon.jit
def make_tails(source: tma.tensor_descriptor, ring: Ring) -> Tails:
    shape: gl.constexpr = stacked(ring.tiles.shape[0], source.block_shape)
    return Tails(source, gl.allocate_shared_memory(source.dtype, shape, source.layout))


@gluon.jit
def load_tail(
    tails: Tails, slot: gl.tensor, at: gl.tuple, filled: gl.shared_memory_descriptor
) -> None:
    """Start loading the tail of the tile at `at`."""
    tma_load(tails.source, at[: len(at) - 1] + (MAIN,), filled, tails.tiles.index(slot))


@gluon.jit
def fill_with_tail(
    ring: Ring, tails: Tails, step: gl.tensor, source: tma.tensor_descriptor, at: gl.tuple
) -> None:
    if tails is None:
        fill(ring, step, source, at)
    else:
        slot, phase = place(ring, step)
        filled = ring.filled.index(slot)
        mbarrier.wait(ring.drained.index(slot), phase ^ 1)
        mbarrier.expect(filled, source.block_type.nbytes + tails.source.block_type.nbytes)
        tma_load(source, at, filled, ring.tiles.index(slot))
        load_tail(tails, slot, at, filled)


@gluon.jit
def tail(tails: Tails, slot: gl.tensor) -> gl.shared_memory_descriptor:
    block = tails.tiles.index(slot)
    COLUMNS: gl.constexpr = block.shape[len(block.shape) - 1]
    return block.reshape([block.numel // COLUMNS, COLUMNS])


@gluon.jit
def add_tails(scores: gl.tensor, x: gl.tensor, tails: Tails, slot: gl.tensor) -> gl.tensor:
    """Start adding x · tailᵀ to scores that are in flight. It is one more product to wait for."""
    return hopper.warpgroup_mma(x, tail(tails, slot).permute((1, 0)), scores, is_async=True)
