"""The scan for Hopper, in Gluon, for one gate a head: `scan.py`, as a pipeline of five partitions.

Two warps fetch, two warpgroups prepare the chunks, and one carries the state. Nothing that is
prepared goes to the GPU's memory, whose traffic is what limits the Triton kernels.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from mixkern._device.addressing import read, strided, write
from mixkern._device.gpu import cdiv
from mixkern._device.hopper import (
    acquire,
    describe_ragged,
    make_ring,
    mma_layout,
    ragged,
    release,
)
from mixkern._device.plans import launch
from mixkern._device.slots import slot_at
from mixkern._versions.triton import sync_partition
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels.configs import Pipelined
from mixkern.ops.delta_rule.kernels.decays import first_decay
from mixkern.ops.delta_rule.kernels.hopper_prepare import (
    ERASE,
    READ,
    VECTORS,
    WRITE,
    Job,
    chunk_count,
    chunk_start,
    load_keys,
    load_values,
    make_buffers,
    prepare,
)
from mixkern.ops.delta_rule.kernels.hopper_tiles import (
    DOWN,
    FROM_START,
    SIDE,
    SQUARE,
    TO_END,
    along,
    await_slot,
    begin,
    describe_trail,
    make_tiles,
    opaque,
    operand,
    scaled_of,
    send,
    state_at,
    times_rows,
    whole_decay,
    widen,
)
from mixkern.ops.delta_rule.kernels.scaling import exponent_of, next_unit, reciprocal
from mixkern.ops.delta_rule.kernels.schedule import Schedule, whole_at, whole_count
from mixkern.ops.delta_rule.kernels.trails import Trail


@gluon.jit
def _edge(
    job: gl.tuple, row: gl.tensor, K: gl.constexpr, V: gl.constexpr, KEYS: gl.constexpr
) -> gl.tuple:
    """The index and the mask of this program's part of a state at a sequence's edge."""
    channel = opaque(job.channel)
    p = channel + gl.arange(0, SIDE, gl.SliceLayout(1, mma_layout(KEYS)))[:, None]
    c = (channel >> 31) + gl.arange(0, KEYS, gl.SliceLayout(0, mma_layout(KEYS)))[None, :]
    return (row, job.head, c, p), (row >= 0) & (p < V) & (c < K)


@gluon.jit
def _take(
    state: gl.tensor, unit: gl.tensor, ring: gl.tuple, step: gl.tensor, factors: gl.tensor
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """`share_unit`, for the step's tile of v or dO times a factor for each token."""
    values = acquire(ring, step).reshape([SIDE, SIDE]).permute((1, 0)).load(SQUARE)
    size = gl.convert_layout(gl.max(gl.abs(state), 1), DOWN)
    values = widen(values) * factors
    size = gl.maximum(size, gl.max(gl.abs(values), 1) * reciprocal(unit))
    release(ring, step)
    unit, ratio = next_unit(unit, size)
    return times_rows(state, ratio), unit, times_rows(values, reciprocal(unit))


@gluon.jit
def _leave(
    trail: gl.tuple,
    job: gl.tuple,
    piece: gl.tuple,
    start: gl.tensor,
    unit: gl.tensor,
    V: gl.constexpr,
) -> None:
    p = job.channel + gl.arange(0, SIDE, DOWN)
    write(trail.units, (piece.row, start, job.head, p), exponent_of(unit), p < V)


