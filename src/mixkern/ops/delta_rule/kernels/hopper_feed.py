"""The partitions that run ahead of the Hopper scan, and put `Chunks` in shared memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from mixkern._device.addressing import at
from mixkern._device.hopper import fill, make_barriers
from mixkern._device.slots import slot_at
from mixkern._versions.triton import copy_to_shared, sync_partition, tma_load
from mixkern.ops.delta_rule.kernels.chunks import ERASE, FROM_START, Q_FACTOR, RATE, TO_END, WRITE
from mixkern.ops.delta_rule.kernels.hopper_pairs import invert, pairs_by_head
from mixkern.ops.delta_rule.kernels.hopper_ragged import SIDE, ragged
from mixkern.ops.delta_rule.kernels.hopper_tiles import (
    BETA,
    READ,
    VECTORS,
    await_slot,
    block_of,
    down,
    gates_of,
    halves,
    make_squares,
    make_tiles,
    make_vectors,
    publish,
    put_vectors,
    scale_tile,
    scaled_of,
)
from mixkern.ops.delta_rule.kernels.schedule import whole_at, whole_count


class Job(NamedTuple):
    head: Any
    key_head: Any
    channel: Any  # the first of this program's value channels
    back: Any  # whether it walks from a sequence's end
    schedule: Any


class Keys(NamedTuple):
    """Named as in `Chunks`, like `Pairs`."""

    q: Any
    k: Any
    leaving: Any
    vectors: Any
    decays: Any  # with a gate for each channel, the chunk's whole decay
    filled: Any
    scaled: Any
    drained: Any


class Pairs(NamedTuple):
    inverse: Any
    remainder: Any
    pairs: Any
    filled: Any
    drained: Any


@gluon.jit
def make_buffers(
    q: tma.tensor_descriptor, SLOTS: gl.constexpr, FUSED: gl.constexpr, BY_CHANNEL: gl.constexpr
) -> tuple[Keys, Pairs]:
    """Unless FUSED, a chunk's two parts come and go together."""
    k, vectors = make_tiles(q, SLOTS), make_vectors(SLOTS * VECTORS)
    filled = make_barriers(SLOTS, 1 if FUSED else 33)  # also each thread that copies vectors
    keys = Keys(
        make_tiles(q, SLOTS),
        k,
        make_tiles(q, SLOTS) if BY_CHANNEL else k,
        vectors,
        make_vectors(SLOTS, q.block_shape[4]) if BY_CHANNEL else vectors,
        filled,
        # A barrier that nothing waits on lends its memory to a tile, and spoils that tile when the
        # GPU switches between processes.
        make_barriers(SLOTS, 1) if FUSED else filled,
        make_barriers(SLOTS, 1),
    )
    COUNT: gl.constexpr = 2 if FUSED else SLOTS
    pairs = Pairs(
        make_squares(COUNT),
        make_squares(COUNT),
        make_squares(COUNT),
        make_barriers(COUNT, 1) if FUSED else keys.filled,
        make_barriers(COUNT, 1) if FUSED else keys.drained,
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
            put_vectors(keys.vectors, slot * VECTORS + FROM_START, gates)
            sync_partition()
            filled = keys.filled.index(slot)
            place = ragged(job.schedule.sequences, piece, start, job.key_head, 0)
            mbarrier.expect(filled, 2 * q.block_type.nbytes)
            tma_load(k, place, filled, keys.k.index(slot))
            tma_load(q, place, filled, keys.q.index(slot))
            step += 1


@gluon.jit
def _copy_plane(
    vector: gl.shared_memory_descriptor,
    planes: gl.tuple,
    where: gl.tuple,
    PLANE: gl.constexpr,
    live: gl.tensor,
) -> None:
    copy_to_shared(vector, at(planes, (where[0], where[1], where[2], PLANE)), live)


@gluon.jit
def load_prepared(
    sources: gl.tuple,
    decay: gl.tuple,
    job: gl.tuple,
    keys: gl.tuple,
    pairs: gl.tuple,
    K: gl.constexpr,
    TRAILS: gl.constexpr,
) -> None:
    q, k, leaving, inverse, remainder, P, norms, gates = sources
    BY_CHANNEL: gl.constexpr = len(decay.states.strides) == 3
    WARP: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    step = 0
    for rank in range(gl.program_id(1), whole_count(job.schedule), gl.num_programs(1)):
        piece = whole_at(job.schedule, rank)
        for i in range(chunk_count(piece)):
            start, slot = chunk_start(piece, i, job.back), await_slot(keys.drained, step, True)
            first, filled = slot * VECTORS, keys.filled.index(slot)
            tokens = start + gl.arange(0, SIDE, WARP)
            # Past its end a sequence's last token stands in, as `whole_decay` expects.
            live, tokens = tokens < piece.stop, gl.minimum(tokens, piece.stop - 1)
            where, shared = (piece.row, tokens, job.head), (piece.row, tokens, job.key_head)
            _copy_plane(keys.vectors.index(first + READ), norms, shared, Q_FACTOR, live)
            _copy_plane(keys.vectors.index(first + WRITE), gates, where, WRITE, live)
            if BY_CHANNEL:
                _copy_plane(keys.vectors.index(first + ERASE), gates, where, RATE, live)
                c = gl.arange(0, keys.decays.shape[1], WARP)
                own = slot_at(decay, job.schedule.sequences, piece, start, piece.initial, SIDE)
                whole = at(decay.states, (own, job.head, c))
                copy_to_shared(keys.decays.index(slot), whole, (own >= 0) & (c < K))
            else:
                _copy_plane(keys.vectors.index(first + ERASE), gates, where, ERASE, live)
                _copy_plane(keys.vectors.index(first + TO_END), gates, where, TO_END, live)
                _copy_plane(keys.vectors.index(first + FROM_START), gates, where, FROM_START, None)
            async_copy.mbarrier_arrive(filled, increment_count=False)

            place = ragged(job.schedule.sequences, piece, start, job.head, 0)
            rows = ragged(
                job.schedule.sequences, piece, start, job.head if BY_CHANNEL else job.key_head, 0
            )
            SIZE: gl.constexpr = (1 + BY_CHANNEL) * k.block_type.nbytes + 2 * P.block_type.nbytes
            if job.back | (not TRAILS):
                mbarrier.expect(filled, SIZE + q.block_type.nbytes + P.block_type.nbytes)
                tma_load(q, rows, filled, keys.q.index(slot))
                tma_load(P, place, filled, block_of(pairs.pairs.index(slot), P))
            else:
                mbarrier.expect(filled, SIZE)
            tma_load(k, rows, filled, keys.k.index(slot))
            if BY_CHANNEL:
                tma_load(leaving, rows, filled, keys.leaving.index(slot))
            tma_load(inverse, place, filled, block_of(pairs.inverse.index(slot), P))
            tma_load(remainder, place, filled, block_of(pairs.remainder.index(slot), P))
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
            place = ragged(job.schedule.sequences, piece, start, job.head, job.channel)
            if job.back:
                fill(ring, step, do, place)
            else:
                fill(ring, step, v, place)
            step += 1


@gluon.jit
def step_count(job: gl.tuple) -> gl.tensor:
    steps = 0
    for rank in range(gl.program_id(1), whole_count(job.schedule), gl.num_programs(1)):
        steps += chunk_count(whole_at(job.schedule, rank))
    return steps


@gluon.jit
def scale_keys(keys: gl.tuple, step: gl.tensor, NORMALIZE: gl.constexpr) -> None:
    """Scale a chunk's q and k, and finish its vectors."""
    slot = await_slot(keys.filled, step, False)
    first = slot * VECTORS
    _, n = scale_tile(keys.k, slot, NORMALIZE)
    _, m = scale_tile(keys.q, slot, NORMALIZE)
    written = keys.vectors.index(first + BETA).load(n.type.layout) * n
    e = keys.vectors.index(first + FROM_START).load(n.type.layout)
    put_vectors(keys.vectors, first + WRITE, (written, written * n, written * n * e))
    keys.vectors.index(first + READ).store(m)
    publish()
    mbarrier.arrive(keys.scaled.index(slot))


@gluon.jit
def prepare(
    job: gl.tuple, keys: gl.tuple, pairs: gl.tuple, scratch: gl.shared_memory_descriptor
) -> None:
    for step in range(step_count(job)):
        slot = await_slot(keys.scaled, step, False)
        first, Q, K = slot * VECTORS, scaled_of(keys.q, slot), scaled_of(keys.k, slot)
        P, N = pairs_by_head(Q, K, keys.vectors, first, down(keys.vectors, first + RATE))
        own = await_slot(pairs.drained, step, True)
        pairs.pairs.index(own).store(P)
        low = pairs.remainder.index(own)
        low.store(halves(invert(N, pairs.inverse.index(own), low, scratch, own)))
        publish()
        mbarrier.arrive(pairs.filled.index(own))
