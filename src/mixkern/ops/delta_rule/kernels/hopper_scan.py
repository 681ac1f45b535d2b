"""`scan.py` for Hopper, in Gluon. One partition carries the state, and others feed it.

With one gate a head and enough programs to fill the chip, a warpgroup prepares each chunk just
ahead of the state. Nothing that is prepared then goes through the GPU's memory. Otherwise the
chunks are prepared first, by the whole chip, and only fetched here.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from mixkern._device.addressing import read, strided, write
from mixkern._device.gpu import cdiv
from mixkern._device.hopper import acquire, make_ring, release
from mixkern._device.plans import launch
from mixkern._device.slots import Saved, slot_at
from mixkern._versions.triton import sync_partition
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels.chunks import (
    ERASE,
    FROM_START,
    TO_END,
    WRITE,
    Chunks,
)
from mixkern.ops.delta_rule.kernels.configs import Pipelined
from mixkern.ops.delta_rule.kernels.decays import first_decay
from mixkern.ops.delta_rule.kernels.hopper_feed import (
    Job,
    chunk_count,
    chunk_start,
    load_keys,
    load_prepared,
    load_values,
    make_buffers,
    prepare,
    scale_keys,
    step_count,
)
from mixkern.ops.delta_rule.kernels.hopper_prepare import describe_chunks
from mixkern.ops.delta_rule.kernels.hopper_ragged import SIDE, describe_ragged, ragged
from mixkern.ops.delta_rule.kernels.hopper_tiles import (
    READ,
    SWIZZLED,
    VECTORS,
    along,
    await_slot,
    begin,
    describe_trail,
    halves,
    make_squares,
    opaque,
    operand,
    publish,
    scaled_of,
    send,
    state_at,
    tall,
    times_rows,
    whole_decay,
    widen,
)
from mixkern.ops.delta_rule.kernels.scaling import exponent_of, next_unit, reciprocal
from mixkern.ops.delta_rule.kernels.schedule import Schedule, whole_at, whole_count
from mixkern.ops.delta_rule.kernels.trails import Trail

LEAD = gl.constexpr(2)  # the next chunk is being prepared, so the one after it is scaled


@gluon.jit
def _edge(
    job: gl.tuple, row: gl.tensor, state: gl.tensor, K: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """The index and the mask of this program's part of a state at a sequence's edge."""
    channel = opaque(job.channel)
    p = channel + gl.arange(0, state.shape[0], gl.SliceLayout(1, state.type.layout))[:, None]
    c = gl.arange(0, state.shape[1], gl.SliceLayout(0, state.type.layout))[None, :] + (
        channel >> 31
    )
    return (row, job.head, c, p), (row >= 0) & (p < V) & (c < K)


@gluon.jit
def _nothing(ring: gl.tuple, keys: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    """A state of zeros, and its unit."""
    VALUES: gl.constexpr = ring.tiles.shape[5]
    KEYS: gl.constexpr = keys.k.shape[5]
    unit = gl.full((VALUES,), 1.0, gl.float32, gl.SliceLayout(1, tall(SIDE, gl.num_warps())))
    return gl.zeros((VALUES, KEYS), gl.float32, tall(KEYS, gl.num_warps())), unit


@gluon.jit
def _take(
    state: gl.tensor, unit: gl.tensor, ring: gl.tuple, step: gl.tensor, factors: gl.tensor
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """`share_unit`, for the step's tile of v or dO times a factor for each token.

    In place of the state, it returns the factor that converts that.
    """
    tile = acquire(ring, opaque(step)).reshape([SIDE, state.shape[0]]).permute((1, 0))
    values = widen(tile.load(tall(SIDE, gl.num_warps()))) * factors
    size = gl.convert_layout(gl.max(gl.abs(state), 1), unit.type.layout)
    unit, ratio = next_unit(unit, gl.maximum(size, gl.max(gl.abs(values), 1) * reciprocal(unit)))
    release(ring, step)
    return ratio, unit, times_rows(values, reciprocal(unit))


@gluon.jit
def _left(state: gl.tensor, staging: gl.shared_memory_descriptor, STAGED: gl.constexpr) -> Any:
    """The state as a left factor. Two warpgroups have no registers to spare for that."""
    if gl.num_warps() == 4:
        return operand(state)
    else:
        if not STAGED:
            staging.store(state)
            publish()
        return staging


@gluon.jit
def _gated(x: gl.tensor, keys: gl.tuple, index: gl.tensor, BY_CHANNEL: gl.constexpr) -> gl.tensor:
    """With a gate for each channel, e and f are already in the queries and keys."""
    return x if BY_CHANNEL else x * along(keys.vectors, index)


@gluon.jit
def _decayed(
    state: gl.tensor, ratio: gl.tensor, keys: gl.tuple, slot: gl.tensor, BY_CHANNEL: gl.constexpr
) -> gl.tensor:
    """In one step if possible, which leaves the state in its registers."""
    if BY_CHANNEL:
        return times_rows(state, ratio) * along(keys.decays, slot)
    else:
        return times_rows(state, ratio * whole_decay(keys.vectors, slot * VECTORS))


@gluon.jit
def _leave(
    trail: gl.tuple,
    job: gl.tuple,
    piece: gl.tuple,
    start: gl.tensor,
    unit: gl.tensor,
    V: gl.constexpr,
) -> None:
    p = opaque(job.channel) + gl.arange(0, unit.shape[0], unit.type.layout)
    write(trail.units, (piece.row, start, job.head, p), exponent_of(unit), p < V)


@gluon.jit
def _scale_ahead(
    keys: gl.tuple, step: gl.tensor, steps: gl.tensor, NORMALIZE: gl.constexpr, FUSED: gl.constexpr
) -> None:
    """Preparing takes longer than carrying the state, so the carrier does its first part."""
    if FUSED:
        if step < steps:
            scale_keys(keys, step, NORMALIZE)


@gluon.jit
def _await_chunk(keys: gl.tuple, pairs: gl.tuple, step: gl.tensor, FUSED: gl.constexpr) -> gl.tuple:
    """The slots of its pairs and of its keys."""
    own = await_slot(pairs.filled, step, False)
    return own, await_slot(keys.filled, step, False) if FUSED else own


@gluon.jit
def _finish(
    keys: gl.tuple, slot: gl.tensor, pairs: gl.tuple, own: gl.tensor, FUSED: gl.constexpr
) -> None:
    sync_partition()
    mbarrier.arrive(keys.drained.index(slot))
    if FUSED:
        mbarrier.arrive(pairs.drained.index(own))


@gluon.jit
def _advance(
    edges: gl.tuple,
    targets: gl.tuple,
    staging: gl.tuple,
    trail: gl.tuple,
    job: gl.tuple,
    buffers: gl.tuple,
    scale: gl.tensor,
    K: gl.constexpr,
    V: gl.constexpr,
    NORMALIZE: gl.constexpr,
    FUSED: gl.constexpr,
) -> None:
    """`targets` are for o, or else for the trail's tokens and states."""
    g, initial, final = edges
    ring, keys, pairs = buffers
    BY_CHANNEL: gl.constexpr = len(g.strides) == 4
    KEYS: gl.constexpr = keys.k.shape[5]
    step, steps = 0, step_count(job)
    for first_steps in range(LEAD):
        _scale_ahead(keys, first_steps, steps, NORMALIZE, FUSED)
    for rank in range(gl.program_id(1), whole_count(job.schedule), gl.num_programs(1)):
        piece = whole_at(job.schedule, rank)
        state, unit = _nothing(ring, keys)
        if initial is not None:
            where, mask = _edge(job, piece.initial, state, K, V)
            state = read(initial, where, mask) * first_decay(g, piece, job.head, where[2], K)
        for start in range(piece.start, piece.stop, SIDE):
            own, slot = _await_chunk(keys, pairs, step, FUSED)
            first = slot * VECTORS
            place = ragged(job.schedule.sequences, piece, start, job.head, job.channel)
            ratio, unit, values = _take(state, unit, ring, step, along(keys.vectors, first + WRITE))
            rounded = halves(times_rows(state, ratio))
            if trail is not None:
                before = slot_at(
                    trail.saved, job.schedule.sequences, piece, start, piece.initial, SIDE
                )
                send(
                    targets[1],
                    state_at(before, job.head, job.channel),
                    staging[1],
                    rounded,
                    False,
                    1,
                )
            S = _left(rounded, staging[1], trail is not None)
            known = begin(S, scaled_of(keys.k, slot).permute((1, 0)))
            state = _decayed(state, ratio, keys, slot, BY_CHANNEL)
            known, S = warpgroup_mma_wait(0, deps=(known, S))
            wanted = operand(values - known * along(keys.vectors, first + ERASE))
            W = begin(wanted, pairs.inverse.index(own).permute((1, 0)))
            W = begin(wanted, pairs.remainder.index(own).permute((1, 0)), W)
            if trail is None:
                out = begin(S, scaled_of(keys.q, slot).permute((1, 0)))
            W, wanted = warpgroup_mma_wait(1 if trail is None else 0, deps=(W, wanted))

            leaving = operand(_gated(W, keys, first + TO_END, BY_CHANNEL), KEYS)
            if trail is None:
                written = operand(W)
                out, S = warpgroup_mma_wait(0, deps=(out, S))
                out = _gated(out, keys, first + FROM_START, BY_CHANNEL)
                out = begin(written, pairs.pairs.index(own).permute((1, 0)), out)
                added = begin(leaving, scaled_of(keys.leaving, slot), state)
                out, written = warpgroup_mma_wait(1, deps=(out, written))
                out = times_rows(out * along(keys.vectors, first + READ), unit * scale)
                send(targets[0], place, staging[0], out, True, 0)
            else:
                added = begin(leaving, scaled_of(keys.leaving, slot), state)
                send(targets[0], place, staging[0], halves(W), True, 1)
                _leave(trail, job, piece, start, unit, V)
            state, leaving = warpgroup_mma_wait(0, deps=(added, leaving))
            _finish(keys, slot, pairs, own, FUSED)
            _scale_ahead(keys, step + LEAD, steps, NORMALIZE, FUSED)
            step += 1
        if final is not None:
            where, mask = _edge(job, piece.final, state, K, V)
            write(final, where, times_rows(state, unit), mask)
    tma.store_wait(0)