@gluon.jit
def _finish(keys: gl.tuple, slot: gl.tensor, pairs: gl.tuple, own: gl.tensor) -> None:
    sync_partition()
    mbarrier.arrive(keys.drained.index(slot))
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
) -> None:
    """`targets` and `staging` are for o alone, or else for the trail's tokens and states."""
    g, initial, final = edges
    ring, keys, pairs = buffers
    KEYS: gl.constexpr = keys.k.shape[5]
    step = 0
    for rank in range(gl.program_id(1), whole_count(job.schedule), gl.num_programs(1)):
        piece = whole_at(job.schedule, rank)
        state = gl.zeros((SIDE, KEYS), gl.float32, mma_layout(KEYS))
        if initial is not None:
            state = read(initial, *_edge(job, piece.initial, K, V, KEYS))
            state *= first_decay(g, piece, job.head, None, K)
        unit = gl.full((SIDE,), 1.0, gl.float32, DOWN)
        for start in range(piece.start, piece.stop, SIDE):
            own, slot = await_slot(pairs.filled, step, False), await_slot(keys.filled, step, False)
            first, Ks = slot * VECTORS, scaled_of(keys.k, slot)
            place = ragged(piece.row, job.head, start, piece.stop, job.channel, SIDE)
            state, unit, values = _take(state, unit, ring, step, along(keys.vectors, first + WRITE))
            if trail is not None:
                before = slot_at(
                    trail.saved, job.schedule.sequences, piece, start, piece.initial, SIDE
                )
                send(
                    targets[1], state_at(before, job.head, job.channel), staging[1], state, False, 1
                )
            S = operand(state)
            known = begin(S, Ks.permute((1, 0)))
            state = times_rows(state, whole_decay(keys.vectors, first))
            known, S = warpgroup_mma_wait(0, deps=(known, S))

            wanted = operand(values - known * along(keys.vectors, first + ERASE))
            W = begin(wanted, pairs.inverse.index(own).permute((1, 0)))
            W = begin(wanted, pairs.remainder.index(own).permute((1, 0)), W)
            if trail is None:
                out = begin(S, scaled_of(keys.q, slot).permute((1, 0)))
                W, wanted = warpgroup_mma_wait(1, deps=(W, wanted))
                written, leaving = (
                    operand(W),
                    operand(W * along(keys.vectors, first + TO_END), KEYS),
                )
                out, S = warpgroup_mma_wait(0, deps=(out, S))
                out *= along(keys.vectors, first + FROM_START)
                out = begin(written, pairs.pairs.index(own).permute((1, 0)), out)
                added = begin(leaving, Ks, state)
                out, written = warpgroup_mma_wait(1, deps=(out, written))
                out = times_rows(out * along(keys.vectors, first + READ), unit * scale)
                send(targets[0], place, staging[0], out, True, 0)
            else:
                W, wanted = warpgroup_mma_wait(0, deps=(W, wanted))
                leaving = operand(W * along(keys.vectors, first + TO_END), KEYS)
                added = begin(leaving, Ks, state)
                send(targets[0], place, staging[0], W, True, 1)
                _leave(trail, job, piece, start, unit, V)
            state, leaving = warpgroup_mma_wait(0, deps=(added, leaving))
            _finish(keys, slot, pairs, own)
            step += 1
        if final is not None:
            where, mask = _edge(job, piece.final, K, V, KEYS)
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
) -> None:
    """`targets` and `staging` are for the trail's tokens and states, and for dv."""
    g, dinitial, dfinal = edges
    ring, keys, pairs = buffers
    KEYS: gl.constexpr = keys.k.shape[5]
    step = 0
    for rank in range(gl.program_id(1), whole_count(job.schedule), gl.num_programs(1)):
        piece = whole_at(job.schedule, rank)
        state = gl.zeros((SIDE, KEYS), gl.float32, mma_layout(KEYS))
        if dfinal is not None:
            state = read(dfinal, *_edge(job, piece.final, K, V, KEYS))
        unit = gl.full((SIDE,), 1.0, gl.float32, DOWN)
        for i in range(chunk_count(piece)):
            start = chunk_start(piece, i, True)
            own, slot = await_slot(pairs.filled, step, False), await_slot(keys.filled, step, False)
            first, Ks = slot * VECTORS, scaled_of(keys.k, slot)
            place = ragged(piece.row, job.head, start, piece.stop, job.channel, SIDE)
            state, unit, G = _take(
                state, unit, ring, step, along(keys.vectors, first + READ) * scale
            )
            seen, plain = operand(G * along(keys.vectors, first + FROM_START), KEYS), operand(G)
            dS = operand(state)
            after = slot_at(
                trail.saved, job.schedule.sequences, piece, start + SIDE, piece.final, SIDE
            )
            send(targets[1], state_at(after, job.head, job.channel), staging[1], state, False, 2)
            dW = begin(dS, Ks.permute((1, 0)))
            state = times_rows(state, whole_decay(keys.vectors, first))
            dW, dS = warpgroup_mma_wait(0, deps=(dW, dS))

            dW = begin(plain, pairs.pairs.index(own), dW * along(keys.vectors, first + TO_END))
            added = begin(seen, scaled_of(keys.q, slot), state)
            dW, plain = warpgroup_mma_wait(1, deps=(dW, plain))
            total = operand(dW)
            Z = begin(total, pairs.remainder.index(own), begin(total, pairs.inverse.index(own)))
            Z, state, total, seen = warpgroup_mma_wait(0, deps=(Z, added, total, seen))
            erased = operand(Z * -along(keys.vectors, first + ERASE), KEYS)
            added = begin(erased, Ks, state)
            send(targets[0], place, staging[0], Z, True, 2)
            dv = times_rows(Z * along(keys.vectors, first + WRITE), unit)
            state, erased = warpgroup_mma_wait(0, deps=(added, erased))
            _finish(keys, slot, pairs, own)
            send(targets[2], place, staging[2], dv, True, 2)
            _leave(trail, job, piece, start, unit, V)
            step += 1
        if dinitial is not None:
            where, mask = _edge(job, piece.initial, K, V, KEYS)
            state = times_rows(state, unit * first_decay(g, piece, job.head, None, K))
            write(dinitial, where, state, mask)
    tma.store_wait(0)


