"""States alone, without outputs: saved for the backward pass, or as summaries of long rows."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import at, load, read, strided, write
from mixkern._device.gpu import cdiv
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count, window_of
from mixkern._device.plans import allocate, allocate_like, launch
from mixkern._device.slots import Saved, allocate_slots, slot_at
from mixkern.ops.ssd.inputs import Scan
from mixkern.ops.ssd.kernels import configs
from mixkern.ops.ssd.kernels.decay import Decays, tabulate
from mixkern.ops.ssd.kernels.products import operand_dtype, product


class Summaries(NamedTuple):
    """What each piece does to a state, in the slot of the window where the next piece starts."""

    added: Any  # (slots, H, P, N)
    decay: Any  # (slots, H)


@triton.jit
def entering(
    state: tl.tensor,
    initial: tl.tuple,
    summaries: tl.tuple,
    sequences: tl.tuple,
    piece: tl.tuple,
    span: tl.tensor,
    index: tl.tuple,
    mask: tl.tensor,
) -> tl.tensor:
    """The part `index` = (head, p, n) of the state before a piece. `state` holds zeros."""
    if initial is not None:
        state = read(initial, (piece.initial,) + index, mask & (piece.initial >= 0))
    if summaries is not None:
        for token in range(piece.first + span, piece.start + 1, span):
            slot = window_of(sequences, piece.row, token, span)
            state *= tl.load(at(summaries.decay, (slot, index[0])))
            state += read(summaries.added, (slot,) + index, mask)
    return state


@triton.jit
def _part(P: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's head, and its rows and columns of that head's state."""
    across: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    down: tl.constexpr = (P + ROWS - 1) // ROWS
    part = tl.program_id(0)
    p = part // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    n = part % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return part // (across * down), p, n


