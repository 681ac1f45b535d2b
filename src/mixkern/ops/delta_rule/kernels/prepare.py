"""Filling `Chunks`. Every chunk stands alone."""

from typing import Any

import triton
import triton.language as tl

from mixkern._device.addressing import read, strided, write
from mixkern._device.arithmetic import dot
from mixkern._device.gpu import power_of_2
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import launch
from mixkern._device.slots import Saved, slot_at
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels import configs
from mixkern.ops.delta_rule.kernels.chunks import (
    COARSE,
    ERASE,
    FINE,
    FROM_START,
    K_POWER,
    Q_POWER,
    RATE,
    TO_END,
    WRITE,
    Chunks,
    allocate_chunks,
    write_plane,
)
from mixkern.ops.delta_rule.kernels.cuts import SINCE_START, UNTIL_END, Cuts, to_cut
from mixkern.ops.delta_rule.kernels.decays import (
    across,
    between,
    halvings,
    logs_of,
    split_logs,
)
from mixkern.ops.delta_rule.kernels.scaling import split_norms


@triton.jit
def _write_inverse(chunks: tl.tuple, where: tl.tuple, mask: tl.tensor, L: tl.tensor) -> None:
    """(I + L)⁻¹, by merging the inverses of ever larger blocks on the diagonal.

    The product (I − L)(I + L²)(I + L⁴)… is shorter, but overflows on nearly parallel keys.
    """
    dtype: tl.constexpr = chunks.inverse.pointer.dtype.element_ty
    t, s = tl.arange(0, L.shape[0])[:, None], tl.arange(0, L.shape[0])[None, :]
    rounded = L.to(dtype)
    rest = (L - rounded.to(tl.float32)).to(dtype)
    inverse = tl.where(t == s, 1.0, tl.where(across(t, s, 0), -L, 0.0))
    for level in tl.static_range(1, halvings(L.shape[0])):
        blocks = inverse.to(dtype)
        links = tl.where(across(t, s, level), -dot(blocks, rounded), 0.0)
        inverse = dot(links.to(dtype), blocks, inverse)
    A = inverse.to(dtype)
    write(chunks.inverse, where, A, mask)
    if dtype != tl.float32:  # one step of Newton's method
        excess = dot(A, rest, dot(A, rounded, tl.where(t == s, 0.0, A.to(tl.float32))))
        write(chunks.remainder, where, dot((-excess).to(dtype), A), mask)


