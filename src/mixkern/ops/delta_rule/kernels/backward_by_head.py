"""The gradients of q and k, and the terms of g's and beta's, for one gate a head."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import load, read, strided, write
from mixkern._device.arithmetic import dot
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import launch
from mixkern._device.slots import Saved
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels import configs
from mixkern.ops.delta_rule.kernels.backward_gates import (
    BETA_STATE,
    BETA_WITHIN,
    LEAVES,
    TO_KEY,
    TO_QUERY,
    WITHIN,
)
from mixkern.ops.delta_rule.kernels.chunks import (
    COARSE,
    FINE,
    FROM_START,
    K_FACTOR,
    K_POWER,
    Q_FACTOR,
    Q_POWER,
    RATE,
    TO_END,
    Chunks,
    plane_at,
    write_plane,
)
from mixkern.ops.delta_rule.kernels.contractions import (
    between_states,
    between_tokens,
    head_at,
    with_state,
)
from mixkern.ops.delta_rule.kernels.decays import FORGOTTEN, between
from mixkern.ops.delta_rule.kernels.scaling import reciprocal, unit_of, unscaled_gradient
from mixkern.ops.delta_rule.kernels.trails import Trail


@triton.jit(do_not_specialize=["group"])
def chunk_kernel(
    v: tl.tuple,
    do: tl.tuple,
    dq: tl.tuple,
    dk: tl.tuple,
    terms: tl.tuple,
    forward: tl.tuple,
    back: tl.tuple,
    chunks: tl.tuple,
    decay: tl.tuple,
    sequences: tl.tuple,
    group: tl.tensor,
    scale: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    NORMALIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Three passes over a key head's value heads, since registers hold one result at a time."""
    dtype: tl.constexpr = chunks.k.pointer.dtype.element_ty
    key_head, place, c = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, KEYS)
    first, below = key_head * group, place[:, None] > place[None, :]
    count = piece_count(sequences, CHUNK)
    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        piece = piece_at(sequences, index, CHUNK)
        if piece.start < piece.stop:
            tokens = piece.start + place
            live, rows = tokens < piece.stop, (piece.row, tokens[:, None], key_head, c[None, :])
            wide = live[:, None] & (c < K)[None, :]
            queries, keys = load(chunks.q, rows, wide), load(chunks.k, rows, wide)
            q_factor = plane_at(chunks.norms, piece, key_head, Q_FACTOR, CHUNK)
            n = plane_at(chunks.norms, piece, key_head, K_FACTOR, CHUNK)
            m = q_factor * scale

            dQK, dKK = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
            for head in tl.range(first, first + group, disable_licm=True):
                own = head_at(forward, back, sequences, piece, head, V, CHUNK)
                dP, dL, dwrite = between_tokens(own, do, m, v, V, CHUNK, VALUES)
                coarse = plane_at(chunks.gates, piece, head, COARSE, CHUNK)
                fine = plane_at(chunks.gates, piece, head, FINE, CHUNK)
                D = between(tl.where(live, coarse, CHUNK * FORGOTTEN), fine)
                rate = plane_at(chunks.gates, piece, head, RATE, CHUNK)[:, None]
                dP, dL = dP * D, tl.where(below, dL * D, 0.0)
                dQK, dKK = dQK + dP, dKK + dL * rate
                paths = dL * dot(keys, tl.trans(keys))
                where = (piece.row, tokens, head)
                write_plane(terms, where, BETA_WITHIN, (dwrite + tl.sum(paths, 1) * n) * n, live)
                paths = paths * rate + tl.where(below, dP * dot(queries, tl.trans(keys)), 0.0)
                write_plane(terms, where, WITHIN, tl.sum(paths, 1) - tl.sum(paths, 0), live)
            unit = unit_of(tl.max(tl.maximum(tl.abs(dQK), tl.abs(dKK))))
            dQK, dKK = (dQK * reciprocal(unit)).to(dtype), (dKK * reciprocal(unit)).to(dtype)

            dK = dot(tl.trans(dQK), queries, dot(tl.trans(dKK), keys, dot(dKK, keys))) * unit
            for head in tl.range(first + group - 1, first - 1, -1, disable_licm=True):
                own = head_at(forward, back, sequences, piece, head, V, CHUNK)
                where = (piece.row, tokens, head)
                kept = tl.sum(between_states(own, c, K, V, VALUES))
                kept *= read(decay.states, (own.entering, head), own.entering >= 0)
                left = with_state(
                    own, forward.tokens, None, back, own.leaving, c, K, V, CHUNK, VALUES
                )
                left *= plane_at(chunks.gates, piece, head, TO_END, CHUNK)[:, None]
                write_plane(terms, where, LEAVES, tl.sum(left * keys, 1), live)
                dK += left
                known = with_state(
                    own, back.tokens, None, forward, own.entering, c, K, V, CHUNK, VALUES
                )
                known *= -plane_at(chunks.gates, piece, head, FROM_START, CHUNK)[:, None]
                drate = tl.sum(known * keys, 1)
                rates = plane_at(chunks.gates, piece, head, RATE, CHUNK)
                dK += known * rates[:, None]
                ends = drate * rates + tl.where(tokens == piece.stop - 1, kept, 0.0)
                write_plane(terms, where, TO_KEY, ends, live)
                write_plane(terms, where, BETA_STATE, drate * n * n, live)
            power = plane_at(chunks.norms, piece, key_head, K_POWER, CHUNK)
            write(dk, rows, unscaled_gradient(dK, keys, power, n, NORMALIZE), wide)

            dQ = dot(dQK, keys) * unit
            for head in tl.range(first, first + group, disable_licm=True):
                own = head_at(forward, back, sequences, piece, head, V, CHUNK)
                seen = with_state(own, do, m, forward, own.entering, c, K, V, CHUNK, VALUES)
                seen *= plane_at(chunks.gates, piece, head, FROM_START, CHUNK)[:, None]
                write(terms, (piece.row, tokens, head, TO_QUERY), tl.sum(seen * queries, 1), live)
                dQ += seen
            power = plane_at(chunks.norms, piece, key_head, Q_POWER, CHUNK)
            write(dq, rows, unscaled_gradient(dQ, queries, power, q_factor, NORMALIZE), wide)


def fill_gradients(
    call: Rule,
    tensors: tuple[Tensor, ...],
    terms: Any,
    given: tuple[Trail, Trail, Chunks, Saved],
    batch: RaggedBatch,
    config: configs.Chunked,
) -> None:
    """`tensors` are do, dq and dk."""
    (Hk, K), (H, V), tiles = call.k.shape[2:], call.v.shape[2:], config.gradients
    launch(
        chunk_kernel,
        (Hk, batch.programs(config.chunk)),
        *map(strided, (call.v, *tensors)),
        *(terms, *given, batch.sequences, H // Hk, call.scale),
        *(K, V, call.normalize, config.chunk, tiles.keys, tiles.values),
        **tiles.options,
    )
