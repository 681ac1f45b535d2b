"""Attention's forward pass in Triton.

A program takes a tile of rows of one KV head. Row r is token r // GROUP of the group's head
r % GROUP, so a tile spans few tokens: it wastes little on a window's edges or on few queries.
"""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import Strided, strided
from mixkern._device.arithmetic import LN2, LOG2E, dot, narrow
from mixkern._device.plans import launch
from mixkern._device.softmax import LOWEST, finish, tanh
from mixkern.ops.attention.inputs import Dropout, Packing, Rule
from mixkern.ops.attention.kernels.configs import Tiles
from mixkern.ops.attention.kernels.dropout import Dropping, drop, dropping_of, read_seed, word
from mixkern.ops.attention.kernels.logits import Factors, factors_of
from mixkern.ops.attention.kernels.masks import first_key, key_stop
from mixkern.ops.attention.kernels.sequences import (
    LENGTHS,
    Call,
    call_arguments,
    count_slots,
    locate,
)


@triton.jit
def row_starts(X: Strided, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Pointers to X[i, j, k, 0], for int64 indices."""
    return X.pointer + (i * X.strides[0] + j * X.strides[1] + k * X.strides[2])


@triton.jit
def load_rows(
    rows: tl.tensor, stride: tl.tensor, present: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """The rows at these pointers, with zeros past SIZE and, if it is given, where not `present`."""
    columns = tl.arange(0, PADDED)[None, :]
    at = rows[:, None] + columns.to(tl.int64) * stride
    if present is not None:
        return tl.load(at, present[:, None] & (columns < SIZE), 0.0)
    elif SIZE < PADDED:
        return tl.load(at, columns < SIZE, 0.0)
    else:
        return tl.load(at)


@triton.jit
def store_rows(rows: tl.tensor, x: tl.tensor, real: tl.tensor, SIZE: tl.constexpr) -> None:
    columns = tl.arange(0, x.shape[1])[None, :]
    x = narrow(x, rows.dtype.element_ty)
    tl.store(rows[:, None] + columns, x, real[:, None] & (columns < SIZE))


@triton.jit
def absorb(
    state: tl.tuple,
    q: tl.tensor,
    kv: tl.tuple,
    logits: tl.tuple,
    keys: tl.tensor,
    mask: tl.tuple,
    draws: tl.tuple,
    D: tl.constexpr,
    DV: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take one step of keys into the running softmax. `mask` is None if every row sees them all."""
    acc, peak, total = state
    K, k_strides, V, v_strides = kv
    tanh_scale, gain, Bias, bias_stride = logits
    if mask is None:
        present = None
    else:
        firsts, stops, top = mask
        present = keys < top
    far = keys.to(tl.int64)
    k = load_rows(K + far * k_strides[1], k_strides[3], present, D, q.shape[1])
    scores = dot(q, k.T)
    if tanh_scale is not None:
        scores = tanh(scores * tanh_scale, q.dtype == tl.float32)
    if mask is not None:
        visible = (keys[None, :] >= firsts[:, None]) & (keys[None, :] < stops[:, None])
        if Bias is not None:
            bias = tl.load(Bias[:, None] + far[None, :] * bias_stride, keys[None, :] < top, 0.0)
            scores = scores * gain + bias.to(tl.float32)
            visible &= bias.to(tl.float32) != -float("inf")  # the sum would keep a NaN
        scores = tl.where(visible, scores, -float("inf"))

    if Bias is None:  # the peak is in base 2, and scaling costs nothing
        new_peak = tl.maximum(peak, tl.max(scores, 1) * gain)
        weights, decay = tl.exp2(scores * gain - new_peak[:, None]), tl.exp2(peak - new_peak)
    else:  # in base e, since a bias near the lowest float would overflow in base 2
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
    v = load_rows(V + far * v_strides[1], v_strides[3], present, DV, acc.shape[1])
    kept = weights
    if draws is not None:
        dropping, row_words, key_seed, k_first = draws
        kept = drop(weights, row_words, word(key_seed, k_first + keys), dropping)
    acc = dot(narrow(kept, q.dtype), v, acc * decay[:, None])
    return acc, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit(do_not_specialize=[*LENGTHS, "Hkv"])
def forward_kernel(
    Q: Strided,
    K: Strided,
    V: Strided,
    Bias: Strided,
    Sinks: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    factors: Factors,
    dropping: Dropping,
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
    ROWS: tl.constexpr = TILES.rows
    KEYS: tl.constexpr = TILES.keys
    PADDED_D: tl.constexpr = TILES.dim
    PADDED_DV: tl.constexpr = TILES.v_dim
    call = Call((kv_start, kv_end, q_offset, left, right), offsets[0], offsets[1], count, Tq, Tk)
    lane = tl.program_id(0) // slots
    batch, kv_head = (lane // Hkv).to(tl.int64), (lane % Hkv).to(tl.int64)
    slot = slots - 1 - tl.program_id(0) % slots  # the longest causal tiles first
    sequence, first_row = locate(call, batch, slot, ROWS, GROUP, False)
    if first_row >= sequence.Tq * GROUP:
        return
    view, rows = sequence.view, first_row + tl.arange(0, ROWS)
    # Rows past the end repeat the last token, so that only the stores need a mask.
    tokens, heads = tl.minimum(rows // GROUP, sequence.Tq - 1), kv_head * GROUP + rows % GROUP
    far, k_first = (sequence.q_first + tokens).to(tl.int64), sequence.k_first.to(tl.int64)

    q = load_rows(row_starts(Q, batch, far, heads), Q.strides[3], None, D, PADDED_D)
    Keys, Values = row_starts(K, batch, k_first, kv_head), row_starts(V, batch, k_first, kv_head)
    kv = Keys, K.strides, Values, V.strides
    if Bias is None:
        logits = factors.tanh_scale, factors.gain * LOG2E, None, None
    else:
        Biases = row_starts(Bias, batch, heads, far) + k_first * Bias.strides[3]
        logits = factors.tanh_scale, factors.gain, Biases, Bias.strides[3]
    if dropping is None:
        draws = None
    else:
        row_seed, key_seed = read_seed(dropping)
        row_words = word(row_seed, (batch * Hkv * GROUP + heads) * Tq + far)
        draws = dropping, row_words, key_seed, sequence.k_first

    first, last = first_row // GROUP, tl.minimum((first_row + ROWS - 1) // GROUP, sequence.Tq - 1)
    bottom, top = first_key(view, first), key_stop(view, last)
    steps = tl.cdiv(tl.maximum(top - bottom, 0), KEYS)
    keys = bottom + tl.arange(0, KEYS)
    state = (
        tl.zeros([ROWS, PADDED_DV], tl.float32),
        tl.full([ROWS], LOWEST, tl.float32),
        tl.zeros([ROWS], tl.float32),
    )
    # Every row sees all the keys of `clear` steps, which follow the first `before`.
    before, clear = 0, 0
    if TILES.split:
        before = tl.cdiv(first_key(view, last) - bottom, KEYS)
        clear = tl.maximum((key_stop(view, first) - bottom) // KEYS - before, 0)
        for step in range(before, before + clear):
            state = absorb(state, q, kv, logits, keys + step * KEYS, None, draws, D, DV)
    mask = first_key(view, tokens), key_stop(view, tokens), top
    for edge in range(steps - clear):
        step = edge + tl.where(edge < before, 0, clear)
        state = absorb(state, q, kv, logits, keys + step * KEYS, mask, draws, D, DV)

    acc, peak, total = state
    sink = -float("inf") if Sinks is None else tl.load(Sinks + heads).to(tl.float32)
    factor, lse = finish(peak * LN2 if Bias is None else peak, total, sink)
    if dropping is not None:
        factor *= dropping.gain
    real, Hq = rows < sequence.Tq * GROUP, Hkv * GROUP
    tl.store(Lse + (batch * Hq + heads) * Tq + far, lse, real)
    store_rows(Out + ((batch * Tq + far) * Hq + heads) * DV, acc * factor[:, None], real, DV)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    rule: Rule,
    packing: Packing | None,
    dropout: Dropout | None,
    out: Tensor,
    lse: Tensor,
    tiles: Tiles,
) -> None:
    (B, Tq, Hq, D), (_, Tk, Hkv, Dv) = q.shape, v.shape
    group = Hq // Hkv
    slots = count_slots(Tq * group, tiles.rows, packing)
    launch(
        forward_kernel, (B * Hkv * slots,),
        strided(q), strided(k), strided(v),
        None if bias is None else strided(bias.expand(B, Hq, Tq, Tk)),
        sinks, out, lse, factors_of(rule), dropping_of(dropout),
        *call_arguments(rule, packing, Tq, Tk),
        slots, Hkv, group, D, Dv, tiles, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
