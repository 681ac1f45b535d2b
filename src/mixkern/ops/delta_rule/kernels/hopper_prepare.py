"""The partitions that run ahead of the Hopper scan: `prepare.by_head_kernel`, in shared memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from mixkern._device.hopper import fill, make_barriers, ragged
from mixkern._versions.triton import sync_partition, tma_load
from mixkern.ops.delta_rule.kernels.hopper_inverse import invert
from mixkern.ops.delta_rule.kernels.hopper_tiles import (
    BETA,
    FROM_START,
    SIDE,
    await_slot,
    begin,
    decays_of,
    down,
    gates_of,
    halves,
    make_squares,
    make_tiles,
    make_vectors,
    publish,
    put_gates,
    scale_tile,
    scaled_of,
)
from mixkern.ops.delta_rule.kernels.schedule import whole_at, whole_count

PREPARERS = gl.constexpr(2)
# The vectors after the gates: βn, βn²e and m.
WRITE, ERASE, READ, VECTORS = (gl.constexpr(i) for i in range(4, 8))


class Job(NamedTuple):
    head: Any
    key_head: Any
    channel: Any  # the first of this program's value channels
    back: Any  # whether it walks from a sequence's end
    schedule: Any


class Keys(NamedTuple):
    q: Any
    k: Any
    vectors: Any
    filled: Any
    drained: Any


class Pairs(NamedTuple):
    """Named as in `Chunks`."""

    inverse: Any
    remainder: Any
    pairs: Any
    filled: Any  # by then the chunk's `Keys` are scaled, too
    drained: Any


@gluon.jit
def make_buffers(q: tma.tensor_descriptor, SLOTS: gl.constexpr) -> tuple[Keys, Pairs]:

    keys = Keys(
        make_tiles(q, SLOTS),
        make_tiles(q, SLOTS),
        make_vectors(SLOTS * VECTORS),
        make_barriers(SLOTS, 1),
        make_barriers(SLOTS, 1),
    )
    pairs = Pairs(
        make_squares(PREPARERS + 1),
        make_squares(PREPARERS + 1),
        make_squares(PREPARERS + 1),
        make_barriers(PREPARERS + 1, 1),
        make_barriers(PREPARERS + 1, 1),
    )
    return keys, pairs


@gluon.jit
def chunk_count(piece: gl.tuple) -> gl.tensor:
    return gl.cdiv(piece.stop - piece.start, SIDE)


@gluon.jit
def chunk_start(piece: gl.tuple, i: gl.tensor, back: gl.tensor) -> gl.tensor:
    return piece.start + gl.where(back, chunk_count(piece) - 1 - i, i) * SIDE


@gluon.jit
def load_keys(inputs: gl.tuple, job: gl.tuple, keys: gl.tuple) -> None:
    q, k, g, beta = inputs
    step = 0
    for rank in range(gl.program_id(1), whole_count(job.schedule), gl.num_programs(1)):
        piece = whole_at(job.schedule, rank)
        for i in range(chunk_count(piece)):
            start = chunk_start(piece, i, job.back)
            gates = gates_of(g, beta, piece, start, job.head)
            slot = await_slot(keys.drained, step, True)
            put_gates(keys.vectors, slot * VECTORS, gates)
            sync_partition()
            filled = keys.filled.index(slot)
            place = ragged(piece.row, job.key_head, start, piece.stop, 0, SIDE)
            mbarrier.expect(filled, 2 * q.block_type.nbytes)
            tma_load(k, place, filled, keys.k.index(slot))
            tma_load(q, place, filled, keys.q.index(slot))
            step += 1


@gluon.jit
def load_values(
    v: tma.tensor_descriptor, do: tma.tensor_descriptor, job: gl.tuple, ring: gl.tuple
) -> None:
    step = 0
    for rank in range(gl.program_id(1), whole_count(job.schedule), gl.num_programs(1)):
        piece = whole_at(job.schedule, rank)
        for i in range(chunk_count(piece)):
            start = chunk_start(piece, i, job.back)
            place = ragged(piece.row, job.head, start, piece.stop, job.channel, SIDE)
            if job.back:
                fill(ring, step, do, place)
            else:
                fill(ring, step, v, place)
            step += 1


@gluon.jit
def prepare(
    job: gl.tuple, keys: gl.tuple, pairs: gl.tuple, NORMALIZE: gl.constexpr, TURN: gl.constexpr
) -> None:
    """The inverse is a long chain of small products, so two warpgroups take turns at chunks."""
    steps = 0
    for rank in range(gl.program_id(1), whole_count(job.schedule), gl.num_programs(1)):
        steps += chunk_count(whole_at(job.schedule, rank))
    for step in range(TURN, steps, PREPARERS):
        if keys.filled.shape[0] % PREPARERS != 0:
            # The slot's last lap was the other's turn. It must be over before we ask for a phase.
            await_slot(pairs.drained, step, True)
        slot = await_slot(keys.filled, step, False)
        first, Q, K = slot * VECTORS, scaled_of(keys.q, slot), scaled_of(keys.k, slot)
        _, n = scale_tile(keys.k, slot, NORMALIZE)
        _, m = scale_tile(keys.q, slot, NORMALIZE)
        written = down(keys.vectors, first + BETA) * n
        erased = written * n * down(keys.vectors, first + FROM_START)
        keys.vectors.index(first + WRITE).store(written)
        keys.vectors.index(first + ERASE).store(erased)
        keys.vectors.index(first + READ).store(m)
        publish()

        QK = begin(Q, K.permute((1, 0)))
        D = decays_of(keys.vectors, first)
        QK = hopper.warpgroup_mma_wait(0, deps=(QK,))
        P = halves(QK * D)
        KK = begin(K, K.permute((1, 0)))
        D *= -(written * n)[:, None]
        KK = hopper.warpgroup_mma_wait(0, deps=(KK,))

        own = await_slot(pairs.drained, step, True)
        remainder = invert(
            KK * D,
            pairs.inverse.index(own),
            pairs.remainder.index(own),
            pairs.pairs.index(own),
            own,
        )
        pairs.remainder.index(own).store(halves(remainder))
        pairs.pairs.index(own).store(P)
        publish()
        mbarrier.arrive(pairs.filled.index(own))
