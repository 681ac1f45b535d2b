"""Finishing the gradients of g and beta.

A token's gate scales each path from an input before it to an output at or after it, so its
gradient is the sum over those paths. With one gate a head, the chunks' kernels write for each token
the paths that end at it and those that leave the chunk from it, and these are summed here.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import read, strided, write
from mixkern._device.gpu import cdiv, power_of_2
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import launch
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels.chunks import by_plane, read_plane
from mixkern.ops.delta_rule.kernels.decays import FORGOTTEN, logs_of
from mixkern.ops.delta_rule.kernels.schedule import Schedule, whole_at, whole_count, wholes

# The planes of `terms`: three of paths that end, one of those that leave, and two of dbeta.
WITHIN, TO_QUERY, TO_KEY, LEAVES, BETA_WITHIN, BETA_STATE = (tl.constexpr(i) for i in range(6))
HEADS = 8  # to a program of `gates_kernel`


@triton.jit(do_not_specialize=["H"])
def gates_kernel(
    g: tl.tuple,
    dg: tl.tuple,
    dbeta: tl.tuple,
    terms: tl.tuple,
    sequences: tl.tuple,
    H: tl.tensor,
    CHUNK: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    heads = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None]
    for index in range(tl.program_id(1), piece_count(sequences, CHUNK), tl.num_programs(1)):
        piece = piece_at(sequences, index, CHUNK)
        tokens = piece.start + tl.arange(0, CHUNK)[None, :]
        live, where = (tokens < piece.stop) & (heads < H), (piece.row, tokens, heads)
        ends = read_plane(terms, where, WITHIN, live) + read_plane(terms, where, TO_QUERY, live)
        ends += read_plane(terms, where, TO_KEY, live)
        leaves = read(terms, (piece.row, tokens - 1, heads, LEAVES), live & (tokens > piece.start))
        gradient = tl.cumsum(ends, 1, reverse=True) + tl.cumsum(leaves, 1)
        # No path crosses a token that forgets everything: what is left there is rounding.
        forgets = logs_of(read(g, where, live)) == FORGOTTEN
        write(dg, where, tl.where(forgets, 0.0, gradient), live)
        direct = read_plane(terms, where, BETA_WITHIN, live)
        direct += read_plane(terms, where, BETA_STATE, live)
        write(dbeta, where, direct, live)


@triton.jit
def first_gate_kernel(
    dg: tl.tuple,
    initial: tl.tuple,
    dinitial: tl.tuple,
    schedule: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head, c = tl.program_id(0), tl.arange(0, KEYS)
    for rank in range(tl.program_id(1), whole_count(schedule), tl.num_programs(1)):
        piece = whole_at(schedule, rank)
        used, paths = (
            (piece.initial >= 0) & (piece.start < piece.stop),
            tl.zeros((KEYS,), tl.float32),
        )
        for part in range(0, V, 32):
            p = part + tl.arange(0, 32)[None, :]
            where, mask = (piece.initial, head, c[:, None], p), used & (c[:, None] < K) & (p < V)
            paths += tl.sum(read(initial, where, mask) * read(dinitial, where, mask), 1)
        if len(dg.strides) == 4:
            write(dg, (piece.row, piece.start, head, c), paths, used & (c < K))
        else:
            write(dg, (piece.row, piece.start, head), tl.sum(paths), used)


def allocate_terms(call: Rule) -> Any:
    return by_plane(call.v, call.v.shape[2], 6)


def add_terms(
    call: Rule, dg: Tensor, dbeta: Tensor, terms: Any, batch: RaggedBatch, chunk: int
) -> None:
    H = call.v.shape[2]
    launch(
        gates_kernel,
        (cdiv(H, HEADS), batch.programs(chunk)),
        *map(strided, (call.g, dg, dbeta)),
        *(terms, batch.sequences, H, chunk, HEADS),
    )


def fill_first_gates(
    call: Rule, dg: Tensor, dinitial: Tensor, batch: RaggedBatch, schedule: Schedule
) -> None:
    """A strong first gate leaves a state that underflows in the trail, so take its own paths."""
    _, H, K, V = dinitial.shape
    launch(
        first_gate_kernel,
        (H, wholes(batch)),
        *map(strided, (dg, call.initial, dinitial)),
        *(schedule, K, V, power_of_2(K, 64)),
    )