@triton.jit
def _walk(
    state: tl.tensor,
    values: tl.tuple,
    keys: tl.tuple,
    decays: tl.tuple,
    saved: tl.tuple,
    sequences: tl.tuple,
    piece: tl.tuple,
    index: tl.tuple,
    group: tl.tensor,
    P: tl.constexpr,
    N: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Carry a state over a piece, or its gradient back. Also returns the piece's whole decay."""
    head, p, n = index
    main: tl.constexpr = values.pointer.dtype.element_ty
    chunks, whole = tl.cdiv(piece.stop - piece.start, CHUNK), 1.0
    for i in tl.range(chunks, num_stages=STAGES):
        start = piece.start + (chunks - 1 - i if BACKWARD else i) * CHUNK
        stop = tl.minimum(start + CHUNK, piece.stop)
        across = tl.load(at(decays.from_start, (piece.row, head, stop - 1)))
        tokens = start + tl.arange(0, CHUNK)
        live, where = tokens < stop, (piece.row, head, tokens)
        s, t = tokens[:, None], tokens[None, :]
        value = read(values, (piece.row, t, head, p), (t < stop) & (p < P))
        key = load(keys, (piece.row, s, group, n), (s < stop) & (n < N))
        if BACKWARD:
            weights = read(decays.from_start, where, live)
        else:
            weights = read(decays.delta, where, live) * read(decays.to_end, where, live)
        if saved is not None:
            token, edge = (stop, piece.final) if BACKWARD else (start, piece.initial)
            slot = slot_at(saved, sequences, piece, token, edge, CHUNK)
            write(saved.states, (slot,) + index, state, (slot >= 0) & (p < P) & (n < N))
        state = product(value * weights[None, :], key, main, state * across)
        whole *= across
    return state, whole


@triton.jit(do_not_specialize=["span", "group_heads"])
def states_kernel(
    x: tl.tuple,
    dy: tl.tuple,
    B: tl.tuple,
    C: tl.tuple,
    decays: tl.tuple,
    initial: tl.tuple,
    dinitial: tl.tuple,
    dfinal: tl.tuple,
    states: tl.tuple,
    dstates: tl.tuple,
    sequences: tl.tuple,
    span: tl.tensor,
    group_heads: tl.tensor,
    P: tl.constexpr,
    N: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Half of the programs save the states, and the other half their gradients."""
    part = _part(P, N, ROWS, COLUMNS)
    group, mask = part[0] // group_heads, (part[1] < P) & (part[2] < N)
    for index in range(tl.program_id(1), piece_count(sequences, span), tl.num_programs(1)):
        piece = piece_at(sequences, index, span)
        state = tl.zeros((ROWS, COLUMNS), tl.float32)
        place = (sequences, piece, part, group)
        if tl.program_id(2) == 0:
            state = entering(state, initial, None, sequences, piece, span, part, mask)
            _walk(state, x, B, decays, states, *place, P, N, CHUNK, STAGES, False)
        else:
            if dfinal is not None:
                state = read(dfinal, (piece.final,) + part, mask & (piece.final >= 0))
            state, _ = _walk(state, dy, C, decays, dstates, *place, P, N, CHUNK, STAGES, True)
            if dinitial is not None:
                write(dinitial, (piece.initial,) + part, state, mask & (piece.initial >= 0))


@triton.jit(do_not_specialize=["span", "group_heads"])
def summaries_kernel(
    x: tl.tuple,
    B: tl.tuple,
    decays: tl.tuple,
    out: tl.tuple,
    sequences: tl.tuple,
    span: tl.tensor,
    group_heads: tl.tensor,
    P: tl.constexpr,
    N: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    part = _part(P, N, ROWS, COLUMNS)
    head, p, n = part
    for index in range(tl.program_id(1), piece_count(sequences, span), tl.num_programs(1)):
        piece = piece_at(sequences, index, span)
        if (piece.start < piece.stop) & (piece.stop < piece.end):
            state = tl.zeros((ROWS, COLUMNS), tl.float32)
            place = (sequences, piece, part, head // group_heads)
            state, whole = _walk(state, x, B, decays, None, *place, P, N, CHUNK, STAGES, False)
            slot = window_of(sequences, piece.row, piece.stop, span)
            write(out.added, (slot,) + part, state, (p < P) & (n < N))
            tl.store(at(out.decay, (slot, head)), whole)


def save(
    call: Scan,
    dy: Tensor,
    dfinal: Tensor | None,
    decays: Decays,
    batch: RaggedBatch,
    tiles: configs.Tiles,
) -> tuple[Saved, Saved, Tensor | None]:
    """The state before each chunk, the gradient of the state after it, and that of the first."""
    x, (_, T, H, P), (G, N) = call.x, call.x.shape, call.B.shape[2:]
    states, dstates = (
        allocate_slots(x, batch, tiles.tokens, edges, (H, P, N), operand_dtype(x.dtype))
        for edges in (call.initial, dfinal)
    )
    dinitial = allocate_like(call.initial)
    launch(
        states_kernel,
        (_parts(call, tiles), batch.programs(T), 2),
        *map(strided, (x, dy, call.B, call.C)),
        decays,
        *map(strided, (call.initial, dinitial, dfinal)),
        *(states, dstates, batch.sequences, T, H // G, P, N, *tiles.sizes),
        num_warps=tiles.warps,
    )
    return states, dstates, dinitial


def summarise(call: Scan, batch: RaggedBatch, span: int, tiles: configs.Tiles) -> Summaries:
    x, (_, _, H, P), (G, N) = call.x, call.x.shape, call.B.shape[2:]
    shapes = (batch.windows(span), H, P, N), (batch.windows(span), H)
    out = Summaries(*(strided(allocate(x, *shape, dtype=torch.float32)) for shape in shapes))
    launch(
        summaries_kernel,
        (_parts(call, tiles), batch.programs(span)),
        *(strided(x), strided(call.B), tabulate(call, batch, tiles.tokens), out),
        *(batch.sequences, span, H // G, P, N, *tiles.sizes),
        num_warps=tiles.warps,
    )
    return out


def _parts(call: Scan, tiles: configs.Tiles) -> int:
    (H, P), N = call.x.shape[2:], call.B.shape[3]
    return H * cdiv(P, tiles.rows) * cdiv(N, tiles.columns)
