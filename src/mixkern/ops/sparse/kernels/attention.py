"""Sparse attention, forward. A program takes one token's block of heads, which share its rows.

D is cut into a power of two and a tail (576 is 512 + 64). One gathered tile is key and value.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._core.gpu import cdiv, gpu_of, power_of_2
from mixkern._core.jit import LN2, LOG2E, dot, narrow
from mixkern.ops.sparse.kernels import configs
from mixkern.ops.sparse.kernels.windows import clip, dense

_LEAST = tl.constexpr(torch.finfo(torch.float32).min)  # finite, so that empty tiles make no NaN


def forward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None,
    ranges: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    v_dim: int,
) -> tuple[Tensor, Tensor]:
    tokens, heads, dim = q.shape
    out, lse = q.new_empty(tokens, heads, v_dim), q.new_empty(tokens, heads, dtype=torch.float32)
    if lse.numel() == 0:
        return out, lse
    tiles = configs.attention(heads, dim, q.dtype, gpu_of(q))
    main = power_of_2(dim // 2 + 1, 16)
    tail = power_of_2(dim - main, 16) if dim > main else 0
    if indices is not None and indices.stride(1) != 1:
        indices = indices.contiguous()
    _forward_kernel[(tokens * cdiv(heads, tiles.heads),)](
        q, q.stride(), kv, kv.stride(), indices, 0 if indices is None else indices.stride(0),
        dense(ranges), dense(sinks), out, lse, scale, len(kv),
        0 if indices is None else indices.shape[1], 0 if ranges is None else ranges.shape[1],
        H=heads, D=dim, V=v_dim, HEADS=tiles.heads, KEYS=tiles.keys, MAIN=main, TAIL=tail,
        AHEAD=tiles.ahead, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out, lse


@triton.jit(
    do_not_specialize=["index_stride", "length", "count", "runs"],
    do_not_specialize_on_alignment=["indices", "ranges", "sinks"],
)
def _forward_kernel(
    q: tl.tensor, q_strides: tl.tuple, kv: tl.tensor, kv_strides: tl.tuple,
    indices: tl.tensor, index_stride: int, ranges: tl.tensor, sinks: tl.tensor,
    out: tl.tensor, lse: tl.tensor, scale: float, length: int, count: int, runs: int,
    H: tl.constexpr, D: tl.constexpr, V: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
    MAIN: tl.constexpr, TAIL: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    blocks: tl.constexpr = (H + HEADS - 1) // HEADS
    token = (tl.program_id(0) // blocks).to(tl.int64)
    head = tl.program_id(0) % blocks * HEADS + tl.arange(0, HEADS)
    real = (head < H) | (H % HEADS == 0)
    q += token * q_strides[0] + head.to(tl.int64) * q_strides[1]
    query = _columns(q, q_strides[2], real, 0, MAIN, D)
    query_tail = _columns(q, q_strides[2], real, MAIN, TAIL, D) if TAIL else query
    inputs = (query, query_tail, kv, kv_strides, scale * LOG2E)
    state = (
        tl.full([HEADS], _LEAST, tl.float32),
        tl.zeros([HEADS], tl.float32),
        tl.zeros([HEADS, MAIN], tl.float32),
        tl.zeros([HEADS, TAIL if TAIL else 1], tl.float32),
    )
    if indices is not None:
        indices += token * index_stride
        slot = tl.arange(0, KEYS)
        if AHEAD:
            row = tl.load(indices + slot, slot < count, -1)
        for base in range(0, count, KEYS):
            if AHEAD:
                following = tl.load(indices + base + KEYS + slot, slot < count - base - KEYS, -1)
            else:
                row = tl.load(indices + base + slot, slot < count - base, -1)
            valid = row.to(tl.uint64 if row.dtype == tl.int64 else tl.uint32) < length
            state = _attend(state, inputs, row, valid, D, V, MAIN, TAIL)
            if AHEAD:
                row = following
    if ranges is not None:
        for run in range(runs):
            first = clip(ranges, 2 * (token * runs + run), 0, length, 0)
            last = clip(ranges, 2 * (token * runs + run) + 1, 0, length, 0)
            for base in tl.range(first, last, KEYS, num_stages=2):
                key = base + tl.arange(0, KEYS)
                state = _attend(state, inputs, key, key < last, D, V, MAIN, TAIL)

    top, total, acc, acc_tail = state
    log_total = top * LN2 + tl.log(total)
    denominator = total
    if sinks is not None:
        sink = tl.load(sinks + head, real, 0.0).to(tl.float32)
        denominator += tl.exp2(sink * LOG2E - top)
        log_total = _log_add_exp(log_total, sink)
    share = tl.where(total == 0, 0.0, 1 / denominator)[:, None]
    tl.store(lse + token * H + head, log_total, real)
    out += (token * H + head) * V
    _store_columns(out, acc * share, real, 0, V)
    if V > MAIN:
        _store_columns(out, acc_tail * share, real, MAIN, V)


@triton.jit
def _attend(
    state: tl.tuple, inputs: tl.tuple, row: tl.tensor, valid: tl.tensor,
    D: tl.constexpr, V: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Fold a tile of rows into the running softmax, whose logits are in base 2."""
    top, total, acc, acc_tail = state
    query, query_tail, kv, strides, scale = inputs
    rows = kv + row.to(tl.int64) * strides[0]
    keys = _columns(rows, strides[1], valid, 0, MAIN, D)
    logits = dot(query, keys.T)
    if TAIL:
        keys_tail = _columns(rows, strides[1], valid, MAIN, TAIL, D)
        logits = dot(query_tail, keys_tail.T, logits)
    logits = tl.where(valid[None, :], logits * scale, -float("inf"))
    new_top = tl.maximum(top, tl.max(logits, 1))
    p, fade = tl.exp2(logits - new_top[:, None]), tl.exp2(top - new_top)
    total = total * fade + tl.sum(p, 1)
    p = narrow(p, keys.dtype)
    acc = dot(p, keys, acc * fade[:, None])
    if V > MAIN:
        acc_tail = dot(p, keys_tail, acc_tail * fade[:, None])
    return new_top, total, acc, acc_tail


@triton.jit
def _columns(
    rows: tl.tensor, stride: int, valid: tl.tensor,
    FIRST: tl.constexpr, WIDTH: tl.constexpr, END: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """WIDTH columns of each row, with zeros for invalid rows and from column END on."""
    column = FIRST + tl.arange(0, WIDTH)[None, :]
    inside = (column < END) | (FIRST + WIDTH <= END)
    return tl.load(rows[:, None] + column.to(tl.int64) * stride, valid[:, None] & inside, 0.0)


@triton.jit
def _store_columns(
    rows: tl.tensor, x: tl.tensor, valid: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr
) -> None:
    column = FIRST + tl.arange(0, x.shape[1])[None, :]
    x = narrow(x, rows.dtype.element_ty)
    tl.store(rows[:, None] + column, x, valid[:, None] & (column < END))


@triton.jit
def _log_add_exp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    top = tl.maximum(a, b, tl.PropagateNan.ALL)
    return tl.where(a == b, a + LN2, top + tl.log(1 + tl.exp(-tl.abs(a - b))))