@gluon.jit
def _retreat(
    edges: gl.tuple,
    targets: gl.tuple,
    staging: gl.tuple,
    trail: gl.tuple,
    job: gl.tuple,
    buffers: gl.tuple,
    scale: gl.tensor,
    K: gl.constexpr,
    V: gl.constexpr,
    NORMALIZE: gl.constexpr,
    FUSED: gl.constexpr,
) -> None:
    """`targets` are for the trail's tokens and states, and for dv."""
    g, dinitial, dfinal = edges
    ring, keys, pairs = buffers
    BY_CHANNEL: gl.constexpr = len(g.strides) == 4
    KEYS: gl.constexpr = keys.k.shape[5]
    step, steps = 0, step_count(job)
    for first_steps in range(LEAD):
        _scale_ahead(keys, first_steps, steps, NORMALIZE, FUSED)
    for rank in range(gl.program_id(1), whole_count(job.schedule), gl.num_programs(1)):
        piece = whole_at(job.schedule, rank)
        state, unit = _nothing(ring, keys)
        if dfinal is not None:
            state = read(dfinal, *_edge(job, piece.final, state, K, V))
        for i in range(chunk_count(piece)):
            start = chunk_start(piece, i, True)
            own, slot = _await_chunk(keys, pairs, step, FUSED)
            first = slot * VECTORS
            place = ragged(job.schedule.sequences, piece, start, job.head, job.channel)
            ratio, unit, G = _take(
                state, unit, ring, step, along(keys.vectors, first + READ) * scale
            )
            plain, seen = operand(G), operand(_gated(G, keys, first + FROM_START, BY_CHANNEL), KEYS)
            rounded = halves(times_rows(state, ratio))
            after = slot_at(
                trail.saved, job.schedule.sequences, piece, start + SIDE, piece.final, SIDE
            )
            send(
                targets[1],
                state_at(after, job.head, job.channel),
                staging[1],
                rounded,
                False,
                2,
            )
            dS = _left(rounded, staging[1], True)
            dW = begin(dS, scaled_of(keys.leaving, slot).permute((1, 0)))
            state = _decayed(state, ratio, keys, slot, BY_CHANNEL)
            dW, dS = warpgroup_mma_wait(0, deps=(dW, dS))
            dW = _gated(dW, keys, first + TO_END, BY_CHANNEL)

            dW = begin(plain, pairs.pairs.index(own), dW)
            added = begin(seen, scaled_of(keys.q, slot), state)
            dW, plain = warpgroup_mma_wait(1, deps=(dW, plain))
            total = operand(dW)
            Z = begin(total, pairs.remainder.index(own), begin(total, pairs.inverse.index(own)))
            Z, state, total, seen = warpgroup_mma_wait(0, deps=(Z, added, total, seen))
            erased = operand(Z * -along(keys.vectors, first + ERASE), KEYS)
            added = begin(erased, scaled_of(keys.k, slot), state)
            send(targets[0], place, staging[0], halves(Z), True, 1)
            dv = times_rows(Z * along(keys.vectors, first + WRITE), unit)
            state, erased = warpgroup_mma_wait(0, deps=(added, erased))
            _finish(keys, slot, pairs, own, FUSED)
            send(targets[2], place, staging[0], dv, True, 0)
            _leave(trail, job, piece, start, unit, V)
            _scale_ahead(keys, step + LEAD, steps, NORMALIZE, FUSED)
            step += 1
        if dinitial is not None:
            where, mask = _edge(job, piece.initial, state, K, V)
            state = times_rows(state, unit) * first_decay(g, piece, job.head, where[2], K)
            write(dinitial, where, state, mask)
    tma.store_wait(0)


