"""The recurrence itself, in float32: for one step, and for what the chunks could not compute."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import read, strided, write
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.pieces import RaggedBatch
from mixkern._device.plans import allocate, launch, planned
from mixkern._device.pools import pool_row
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels import configs
from mixkern.ops.delta_rule.kernels.scaling import NORM_EPS
from mixkern.ops.delta_rule.kernels.schedule import (
    Schedule,
    whole_at,
    whole_count,
    wholes,
)


@triton.jit
def _token(
    state: tl.tensor,
    inputs: tl.tuple,
    token: tl.tuple,
    head: tl.tensor,
    group: tl.tensor,
    p: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The next state, (K, value channels), and the output before its scale."""
    q, k, v, g, beta = inputs
    c, own = tl.arange(0, state.shape[0])[:, None], token + (head,)
    query = read(q, token + (head // group, c), c < K)
    key = read(k, token + (head // group, c), c < K)
    values, rate = read(v, own + (p,), p < V), read(beta, own, head >= 0)
    if len(g.strides) == len(v.strides):
        state *= tl.exp(read(g, own + (c,), c < K))
    else:
        state *= tl.exp(read(g, own, head >= 0))
    if NORMALIZE:
        query *= tl.rsqrt(tl.sum(query * query) + NORM_EPS)
        key *= tl.rsqrt(tl.sum(key * key) + NORM_EPS)
    written = rate * (values - tl.sum(state * key, 0, keep_dims=True))
    state = tl.where(c < K, state + key * written, 0.0)
    return state, tl.sum(state * query, 0, keep_dims=True)


@triton.jit(do_not_specialize=["size", "H", "group"])
def step_kernel(
    inputs: tl.tuple,
    o: tl.tuple,
    pool: tl.tuple,
    indices: tl.tuple,
    size: tl.tensor,
    H: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    NORMALIZE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    parts: tl.constexpr = (V + VALUES - 1) // VALUES
    sequence, head = tl.program_id(0) // parts // H, tl.program_id(0) // parts % H
    p = tl.program_id(0) % parts * VALUES + tl.arange(0, VALUES)[None, :]
    c = tl.arange(0, KEYS)[:, None]
    row, used = pool_row(indices, sequence, size)
    mask = used & (c < K) & (p < V)
    state = read(pool, (row, head, c, p), mask)
    state, out = _token(state, inputs, (sequence,), head, group, p, K, V, NORMALIZE)
    write(pool, (row, head, c, p), state, mask)
    write(o, (sequence, head, p), tl.where(used, out * scale, 0.0), p < V)


@triton.jit(do_not_specialize=["group"])
def redo_kernel(
    inputs: tl.tuple,
    o: tl.tuple,
    initial: tl.tuple,
    final: tl.tuple,
    schedule: tl.tuple,
    group: tl.tensor,
    scale: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    NORMALIZE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    parts: tl.constexpr = (V + VALUES - 1) // VALUES
    head = tl.program_id(0) // parts
    p = tl.program_id(0) % parts * VALUES + tl.arange(0, VALUES)[None, :]
    c = tl.arange(0, KEYS)[:, None]
    inside = (c < K) & (p < V)
    for rank in range(tl.program_id(1), whole_count(schedule), tl.num_programs(1)):
        piece = whole_at(schedule, rank)
        last = read(o, (piece.row, piece.stop - 1, head, p), (piece.start < piece.stop) & (p < V))
        if tl.max(tl.where(tl.abs(last) < float("inf"), 0, 1)) > 0:
            state = tl.zeros((KEYS, VALUES), tl.float32)
            if initial is not None:
                state = read(initial, (piece.initial, head, c, p), inside & (piece.initial >= 0))
            for t in range(piece.start, piece.stop):
                state, out = _token(state, inputs, (piece.row, t), head, group, p, K, V, NORMALIZE)
                write(o, (piece.row, t, head, p), out * scale, p < V)
            if final is not None:
                write(final, (piece.final, head, c, p), state, inside & (piece.final >= 0))


@planned
def step(call: Rule, indices: Tensor | None) -> Tensor:
    v, pool, (b, H, V), (_, Hk, K) = call.v, call.initial, call.v.shape, call.k.shape
    assert pool is not None
    o, tiles = (
        allocate(v, *v.shape),
        configs.choose("tokens", configs.problem_of(call, b), gpu_of(v)),
    )
    launch(
        step_kernel,
        (b * H * cdiv(V, tiles.values),),
        tuple(map(strided, call[:5])),
        *map(strided, (o, pool, indices)),
        *(len(pool), H, H // Hk, call.scale, K, V, call.normalize, tiles.keys, tiles.values),
        **tiles.options,
    )
    return o


def redo_spoilt(
    call: Rule, o: Tensor, final: Tensor | None, batch: RaggedBatch, schedule: Schedule
) -> None:
    """Go token by token through each sequence whose last output is not finite.

    A NaN or an overflow anywhere stays in the state, and so reaches that output. But through a
    chunk's products it also reaches earlier tokens, which must not see it.
    """
    (Hk, K), (H, V) = call.k.shape[2:], call.v.shape[2:]
    tiles = configs.choose("tokens", configs.problem_of(call, wholes(batch)), gpu_of(o))
    launch(
        redo_kernel,
        (H * cdiv(V, tiles.values), wholes(batch)),
        tuple(map(strided, call[:5])),
        *map(strided, (o, call.initial, final)),
        *(schedule, H // Hk, call.scale, K, V, call.normalize, tiles.keys, tiles.values),
        **tiles.options,
    )