@gluon.jit
def _either_way(
    forward: gl.tuple,
    back: gl.tuple,
    staging: gl.tuple,
    job: gl.tuple,
    buffers: gl.tuple,
    scale: gl.tensor,
    K: gl.constexpr,
    V: gl.constexpr,
) -> None:
    if job.back:
        _retreat(back[0], back[1], staging, back[2], job, buffers, scale, K, V)
    else:
        _advance(forward[0], forward[1], staging, forward[2], job, buffers, scale, K, V)


@gluon.jit
def _part(program: gl.tensor, group: gl.tensor, V: gl.constexpr) -> tuple[Any, Any, Any]:
    parts: gl.constexpr = (V + SIDE - 1) // SIDE
    return program // parts, program // parts // group, program % parts * SIDE


@gluon.jit(do_not_specialize=["group"])
def hopper_outputs_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    g: gl.tuple,
    beta: gl.tuple,
    o: tma.tensor_descriptor,
    initial: gl.tuple,
    final: gl.tuple,
    schedule: gl.tuple,
    group: gl.tensor,
    scale: gl.tensor,
    K: gl.constexpr,
    V: gl.constexpr,
    NORMALIZE: gl.constexpr,
    KEY_SLOTS: gl.constexpr,
    VALUE_SLOTS: gl.constexpr,
) -> None:
    head, key_head, channel = _part(gl.program_id(0), group, V)
    job = Job(head, key_head, channel, False, schedule)
    keys, pairs = make_buffers(q, KEY_SLOTS)
    ring, staging = make_ring(v, VALUE_SLOTS, 1), (make_tiles(o, 1),)
    buffers = (ring, keys, pairs)
    gl.warp_specialize(
        [
            (_advance, ((g, initial, final), (o,), staging, None, job, buffers, scale, K, V)),
            (prepare, (job, keys, pairs, NORMALIZE, gl.constexpr(0))),
            (prepare, (job, keys, pairs, NORMALIZE, gl.constexpr(1))),
            (load_keys, ((q, k, g, beta), job, keys)),
            (load_values, (v, v, job, ring)),
        ],
        [4, 4, 1, 1],  # warps of the partitions after the first
        [128, 128, 40, 40],  # and their registers
    )