@gluon.jit
def _carry(
    forward: gl.tuple,
    back: gl.tuple,
    staging: gl.tuple,
    job: gl.tuple,
    buffers: gl.tuple,
    scale: gl.tensor,
    K: gl.constexpr,
    V: gl.constexpr,
    NORMALIZE: gl.constexpr,
    FUSED: gl.constexpr,
) -> None:
    if back[2] is None:
        _advance(forward[0], forward[1], staging, None, job, buffers, scale, K, V, NORMALIZE, FUSED)
    elif job.back:
        _retreat(back[0], back[1], staging, back[2], job, buffers, scale, K, V, NORMALIZE, FUSED)
    else:
        _advance(
            forward[0], forward[1], staging, forward[2], job, buffers, scale, K, V, NORMALIZE, FUSED
        )


@gluon.jit(do_not_specialize=["group"])
def hopper_scan_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    leaving: tma.tensor_descriptor,
    inverse: tma.tensor_descriptor,
    remainder: tma.tensor_descriptor,
    P: tma.tensor_descriptor,
    norms: gl.tuple,
    gates: gl.tuple,
    decay: gl.tuple,
    v: tma.tensor_descriptor,
    g: gl.tuple,
    beta: gl.tuple,
    initial: gl.tuple,
    schedule: gl.tuple,
    group: gl.tensor,
    scale: gl.tensor,
    K: gl.constexpr,
    V: gl.constexpr,
    NORMALIZE: gl.constexpr,
    FUSED: gl.constexpr,
    KEY_SLOTS: gl.constexpr,
    VALUE_SLOTS: gl.constexpr,
    out: tma.tensor_descriptor,
    final: gl.tuple,
    S: tma.tensor_descriptor,
    Z: tma.tensor_descriptor,
    dS: tma.tensor_descriptor,
    do: tma.tensor_descriptor,
    dv: tma.tensor_descriptor,
    dinitial: gl.tuple,
    dfinal: gl.tuple,
    forward: gl.tuple,
    back: gl.tuple,
) -> None:
    """`out` is o, or else W. Then half of the programs go back, and the other half forward."""
    VALUES: gl.constexpr = v.block_shape[4]
    TRAILS: gl.constexpr = back is not None
    parts: gl.constexpr = (V + VALUES - 1) // VALUES
    returns, program = (
        gl.program_id(0) % 2 == 1 if TRAILS else False,
        gl.program_id(0) // (1 + TRAILS),
    )
    job = Job(
        program // parts, program // parts // group, program % parts * VALUES, returns, schedule
    )
    keys, pairs = make_buffers(q, KEY_SLOTS, FUSED, len(g.strides) == 4)
    ring = make_ring(v, VALUE_SLOTS, 1)
    SHAPE: gl.constexpr = [VALUES, q.block_shape[4]]
    staging = (
        gl.allocate_shared_memory(gl.float16, [SIDE, VALUES], SWIZZLED),
        gl.allocate_shared_memory(gl.float16, SHAPE, SWIZZLED),
    )
    ahead, behind = (
        ((g, initial, final), (out, S), forward),
        ((g, dinitial, dfinal), (Z, dS, dv), back),
    )
    buffers, second = (ring, keys, pairs), do if TRAILS else v
    if not FUSED:
        sources = (q, k, leaving, inverse, remainder, P, norms, gates)
        gl.warp_specialize(
            [
                (_carry, (ahead, behind, staging, job, buffers, scale, K, V, NORMALIZE, FUSED)),
                (load_prepared, (sources, decay, job, keys, pairs, K, TRAILS)),
                (load_values, (v, second, job, ring)),
            ],
            [1, 1],  # warps of the partitions after the first
            [72, 72],  # and their registers
        )
    else:
        gl.warp_specialize(
            [
                (_carry, (ahead, behind, staging, job, buffers, scale, K, V, NORMALIZE, FUSED)),
                (prepare, (job, keys, pairs, make_squares(1).index(0))),
                (load_keys, ((q, k, g, beta), job, keys)),
                (load_values, (v, second, job, ring)),
            ],
            [4, 1, 1],
            [112, 32, 32],
        )