@triton.jit
def _scaled(
    x: tl.tuple,
    norms: tl.tuple,
    piece: tl.tuple,
    key_head: tl.tensor,
    leads: tl.tensor,
    PLANE: tl.constexpr,
    K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A chunk of queries or keys, scaled, and its `split_norms`."""
    tokens, c = piece.start + tl.arange(0, CHUNK), tl.arange(0, KEYS)[None, :]
    live = tokens < piece.stop
    rows = read(x, (piece.row, tokens[:, None], key_head, c), live[:, None] & (c < K))
    power, factor = split_norms(rows, NORMALIZE)
    write(norms, (piece.row, tokens, key_head, PLANE), power, live & leads)
    write(norms, (piece.row, tokens, key_head, PLANE + 1), factor, live & leads)
    return rows * power[:, None], power, factor


@triton.jit(do_not_specialize=["group"])
def by_head_kernel(
    q: tl.tuple,
    k: tl.tuple,
    g: tl.tuple,
    beta: tl.tuple,
    chunks: tl.tuple,
    decay: tl.tuple,
    sequences: tl.tuple,
    group: tl.tensor,
    K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = chunks.k.pointer.dtype.element_ty
    first = tl.program_id(0) * HEADS
    key_head, leads = first // group, first % group == 0
    place, c = tl.arange(0, CHUNK), tl.arange(0, KEYS)[None, :]
    t, s = place[:, None], place[None, :]
    count = piece_count(sequences, CHUNK)
    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        piece = piece_at(sequences, index, CHUNK)
        if piece.start < piece.stop:
            tokens = piece.start + place
            live, own = tokens < piece.stop, (chunks.norms, piece, key_head, leads)
            queries = _scaled(q, *own, Q_POWER, K, NORMALIZE, CHUNK, KEYS)[0].to(dtype)
            keys, _, n = _scaled(k, *own, K_POWER, K, NORMALIZE, CHUNK, KEYS)
            keys = keys.to(dtype)
            rows, mask = (piece.row, tokens[:, None], key_head, c), live[:, None] & (c < K) & leads
            write(chunks.q, rows, queries, mask)
            write(chunks.k, rows, keys, mask)
            QK, KK = dot(queries, tl.trans(keys)), dot(keys, tl.trans(keys))
            slot = slot_at(decay, sequences, piece, piece.start, piece.initial, CHUNK)
            for head in range(first, first + HEADS):
                where = (piece.row, tokens, head)
                written = read(beta, where, live) * n
                coarse, fine = split_logs(logs_of(read(g, where, live & (tokens > piece.first))))
                whole_coarse, whole_fine = tl.sum(coarse), tl.sum(fine)
                coarse, fine = tl.cumsum(coarse, 0), tl.cumsum(fine, 0)
                from_start = tl.exp2(coarse + fine)
                to_end = tl.exp2((whole_coarse - coarse) + (whole_fine - fine))
                write_plane(chunks.gates, where, WRITE, written, live)
                write_plane(chunks.gates, where, RATE, written * n, live)
                write_plane(chunks.gates, where, ERASE, written * n * from_start, live)
                write_plane(chunks.gates, where, FROM_START, from_start, live)
                write_plane(chunks.gates, where, TO_END, to_end, live)
                write_plane(chunks.gates, where, COARSE, coarse, live)
                write_plane(chunks.gates, where, FINE, fine, live)
                write(decay.states, (slot, head), tl.exp2(whole_coarse + whole_fine), slot >= 0)

                D, pairs = between(coarse, fine), (piece.row, tokens[:, None], head, s)
                write(chunks.pairs, pairs, D * QK, live[:, None])
                L = tl.where(t > s, (written * n)[:, None] * D * KK, 0.0)
                _write_inverse(chunks, pairs, live[:, None], L)


@triton.jit(do_not_specialize=["group"])
def by_channel_kernel(
    q: tl.tuple,
    k: tl.tuple,
    g: tl.tuple,
    beta: tl.tuple,
    chunks: tl.tuple,
    decay: tl.tuple,
    sequences: tl.tuple,
    group: tl.tensor,
    K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    PART: tl.constexpr,
    STAGES: tl.constexpr,
    cuts: tl.tuple,
    key_pairs: tl.tuple,
) -> None:
    dtype: tl.constexpr = chunks.k.pointer.dtype.element_ty
    head = tl.program_id(0)
    key_head, leads = head // group, head % group == 0
    place = tl.arange(0, CHUNK)
    t, s = place[:, None], place[None, :]
    count = piece_count(sequences, CHUNK)
    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        piece = piece_at(sequences, index, CHUNK)
        if piece.start < piece.stop:
            tokens = piece.start + place
            live, own = tokens < piece.stop, (chunks.norms, piece, key_head, leads)
            all_queries, q_power, _ = _scaled(q, *own, Q_POWER, K, NORMALIZE, CHUNK, KEYS)
            all_keys, k_power, n = _scaled(k, *own, K_POWER, K, NORMALIZE, CHUNK, KEYS)
            QK = tl.where(t == s, tl.sum(all_queries * all_keys, 1)[:, None], 0.0)
            KK = tl.zeros((CHUNK, CHUNK), tl.float32)
            slot = slot_at(decay, sequences, piece, piece.start, piece.initial, CHUNK)
            for part in tl.range(0, K, PART, disable_licm=True):
                channels = part + tl.arange(0, PART)
                c = channels[None, :]
                rows, mask = (piece.row, tokens[:, None], head, c), live[:, None] & (c < K)
                shared = (piece.row, tokens[:, None], key_head, c)
                queries = (read(q, shared, mask) * q_power[:, None]).to(dtype)
                keys = (read(k, shared, mask) * k_power[:, None]).to(dtype)
                exact = logs_of(read(g, rows, mask & (tokens > piece.first)[:, None]))
                whole = tl.exp2(tl.sum(exact, 0))
                write(decay.states, (slot, head, channels), whole, (slot >= 0) & (channels < K))
                logs = exact.to(dtype)  # errs by less than the operands that it scales
                from_start = to_cut(cuts, SINCE_START, logs)
                write(chunks.q, rows, queries * from_start, mask)
                write(chunks.k, rows, keys * from_start, mask)
                write(chunks.leaving, rows, keys * to_cut(cuts, UNTIL_END, logs), mask)
                for level in tl.range(halvings(CHUNK), num_stages=STAGES):
                    decays = to_cut(cuts, level, logs)
                    late, both = (queries * decays).to(dtype), (keys * decays).to(dtype)
                    half = t >> level
                    crossing = s >> level == tl.where(half % 2 == 1, half - 1, -1)
                    QK += tl.where(crossing, dot(late, tl.trans(both)), 0.0)
                    KK += tl.where(crossing, dot(both, tl.trans(both)), 0.0)
            where, pairs = (piece.row, tokens, head), (piece.row, tokens[:, None], head, s)
            written = read(beta, where, live) * n
            write_plane(chunks.gates, where, WRITE, written, live)
            write_plane(chunks.gates, where, RATE, written * n, live)
            write(chunks.pairs, pairs, QK, live[:, None])
            if key_pairs is not None:
                write(key_pairs, pairs, KK, live[:, None])
            _write_inverse(chunks, pairs, live[:, None], (written * n)[:, None] * KK)


def prepare(
    call: Rule,
    batch: RaggedBatch,
    config: configs.Chunked,
    cuts: Cuts | None,
    key_pairs: Any = None,
) -> tuple[Chunks, Saved]:
    """A gate for each channel needs `cuts`. Then `key_pairs` may take strict_lower(D∘KKᵀ)."""
    (Hk, K), H, tiles = call.k.shape[2:], call.v.shape[2], config.prepare
    prepared = allocate_chunks(call, batch, config.chunk)
    launch(
        by_head_kernel if cuts is None else by_channel_kernel,
        (H // config.heads, batch.programs(config.chunk)),
        *map(strided, (call.q, call.k, call.g, call.beta)),
        *(*prepared, batch.sequences, H // Hk, K, call.normalize, config.chunk, power_of_2(K, 64)),
        *((config.heads,) if cuts is None else (tiles.keys, tiles.stages, cuts, key_pairs)),
        **tiles.options,
    )
    return prepared