@gluon.jit(do_not_specialize=["group"])
def hopper_trails_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    g: gl.tuple,
    beta: gl.tuple,
    do: tma.tensor_descriptor,
    dv: tma.tensor_descriptor,
    W: tma.tensor_descriptor,
    S: tma.tensor_descriptor,
    Z: tma.tensor_descriptor,
    dS: tma.tensor_descriptor,
    initial: gl.tuple,
    dinitial: gl.tuple,
    dfinal: gl.tuple,
    forward: gl.tuple,
    back: gl.tuple,
    schedule: gl.tuple,
    group: gl.tensor,
    scale: gl.tensor,
    K: gl.constexpr,
    V: gl.constexpr,
    NORMALIZE: gl.constexpr,
    KEY_SLOTS: gl.constexpr,
    VALUE_SLOTS: gl.constexpr,
) -> None:
    """Half of the programs go back, and the other half forward."""
    half = gl.num_programs(0) // 2
    head, key_head, channel = _part(gl.program_id(0) % half, group, V)
    job = Job(head, key_head, channel, gl.program_id(0) < half, schedule)
    keys, pairs = make_buffers(q, KEY_SLOTS)
    ring = make_ring(v, VALUE_SLOTS, 1)
    staging = (make_tiles(W, 1), make_tiles(S, 1), make_tiles(dv, 1))
    ahead, behind = (
        ((g, initial, None), (W, S), forward),
        ((g, dinitial, dfinal), (Z, dS, dv), back),
    )
    gl.warp_specialize(
        [
            (_either_way, (ahead, behind, staging, job, (ring, keys, pairs), scale, K, V)),
            (prepare, (job, keys, pairs, NORMALIZE, gl.constexpr(0))),
            (prepare, (job, keys, pairs, NORMALIZE, gl.constexpr(1))),
            (load_keys, ((q, k, g, beta), job, keys)),
            (load_values, (v, do, job, ring)),
        ],
        [4, 4, 1, 1],
        [128, 128, 40, 40],
    )


def _launch(
    kernel: Any, ways: int, call: Rule, own: tuple[Any, ...], schedule: Schedule, config: Pipelined
) -> None:
    (Hk, K), (H, V), side = call.k.shape[2:], call.v.shape[2:], config.chunk
    launch(
        kernel,
        (ways * H * cdiv(V, side), config.lanes),
        *(describe_ragged(x, side, config.keys) for x in (call.q, call.k)),
        *(describe_ragged(call.v, side, side), strided(call.g), strided(call.beta), *own),
        *(schedule, H // Hk, call.scale, K, V, call.normalize),
        *(config.key_slots, config.value_slots),
        num_warps=4,
        maxnreg=128,
    )


def fill_outputs(
    call: Rule, o: Tensor, final: Tensor | None, schedule: Schedule, config: Pipelined
) -> None:
    own = describe_ragged(o, config.chunk, config.chunk), strided(call.initial), strided(final)
    _launch(hopper_outputs_kernel, 1, call, own, schedule, config)


def fill_trails(
    call: Rule,
    tensors: tuple[Any, ...],
    trails: tuple[Trail, Trail],
    schedule: Schedule,
    config: Pipelined,
) -> None:
    """`tensors` are do, dv, dinitial and dfinal, of which it fills the middle two."""
    (do, dv, dinitial, dfinal), K, V = tensors, call.k.shape[3], call.v.shape[3]
    own = (
        *(describe_ragged(x, config.chunk, config.chunk) for x in (do, dv)),
        *(part for trail in trails for part in describe_trail(trail, K, V, config.keys)),
        *map(strided, (call.initial, dinitial, dfinal)),
        *trails,
    )
    _launch(hopper_trails_kernel, 2, call, own, schedule, config)
