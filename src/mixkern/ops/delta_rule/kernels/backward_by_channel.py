"""The gradients of q, k, g and beta, for a gate for each channel. Every chunk stands alone.

Each decay is the exponential of a sum of just the gates that it spans, so its gradient goes to
just those, and nothing cancels.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import read, strided, write
from mixkern._device.arithmetic import dot
from mixkern._device.gpu import power_of_2
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import launch
from mixkern._device.slots import Saved
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels import configs
from mixkern.ops.delta_rule.kernels.chunks import (
    K_FACTOR,
    K_POWER,
    Q_FACTOR,
    Q_POWER,
    RATE,
    Chunks,
    plane_at,
)
from mixkern.ops.delta_rule.kernels.contractions import (
    between_states,
    between_tokens,
    head_at,
    with_state,
)
from mixkern.ops.delta_rule.kernels.cuts import (
    SINCE_START,
    UNTIL_END,
    Cuts,
    crossing_of,
    to_cut,
    to_gates,
)
from mixkern.ops.delta_rule.kernels.decays import halvings, logs_of
from mixkern.ops.delta_rule.kernels.scaling import reciprocal, unit_of, unscaled_gradient
from mixkern.ops.delta_rule.kernels.trails import Trail

TOKENS = 32  # to a program of `keys_kernel`


@triton.jit(do_not_specialize=["group"])
def chunk_kernel(
    inputs: tl.tuple,
    do: tl.tuple,
    dg: tl.tuple,
    dbeta: tl.tuple,
    dQs: tl.tuple,
    dKs: tl.tuple,
    cuts: tl.tuple,
    key_pairs: tl.tuple,
    forward: tl.tuple,
    back: tl.tuple,
    chunks: tl.tuple,
    decay: tl.tuple,
    sequences: tl.tuple,
    group: tl.tensor,
    scale: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    PART: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """dQs and dKs take one value head's share of the gradients of Q and K."""
    dtype: tl.constexpr = chunks.k.pointer.dtype.element_ty
    q, k, v, g = inputs
    head, key_head, place = tl.program_id(0), tl.program_id(0) // group, tl.arange(0, CHUNK)
    t, s = place[:, None], place[None, :]
    count = piece_count(sequences, CHUNK)
    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        piece = piece_at(sequences, index, CHUNK)
        if piece.start < piece.stop:
            tokens = piece.start + place
            live, own = (
                tokens < piece.stop,
                head_at(forward, back, sequences, piece, head, V, CHUNK),
            )
            m = plane_at(chunks.norms, piece, key_head, Q_FACTOR, CHUNK) * scale
            rate = plane_at(chunks.gates, piece, head, RATE, CHUNK)[:, None]
            dP, dL, dwrite = between_tokens(own, do, m, v, V, CHUNK, VALUES)
            dL = tl.where(t > s, dL, 0.0)
            drate = tl.sum(
                dL * read(key_pairs, (piece.row, tokens[:, None], head, s), live[:, None]), 1
            )
            itself = tl.sum(tl.where(t == s, dP, 0.0), 1)[:, None]
            dP, dL = tl.where(t > s, dP, 0.0), dL * rate
            unit = unit_of(tl.max(tl.maximum(tl.abs(dP), tl.abs(dL))))
            dQK, dKK = (dP * reciprocal(unit)).to(dtype), (dL * reciprocal(unit)).to(dtype)
            dKQ, dKK = tl.trans(dQK), dKK + tl.trans(dKK)

            for part in tl.range(0, K, PART, disable_licm=True):
                c = part + tl.arange(0, PART)
                rows = (piece.row, tokens[:, None], head, c[None, :])
                shared = (piece.row, tokens[:, None], key_head, c[None, :])
                mask = live[:, None] & (c < K)[None, :]
                queries = read(q, shared, mask)
                queries *= plane_at(chunks.norms, piece, key_head, Q_POWER, CHUNK)[:, None]
                keys = read(k, shared, mask)
                keys *= plane_at(chunks.norms, piece, key_head, K_POWER, CHUNK)[:, None]
                logs = logs_of(read(g, rows, mask & (tokens > piece.first)[:, None])).to(dtype)

                kept = between_states(own, c, K, V, VALUES)
                kept *= read(decay.states, (own.entering, head, c), (own.entering >= 0) & (c < K))
                dK = with_state(
                    own, forward.tokens, None, back, own.leaving, c, K, V, CHUNK, VALUES
                )
                dK *= to_cut(cuts, UNTIL_END, logs)
                dG = to_gates(cuts, UNTIL_END, dK * keys, tl.broadcast_to(kept[None, :], dK.shape))
                known = with_state(
                    own, back.tokens, None, forward, own.entering, c, K, V, CHUNK, VALUES
                )
                dQ = with_state(own, do, m, forward, own.entering, c, K, V, CHUNK, VALUES)
                from_start = to_cut(cuts, SINCE_START, logs)
                known, dQ = known * -from_start, dQ * from_start
                drate += tl.sum(known * keys, 1)
                dG = to_gates(cuts, SINCE_START, dQ * queries + known * rate * keys, dG)
                dQ, dK = dQ + itself * keys, dK + known * rate + itself * queries

                for level in tl.range(halvings(CHUNK), num_stages=STAGES):
                    decays, crossing = to_cut(cuts, level, logs), crossing_of(cuts, level, CHUNK)
                    late, both = (queries * decays).to(dtype), (keys * decays).to(dtype)
                    dlate = dot(dQK * crossing, both)
                    dboth = dot(dKK * crossing, both)
                    dboth = dot(dKQ * crossing, late, dboth)
                    dlate, dboth = dlate * (decays * unit), dboth * (decays * unit)
                    dQ, dK = dQ + dlate, dK + dboth
                    paths = dlate * queries + dboth * keys
                    dG = to_gates(cuts, level, paths, dG)
                write(dQs, rows, dQ, mask)
                write(dKs, rows, dK, mask)
                write(dg, rows, dG, mask)
            n = plane_at(chunks.norms, piece, key_head, K_FACTOR, CHUNK)
            write(dbeta, (piece.row, tokens, head), (dwrite + drate * n) * n, live)


