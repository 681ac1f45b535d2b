"""Attention's backward pass in Triton.

One kernel holds queries and walks over keys; the other holds keys and walks over queries. Each
recomputes the weights, so no two programs write the same place and the result is deterministic.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import LOG2E, dot, narrow
from mixkern._device.plans import allocate_like, launch
from mixkern._device.softmax import tanh
from mixkern.ops.attention.inputs import Dropout, Packing, Rule
from mixkern.ops.attention.kernels.backward_rows import sink_share
from mixkern.ops.attention.kernels.configs import BackwardTiles
from mixkern.ops.attention.kernels.dropout import (
    Dropping,
    drop,
    dropping_of,
    logit_gradients,
    read_seed,
    word,
)
from mixkern.ops.attention.kernels.forward import load_rows, store_rows
from mixkern.ops.attention.kernels.logits import Factors, factors_of
from mixkern.ops.attention.kernels.masks import View, first_key, key_stop
from mixkern.ops.attention.kernels.sequences import (
    LENGTHS,
    Call,
    call_arguments,
    count_slots,
    locate,
    reach,
    turned,
)


class Saved(NamedTuple):
    """What the backward kernels read. `dout`, `lse` and `delta` are contiguous."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    bias: Tensor | None
    dout: Tensor
    lse: Tensor
    delta: Tensor
    # With a bias, what makes a row's weights sum to 1. The lse alone does not where the bias is
    # so large that float32 loses the logarithm beside it, as in a row that a mask fills.
    # It is 0 in a row that sees no key.
    norm: Tensor | None


