"""The serial part: a program carries some value channels of one head's state along a sequence.

Everything is transposed, with a row for each value channel. The state is then the left factor of
its products and never leaves registers, and each row has its own unit (see `share_unit`).
"""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import load, read, strided, write
from mixkern._device.arithmetic import dot
from mixkern._device.gpu import cdiv
from mixkern._device.pieces import MAX_PROGRAMS
from mixkern._device.plans import launch
from mixkern._device.slots import Saved, slot_at
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels import configs
from mixkern.ops.delta_rule.kernels.chunks import (
    ERASE,
    FROM_START,
    Q_FACTOR,
    RATE,
    TO_END,
    WRITE,
    Chunks,
    read_plane,
)
from mixkern.ops.delta_rule.kernels.decays import first_decay
from mixkern.ops.delta_rule.kernels.scaling import exponent_of, share_unit
from mixkern.ops.delta_rule.kernels.schedule import (
    Schedule,
    whole_at,
    whole_count,
)
from mixkern.ops.delta_rule.kernels.trails import Trail


@triton.jit
def _part(V: tl.constexpr, VALUES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's head and value channels."""
    parts: tl.constexpr = (V + VALUES - 1) // VALUES
    return tl.program_id(0) // parts, tl.program_id(0) % parts * VALUES + tl.arange(0, VALUES)


@triton.jit
def _edge_state(
    states: tl.tuple, row: tl.tensor, head: tl.tensor, p: tl.tensor, c: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    if states is None:
        return tl.zeros((p.shape[0], c.shape[1]), tl.float32)
    else:
        return read(states, (row, head, c, p), mask & (row >= 0))


@triton.jit
def _gate(chunks: tl.tuple, where: tl.tuple, live: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    return read_plane(chunks.gates, where, PLANE, live)[None, :]


@triton.jit
def _whole_decay(
    decay: tl.tuple, slot: tl.tensor, head: tl.tensor, K: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    if len(decay.states.strides) == 3:
        c = tl.arange(0, KEYS)
        return read(decay.states, (slot, head, c), (slot >= 0) & (c < K))[None, :]
    else:
        return read(decay.states, (slot, head), slot >= 0)


@triton.jit
def _advance(
    v: tl.tuple,
    o: tl.tuple,
    initial: tl.tuple,
    final: tl.tuple,
    trail: tl.tuple,
    g: tl.tuple,
    chunks: tl.tuple,
    decay: tl.tuple,
    sequences: tl.tuple,
    piece: tl.tuple,
    group: tl.tensor,
    scale: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Fill o and `final`, or else `trail`."""
    dtype: tl.constexpr = chunks.k.pointer.dtype.element_ty
    BY_CHANNEL: tl.constexpr = len(g.strides) == 4
    head, channels = _part(V, VALUES)
    source = head if BY_CHANNEL else head // group
    p, c, place = channels[:, None], tl.arange(0, KEYS)[None, :], tl.arange(0, CHUNK)
    state = _edge_state(initial, piece.initial, head, p, c, (p < V) & (c < K))
    if initial is not None:
        state *= first_decay(g, piece, head, c, K)
    unit = tl.full((VALUES,), 1.0, tl.float32)
    for start in tl.range(piece.start, piece.stop, CHUNK, num_stages=STAGES):
        tokens = start + place
        live, where = tokens < piece.stop, (piece.row, tokens, head)
        columns, inside = (piece.row, tokens[None, :], head, p), live[None, :] & (p < V)
        rows, wide = (piece.row, tokens[:, None], source, c), live[:, None] & (c < K)
        pairs = (piece.row, tokens[:, None], head, place[None, :])
        slot = slot_at(decay, sequences, piece, start, piece.initial, CHUNK)

        values = read(v, columns, inside) * _gate(chunks, where, live, WRITE)
        state, unit, values = share_unit(state, unit, values)
        S, keys = state.to(dtype), load(chunks.k, rows, wide)
        erase = _gate(chunks, where, live, RATE if BY_CHANNEL else ERASE)
        wanted = (values - dot(S, tl.trans(keys)) * erase).to(dtype)
        if trail is None:
            out = dot(S, tl.trans(load(chunks.q, rows, wide)))
        else:
            write(trail.saved.states, (slot, head, p, c), S, (slot >= 0) & (p < V) & (c < K))
        W = dot(wanted, tl.trans(load(chunks.inverse, pairs, live[:, None])))
        if dtype != tl.float32:
            W = dot(wanted, tl.trans(load(chunks.remainder, pairs, live[:, None])), W)
        if trail is None:
            if not BY_CHANNEL:
                out *= _gate(chunks, where, live, FROM_START)
            out = dot(W.to(dtype), tl.trans(load(chunks.pairs, pairs, live[:, None])), out)
            m = read(chunks.norms, (piece.row, tokens, head // group, Q_FACTOR), live)
            write(o, columns, out * m[None, :] * (unit * scale)[:, None], inside)
        else:
            write(trail.tokens, columns, W, inside)
            write(trail.units, (piece.row, start, head, channels), exponent_of(unit), channels < V)
        if BY_CHANNEL:
            keys = load(chunks.leaving, rows, wide)
        else:
            W *= _gate(chunks, where, live, TO_END)
        state = dot(W.to(dtype), keys, state * _whole_decay(decay, slot, head, K, KEYS))
    if final is not None:
        mask = (piece.final >= 0) & (p < V) & (c < K)
        write(final, (piece.final, head, c, p), state * unit[:, None], mask)


@triton.jit
def _retreat(
    do: tl.tuple,
    dv: tl.tuple,
    dinitial: tl.tuple,
    dfinal: tl.tuple,
    trail: tl.tuple,
    g: tl.tuple,
    chunks: tl.tuple,
    decay: tl.tuple,
    sequences: tl.tuple,
    piece: tl.tuple,
    group: tl.tensor,
    scale: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """With G = scale·m·dO:  Z = Aᵀ(PᵀG + fK dS),  dV = βn·Z,  dS ← e[-1]·dS + eQᵀG − βn²·eKᵀZ."""
    dtype: tl.constexpr = chunks.k.pointer.dtype.element_ty
    BY_CHANNEL: tl.constexpr = len(g.strides) == 4
    head, channels = _part(V, VALUES)
    source = head if BY_CHANNEL else head // group
    p, c, place = channels[:, None], tl.arange(0, KEYS)[None, :], tl.arange(0, CHUNK)
    state = _edge_state(dfinal, piece.final, head, p, c, (p < V) & (c < K))
    unit = tl.full((VALUES,), 1.0, tl.float32)
    count = tl.cdiv(piece.stop - piece.start, CHUNK)
    for i in tl.range(count, num_stages=STAGES):
        start = piece.start + (count - 1 - i) * CHUNK
        tokens = start + place
        live, where = tokens < piece.stop, (piece.row, tokens, head)
        columns, inside = (piece.row, tokens[None, :], head, p), live[None, :] & (p < V)
        rows, wide = (piece.row, tokens[:, None], source, c), live[:, None] & (c < K)
        pairs = (piece.row, tokens[:, None], head, place[None, :])

        m = read(chunks.norms, (piece.row, tokens, head // group, Q_FACTOR), live)
        state, unit, G = share_unit(state, unit, read(do, columns, inside) * (m * scale)[None, :])
        dS, keys = state.to(dtype), load(chunks.leaving if BY_CHANNEL else chunks.k, rows, wide)
        dW = dot(dS, tl.trans(keys))
        slot = slot_at(trail.saved, sequences, piece, start + CHUNK, piece.final, CHUNK)
        write(trail.saved.states, (slot, head, p, c), dS, (slot >= 0) & (p < V) & (c < K))
        if not BY_CHANNEL:
            dW *= _gate(chunks, where, live, TO_END)
        dW = dot(G.to(dtype), load(chunks.pairs, pairs, live[:, None]), dW).to(dtype)
        if BY_CHANNEL:
            keys = load(chunks.k, rows, wide)
        else:
            G *= _gate(chunks, where, live, FROM_START)
        G = G.to(dtype)
        Z = dot(dW, load(chunks.inverse, pairs, live[:, None]))
        if dtype != tl.float32:
            Z = dot(dW, load(chunks.remainder, pairs, live[:, None]), Z)
        write(trail.tokens, columns, Z, inside)
        write(trail.units, (piece.row, start, head, channels), exponent_of(unit), channels < V)
        write(dv, columns, Z * _gate(chunks, where, live, WRITE) * unit[:, None], inside)
        erased = (Z * -_gate(chunks, where, live, RATE if BY_CHANNEL else ERASE)).to(dtype)
        before = slot_at(decay, sequences, piece, start, piece.initial, CHUNK)
        state *= _whole_decay(decay, before, head, K, KEYS)
        state = dot(erased, keys, dot(G, load(chunks.q, rows, wide), state))
    if dinitial is not None:
        mask = (piece.initial >= 0) & (p < V) & (c < K)
        state *= unit[:, None] * first_decay(g, piece, head, c, K)
        write(dinitial, (piece.initial, head, c, p), state, mask)


@triton.jit(do_not_specialize=["group"])
def outputs_kernel(
    v: tl.tuple,
    o: tl.tuple,
    initial: tl.tuple,
    final: tl.tuple,
    g: tl.tuple,
    chunks: tl.tuple,
    decay: tl.tuple,
    schedule: tl.tuple,
    group: tl.tensor,
    scale: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    for rank in range(tl.program_id(1), whole_count(schedule), tl.num_programs(1)):
        given = (g, chunks, decay, schedule.sequences, whole_at(schedule, rank), group, scale)
        _advance(v, o, initial, final, None, *given, K, V, CHUNK, KEYS, VALUES, STAGES)


@triton.jit(do_not_specialize=["group"])
def trails_kernel(
    v: tl.tuple,
    do: tl.tuple,
    dv: tl.tuple,
    initial: tl.tuple,
    dinitial: tl.tuple,
    dfinal: tl.tuple,
    forward: tl.tuple,
    back: tl.tuple,
    g: tl.tuple,
    chunks: tl.tuple,
    decay: tl.tuple,
    schedule: tl.tuple,
    group: tl.tensor,
    scale: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Half of the programs go forward, and the other half back."""
    for job in range(tl.program_id(1), 2 * whole_count(schedule), tl.num_programs(1)):
        given = (g, chunks, decay, schedule.sequences, whole_at(schedule, job // 2), group, scale)
        if job % 2 == 0:
            _retreat(do, dv, dinitial, dfinal, back, *given, K, V, CHUNK, KEYS, VALUES, STAGES)
        else:
            _advance(v, None, initial, None, forward, *given, K, V, CHUNK, KEYS, VALUES, STAGES)


def fill_outputs(
    call: Rule,
    o: Tensor,
    final: Tensor | None,
    prepared: tuple[Chunks, Saved],
    schedule: Schedule,
    config: configs.Chunked,
) -> None:
    (Hk, K), (H, V), tiles = call.k.shape[2:], call.v.shape[2:], config.outputs
    launch(
        outputs_kernel,
        (H * cdiv(V, tiles.values), config.lanes),
        *map(strided, (call.v, o, call.initial, final, call.g)),
        *(*prepared, schedule, H // Hk, call.scale),
        *(K, V, config.chunk, tiles.keys, tiles.values, tiles.stages),
        **tiles.options,
    )


def fill_trails(
    call: Rule,
    tensors: tuple[Tensor | None, ...],
    trails: tuple[Trail, Trail],
    prepared: tuple[Chunks, Saved],
    schedule: Schedule,
    config: configs.Chunked,
) -> None:
    """`tensors` are do, dv, dinitial and dfinal, of which it fills the middle two."""
    (Hk, K), (H, V), tiles = call.k.shape[2:], call.v.shape[2:], config.states
    do, dv, dinitial, dfinal = tensors
    launch(
        trails_kernel,
        (H * cdiv(V, tiles.values), min(2 * config.lanes, MAX_PROGRAMS)),
        *map(strided, (call.v, do, dv, call.initial, dinitial, dfinal)),
        *(*trails, strided(call.g), *prepared, schedule, H // Hk, call.scale),
        *(K, V, config.chunk, tiles.keys, tiles.values, tiles.stages),
        **tiles.options,
    )