def _launch(
    call: Rule,
    ways: int,
    own: tuple[Any, ...],
    prepared: tuple[Chunks, Saved] | None,
    schedule: Schedule,
    config: Pipelined,
) -> None:
    (Hk, K), (H, V) = call.k.shape[2:], call.v.shape[2:]
    if prepared is None:
        chunks = *(describe_ragged(x, config.keys) for x in (call.q, call.k)), *[None] * 7
    else:
        chunks = *describe_chunks(prepared[0], config.keys), prepared[1]
    launch(
        hopper_scan_kernel,
        (ways * H * cdiv(V, config.values), config.lanes),
        *(*chunks, describe_ragged(call.v, config.values)),
        *map(strided, (call.g, call.beta, call.initial)),
        *(schedule, H // Hk, call.scale, K, V, call.normalize),
        *(config.fused, config.key_slots, config.value_slots, *own),
        num_warps=config.values // 16,
        maxnreg=128 if config.fused else 160,
    )


def fill_outputs(
    call: Rule,
    o: Tensor,
    final: Tensor | None,
    prepared: tuple[Chunks, Saved] | None,
    schedule: Schedule,
    config: Pipelined,
) -> None:
    own = describe_ragged(o, config.values), strided(final), *[None] * 9
    _launch(call, 1, own, prepared, schedule, config)


def fill_trails(
    call: Rule,
    tensors: tuple[Any, ...],
    trails: tuple[Trail, Trail],
    prepared: tuple[Chunks, Saved] | None,
    schedule: Schedule,
    config: Pipelined,
) -> None:
    """`tensors` are do, dv, dinitial and dfinal, of which it fills the middle two."""
    (do, dv, dinitial, dfinal), K, V = tensors, call.k.shape[3], call.v.shape[3]
    (W, S), (Z, dS) = (describe_trail(x, K, V, config.keys, config.values) for x in trails)
    flows = (describe_ragged(x, config.values) for x in (do, dv))
    own = W, None, S, Z, dS, *flows, strided(dinitial), strided(dfinal), *trails
    _launch(call, 2, own, prepared, schedule, config)