@triton.jit
def reweigh(
    scores: tl.tensor, bias: tl.tensor, lse: tl.tensor, factors: Factors, EXACT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The softmax's weights before masking, and the softcap's slope."""
    tanh_scale, gain = factors
    slope = 1.0
    if tanh_scale is not None:
        scores = tanh(scores * tanh_scale, EXACT)
        slope = 1 - scores * scores
    if bias is None:
        return tl.exp2(scores * (gain * LOG2E) - lse * LOG2E), slope
    else:
        bias = bias.to(tl.float32)
        logit = tl.where(bias == -float("inf"), bias, scores * gain + bias)
        return tl.exp(logit - tl.where(lse == -float("inf"), 0.0, lse)), slope


@triton.jit
def hide(
    weights: tl.tensor,
    view: View,
    rows: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    column: tl.tensor,
) -> tl.tensor:
    """Zero what `rows`, from `first` to `last`, do not see of the columns from `column` on."""
    COLUMNS: tl.constexpr = weights.shape[1]
    if (column < first_key(view, last)) | (column + COLUMNS > key_stop(view, first)):
        columns = column + tl.arange(0, COLUMNS)[None, :]
        seen = (columns >= first_key(view, rows)[:, None]) & (
            columns < key_stop(view, rows)[:, None]
        )
        weights = tl.where(seen, weights, 0.0)
    return weights


@triton.jit
def own_tile(
    slots: tl.tensor, lanes: tl.tensor, ACROSS_HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's batch row, lane and slot. Neighbours share a head's keys, or a token's row."""
    batch, index = tl.program_id(0) // (slots * lanes), tl.program_id(0) % (slots * lanes)
    if ACROSS_HEADS:
        lane, slot = index % lanes, index // lanes
    else:
        lane, slot = index // slots, index % slots
    return batch.to(tl.int64), lane.to(tl.int64), slot


@triton.jit(do_not_specialize=[*LENGTHS, "Hkv"])
def query_gradient_kernel(
    DQ: tl.tensor,
    CleanQ: tl.tensor,
    CleanDOut: tl.tensor,
    saved: Saved,
    strides: tl.tuple,
    factors: Factors,
    dropping: Dropping,
    scale: tl.tensor,
    kv_start: tl.tensor,
    kv_end: tl.tensor,
    q_offset: tl.tensor,
    left: tl.int64,
    right: tl.int64,
    offsets: tl.tuple,
    count: tl.tensor,
    Tq: tl.tensor,
    Tk: tl.tensor,
    slots: tl.tensor,
    Hkv: tl.tensor,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Rows are packed as in the forward kernel. With a bias, this also writes `norm`.

    A row that the bias hides whole may hold NaN, which its weights of 0 would keep. So the keys'
    kernel then reads clean copies of q and dout: a mask in its loop would stall its loads.
    """
    ROWS: tl.constexpr = TILES.rows
    KEYS: tl.constexpr = TILES.columns
    PADDED_D: tl.constexpr = TILES.dim
    PADDED_DV: tl.constexpr = TILES.v_dim
    Q, K, V, Sinks, Bias, DOut, Lse, Delta, Norm = saved
    q_strides, k_strides, v_strides, bias_strides = strides
    call = Call((kv_start, kv_end, q_offset, left, right), offsets[0], offsets[1], count, Tq, Tk)
    batch, kv_head, slot = own_tile(slots, Hkv, TILES.across_heads)
    sequence, first_row = locate(call, batch, slots - 1 - slot, ROWS, GROUP, False)
    if first_row >= sequence.Tq * GROUP:
        return
    rows, Hq = first_row + tl.arange(0, ROWS), Hkv * GROUP
    tokens, heads = tl.minimum(rows // GROUP, sequence.Tq - 1), kv_head * GROUP + rows % GROUP
    far, k_first = (sequence.q_first + tokens).to(tl.int64), sequence.k_first.to(tl.int64)
    by_token, by_head = (batch * Tq + far) * Hq + heads, (batch * Hq + heads) * Tq + far

    Q += batch * q_strides[0] + far * q_strides[1] + heads * q_strides[2]
    q = load_rows(Q, q_strides[3], None, D, PADDED_D)
    dout = load_rows(DOut + by_token * DV, 1, None, DV, PADDED_DV)
    lse, delta = tl.load(Lse + by_head), tl.load(Delta + by_head)
    K += batch * k_strides[0] + k_first * k_strides[1] + kv_head * k_strides[2]
    V += batch * v_strides[0] + k_first * v_strides[1] + kv_head * v_strides[2]
    if Bias is not None:
        Bias += batch * bias_strides[0] + heads * bias_strides[1] + far * bias_strides[2]
        Bias += k_first * bias_strides[3]
    if dropping is not None:
        row_seed, key_seed = read_seed(dropping)
        row_words = word(row_seed, by_head)

    first, last = first_row // GROUP, tl.minimum((first_row + ROWS - 1) // GROUP, sequence.Tq - 1)
    bottom, span = reach(sequence.view, first, last + 1)
    dq, total = tl.zeros([ROWS, PADDED_D], tl.float32), tl.zeros([ROWS], tl.float32)
    for key in range(bottom, bottom + span, KEYS):
        keys = key + tl.arange(0, KEYS)
        present, far_keys = keys < bottom + span, keys.to(tl.int64)
        k = load_rows(K + far_keys * k_strides[1], k_strides[3], present, D, PADDED_D)
        v = load_rows(V + far_keys * v_strides[1], v_strides[3], present, DV, PADDED_DV)
        if Bias is None:
            bias = None
        else:
            bias = tl.load(
                Bias[:, None] + far_keys[None, :] * bias_strides[3], present[None, :], 0.0
            )
        weights, slope = reweigh(dot(q, k.T), bias, lse[:, None], factors, q.dtype == tl.float32)
        weights = hide(weights, sequence.view, tokens, first, last, key)
        if Bias is not None:
            total += tl.sum(weights, 1)
        if dropping is None:
            d_scores = weights * slope * (dot(dout, v.T) - delta[:, None])
        else:
            d_kept = dot(dout, v.T)
            kept = drop(weights, row_words, word(key_seed, sequence.k_first + keys), dropping)
            d_scores = slope * logit_gradients(weights, kept, d_kept, delta[:, None], dropping)
        dq = dot(narrow(d_scores, q.dtype), k, dq)

    real = rows < sequence.Tq * GROUP
    if Bias is None:
        blind = first_key(sequence.view, tokens) >= key_stop(sequence.view, tokens)
    else:
        blind = total == 0
        if Sinks is not None:
            total += sink_share(tl.load(Sinks + heads).to(tl.float32), lse)
        norm = 1 / tl.where(blind, float("inf"), total)
        tl.store(Norm + by_head, norm, real)
        tl.store(Delta + by_head, 0.0, real & blind)
        q = load_rows(Q, q_strides[3], None, D, PADDED_D)  # again, to spare the loop's registers
        dout = load_rows(DOut + by_token * DV, 1, None, DV, PADDED_DV)
        store_rows(CleanQ + by_token * D, _finite_in(blind, q), real, D)
        store_rows(CleanDOut + by_token * DV, _finite_in(blind, dout), real, DV)
        dq *= norm[:, None]
    store_rows(DQ + by_token * D, tl.where(blind[:, None], 0.0, dq * scale), real, D)


@triton.jit
def _finite_in(rows: tl.tensor, x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.where(~rows[:, None] | (tl.abs(x) < float("inf")), x, 0.0)


@triton.jit(do_not_specialize=[*LENGTHS, "Hq", "group", "heads"])
def key_gradient_kernel(
    DK: tl.tensor,
    DVs: tl.tensor,
    saved: Saved,
    strides: tl.tuple,
    factors: Factors,
    dropping: Dropping,
    scale: tl.tensor,
    kv_start: tl.tensor,
    kv_end: tl.tensor,
    q_offset: tl.tensor,
    left: tl.int64,
    right: tl.int64,
    offsets: tl.tuple,
    count: tl.tensor,
    Tq: tl.tensor,
    Tk: tl.tensor,
    slots: tl.tensor,
    Hq: tl.tensor,
    group: tl.tensor,
    heads: tl.tensor,
    D: tl.constexpr,
    DV: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """A program sums over `heads` query heads of one group. Its products have keys for rows."""
    KEYS: tl.constexpr = TILES.rows
    QUERIES: tl.constexpr = TILES.columns
    PADDED_D: tl.constexpr = TILES.dim
    PADDED_DV: tl.constexpr = TILES.v_dim
    Q, K, V, _, Bias, DOut, Lse, Delta, Norm = saved
    q_strides, k_strides, v_strides, bias_strides = strides
    call = Call((kv_start, kv_end, q_offset, left, right), offsets[0], offsets[1], count, Tq, Tk)
    batch_lanes = Hq // heads
    batch, lane, slot = own_tile(slots, batch_lanes, TILES.across_heads)
    sequence, key = locate(call, batch, slot, KEYS, 1, True)
    keys, view, kv_head = key + tl.arange(0, KEYS), turned(sequence), lane * heads // group
    present = (keys >= sequence.view.start) & (keys < sequence.view.end)
    far = (sequence.k_first + keys).to(tl.int64)
    K += batch * k_strides[0] + far * k_strides[1] + kv_head * k_strides[2]
    V += batch * v_strides[0] + far * v_strides[1] + kv_head * v_strides[2]
    k = load_rows(K, k_strides[3], present, D, PADDED_D)
    v = load_rows(V, v_strides[3], present, DV, PADDED_DV)
    if dropping is not None:
        row_seed, key_seed = read_seed(dropping)
        key_words = word(key_seed, far)

    first, stop = tl.maximum(key, sequence.view.start), tl.minimum(key + KEYS, sequence.view.end)
    bottom, span = reach(view, first, stop)
    dk, dv = tl.zeros([KEYS, PADDED_D], tl.float32), tl.zeros([KEYS, PADDED_DV], tl.float32)
    for step in range(tl.cdiv(span, QUERIES) * heads):
        query, head = bottom + step // heads * QUERIES, lane * heads + step % heads
        queries = query + tl.arange(0, QUERIES)
        asking, tokens = queries < bottom + span, (sequence.q_first + queries).to(tl.int64)
        at = Q + (batch * q_strides[0] + head * q_strides[2]) + tokens * q_strides[1]
        q = load_rows(at, q_strides[3], asking, D, PADDED_D)
        at = DOut + (batch * Tq * Hq + head) * DV + tokens * (Hq * DV)
        dout = load_rows(at, 1, asking, DV, PADDED_DV)
        by_head = (batch * Hq + head) * Tq + tokens
        lse, delta = tl.load(Lse + by_head, asking, 0.0), tl.load(Delta + by_head, asking, 0.0)
        if Bias is None:
            bias = None
        else:
            at = Bias + batch * bias_strides[0] + head * bias_strides[1] + tokens * bias_strides[2]
            inside = present[:, None] & asking[None, :]
            bias = tl.load(at[None, :] + far[:, None] * bias_strides[3], inside, 0.0)
        weights, slope = reweigh(dot(k, q.T), bias, lse[None, :], factors, k.dtype == tl.float32)
        weights = hide(weights, view, keys, first, stop - 1, query)
        if Bias is not None:
            weights *= tl.load(Norm + by_head, asking, 0.0)[None, :]
        if dropping is None:
            dv = dot(narrow(weights, k.dtype), dout, dv)
            d_scores = weights * slope * (dot(v, dout.T) - delta[None, :])
        else:
            d_kept = dot(v, dout.T)
            kept = drop(weights, key_words, word(row_seed, by_head), dropping)
            d_scores = slope * logit_gradients(weights, kept, d_kept, delta[None, :], dropping)
            dv = dot(narrow(kept, k.dtype), dout, dv)
        dk = dot(narrow(d_scores, k.dtype), q, dk)

    if dropping is not None:
        dv *= dropping.gain
    rows, real = (batch * Tk + far) * batch_lanes + lane, keys < sequence.Tk
    store_rows(DK + rows * D, tl.where(present[:, None], dk * scale, 0.0), real, D)
    store_rows(DVs + rows * DV, tl.where(present[:, None], dv, 0.0), real, DV)


def shared_arguments(saved: Saved, rule: Rule, dropout: Dropout | None) -> tuple[object, ...]:
    """The tensors, their strides, the two factors around the softcap's tanh, and the dropout.

    The strides stay together, not in `Strided`s: that would cost the keys' kernel registers.
    """
    q, k, v, _, bias = saved[:5]
    full = (*saved.lse.shape, k.shape[1])
    strides = (
        q.stride(),
        k.stride(),
        v.stride(),
        None if bias is None else bias.expand(full).stride(),
    )
    return tuple(saved), strides, factors_of(rule), dropping_of(dropout)


def backward(
    saved: Saved,
    rule: Rule,
    packing: Packing | None,
    dropout: Dropout | None,
    grads: tuple[Tensor, Tensor, Tensor],
    tiles: BackwardTiles,
) -> None:
    """Fill `grads`. Those of k and v may have several heads for each KV head, to be summed."""
    (B, Tq, Hq, D), (_, Tk, Hkv, Dv) = saved.q.shape, saved.v.shape
    dq, dk, dv = grads
    inputs = rule.scale, *call_arguments(rule, packing, Tq, Tk)
    copies: tuple[Any, Any] = None, None
    clean = saved
    if saved.bias is not None:
        copies = allocate_like(saved.q), allocate_like(saved.dout)
        clean = saved._replace(q=copies[0], dout=copies[1])
    group, lanes = Hq // Hkv, dk.shape[2]

    slots = count_slots(Tq * group, tiles.rows, packing)
    launch(
        query_gradient_kernel,
        (B * Hkv * slots,),
        *(dq, *copies, *shared_arguments(saved, rule, dropout), *inputs),
        *(slots, Hkv, group, D, Dv, tiles),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    slots = count_slots(Tk, tiles.rows, packing)
    launch(
        key_gradient_kernel,
        (B * lanes * slots,),
        *(dk, dv, *shared_arguments(clean, rule, dropout), *inputs),
        *(slots, Hq, group, Hq // lanes, D, Dv, tiles),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