@triton.jit(do_not_specialize=["group", "plane"])
def keys_kernel(
    x: tl.tuple,
    dx: tl.tuple,
    shares: tl.tuple,
    norms: tl.tuple,
    sequences: tl.tuple,
    group: tl.tensor,
    plane: tl.tensor,
    K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The gradient of q or k, from its value heads' shares."""
    key_head, c = tl.program_id(0), tl.arange(0, KEYS)[None, :]
    for index in range(tl.program_id(1), piece_count(sequences, TOKENS), tl.num_programs(1)):
        piece = piece_at(sequences, index, TOKENS)
        tokens = piece.start + tl.arange(0, TOKENS)[:, None]
        rows, mask = (piece.row, tokens, key_head, c), (tokens < piece.stop) & (c < K)
        gradient = tl.zeros((TOKENS, KEYS), tl.float32)
        for head in range(key_head * group, (key_head + 1) * group):
            gradient += read(shares, (piece.row, tokens, head, c), mask)
        power = plane_at(norms, piece, key_head, plane, TOKENS)
        factor = plane_at(norms, piece, key_head, plane + 1, TOKENS)
        scaled = read(x, rows, mask) * power[:, None]
        write(dx, rows, unscaled_gradient(gradient, scaled, power, factor, NORMALIZE), mask)


def fill_shares(
    call: Rule,
    do: Tensor,
    targets: tuple[Any, ...],
    given: tuple[Cuts, Any, Trail, Trail, Chunks, Saved],
    batch: RaggedBatch,
    config: configs.Chunked,
) -> None:
    """`targets` are dg, dbeta, dQs and dKs, and the second of `given` is the keys' pairs."""
    (Hk, K), (H, V), tiles = call.k.shape[2:], call.v.shape[2:], config.gradients
    launch(
        chunk_kernel,
        (H, batch.programs(config.chunk)),
        tuple(map(strided, call[:4])),
        *(strided(do), *targets, *given, batch.sequences, H // Hk, call.scale),
        *(K, V, config.chunk, tiles.keys, tiles.values, tiles.stages),
        **tiles.options,
    )


def add_shares(
    call: Rule,
    gradients: tuple[Tensor, Tensor],
    shares: tuple[Any, ...],
    norms: Any,
    batch: RaggedBatch,
) -> None:
    (Hk, K), H = call.k.shape[2:], call.v.shape[2]
    for x, dx, own, plane in zip(call[:2], gradients, shares, (Q_POWER, K_POWER), strict=True):
        launch(
            keys_kernel,
            (Hk, batch.programs(TOKENS)),
            *(strided(x), strided(dx), own, norms, batch.sequences, H // Hk),
            *(plane.value, K, call.normalize, TOKENS, power_of_2(K, 64)),
        )
