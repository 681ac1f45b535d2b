"""Fetching a chunk of the two trails, for the Gluon kernels that make gradients from them."""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mixkern._device.addressing import load
from mixkern._device.slots import slot_at
from mixkern._versions.triton import reinterpret, tma_load
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels.hopper_ragged import SIDE, describe_ragged, ragged
from mixkern.ops.delta_rule.kernels.hopper_tiles import describe_trail, make_tiles, state_at
from mixkern.ops.delta_rule.kernels.scaling import power_from, reciprocal, unit_of
from mixkern.ops.delta_rule.kernels.trails import Trail

SLOTS = gl.constexpr(2)
MOST_PARTS = gl.constexpr(4)
# A head's vectors by value channel, each in MOST_PARTS rows: the weights of dO and of a trail's
# tokens (see `contractions.py`), and Z's unit.
TRUE, WEIGHTS, UNITS, BY_VALUE = (gl.constexpr(i * MOST_PARTS.value) for i in range(4))
# A pair's gradient sums over all value channels, so in `top` it could overflow float16.
SHRINK = gl.constexpr(2.0**-10)


class Parts(NamedTuple):
    """SIDE value channels of a head."""

    v: Any
    do: Any
    W: Any
    S: Any
    Z: Any
    dS: Any


def describe_parts(call: Rule, do: Tensor, trails: tuple[Trail, Trail], keys: int) -> list[Any]:
    side, K, V = SIDE.value, call.k.shape[3], call.v.shape[3]
    found = [describe_ragged(x, side) for x in (call.v, do)]
    return found + [x for trail in trails for x in describe_trail(trail, K, V, keys, side)]


@gluon.jit
def make_parts(sources: gl.tuple) -> Parts:
    v, do, W, S, Z, dS = sources
    return Parts(
        make_tiles(v, SLOTS),
        make_tiles(do, SLOTS),
        make_tiles(W, SLOTS),
        make_tiles(S, SLOTS),
        make_tiles(Z, SLOTS),
        make_tiles(dS, SLOTS),
    )


@gluon.jit
def fetch_part(
    sources: gl.tuple,
    trails: gl.tuple,
    sequences: gl.tuple,
    piece: gl.tuple,
    head: gl.tensor,
    channel: gl.tensor,
    parts: gl.tuple,
    filled: gl.shared_memory_descriptor,
    slot: gl.tensor,
) -> None:
    v, do, W, S, Z, dS = sources
    entering = slot_at(trails[0].saved, sequences, piece, piece.start, piece.initial, SIDE)
    leaving = slot_at(trails[1].saved, sequences, piece, piece.stop, piece.final, SIDE)
    done, rows = filled.index(slot), ragged(sequences, piece, piece.start, head, channel)
    mbarrier.expect(done, 4 * v.block_type.nbytes + 2 * S.block_type.nbytes)
    tma_load(S, state_at(entering, head, channel), done, parts.S.index(slot))
    tma_load(dS, state_at(leaving, head, channel), done, parts.dS.index(slot))
    tma_load(W, rows, done, parts.W.index(slot))
    tma_load(Z, rows, done, parts.Z.index(slot))
    tma_load(do, rows, done, parts.do.index(slot))
    tma_load(v, rows, done, parts.v.index(slot))


@gluon.jit
def units_of(trails: gl.tuple, piece: gl.tuple, head: gl.tensor, V: gl.constexpr) -> gl.tuple:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 2], [1, 32], [gl.num_warps(), 1], [1, 0])
    p = gl.arange(0, MOST_PARTS, gl.SliceLayout(1, LAYOUT))[:, None] * SIDE
    p += gl.arange(0, SIDE, gl.SliceLayout(0, LAYOUT))[None, :]
    where = (piece.row, piece.start, head, p)
    return load(trails[0].units, where, p < V), load(trails[1].units, where, p < V)


@gluon.jit
def put_weights(
    vectors: gl.shared_memory_descriptor, first: gl.tensor, units: gl.tuple, least: gl.tensor
) -> gl.tensor:
    """Returns `top`, which is at least `least`."""
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    rows = reinterpret(
        vectors, gl.float32, [vectors.shape[0] // MOST_PARTS, MOST_PARTS, SIDE], PLAIN
    )
    forward, back = power_from(units[0]), power_from(units[1])
    top = unit_of(gl.maximum(gl.max(gl.max(forward * back, 1), 0), least))
    rows.index((first + TRUE) // MOST_PARTS).store(forward * reciprocal(top))
    rows.index((first + WEIGHTS) // MOST_PARTS).store(forward * back * reciprocal(top))
    rows.index((first + UNITS) // MOST_PARTS).store(back)
    return top
