"""Sparse attention, forward. A program takes one token's block of heads, which share its rows.

D is cut into a power of two and a tail (576 is 512 + 64). One gathered tile is key and value.
When there are too few tokens to fill the GPU, several programs deal out a token's tiles, and a
second kernel merges their results with the sink.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device import gather
from mixkern._device.addressing import Strided, strided
from mixkern._device.arithmetic import LN2, LOG2E, dot, narrow
from mixkern._device.gather import indexed_rows, load_columns, store_columns
from mixkern._device.gpu import cdiv, gpu_of, tma_ready
from mixkern._device.plans import allocate, launch, planned
from mixkern._device.softmax import LOWEST, finish, merge_splits
from mixkern._device.windows import dense
from mixkern.ops.sparse_attention.kernels import configs, hopper_forward, scaled
from mixkern.ops.sparse_attention.kernels.rows import (
    gatherable,
    load_rows,
    run_of,
    scaled_run,
    source,
)

_MAX_SPLITS = tl.constexpr(configs.MAX_SPLITS)


@planned
def forward(
    q: Tensor,
    kv: Tensor,
    kv_scale: Tensor | None,
    indices: Tensor | None,
    ranges: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    v_dim: int,
) -> tuple[Tensor, Tensor]:
    tokens, heads, dim = q.shape
    out, lse = allocate(q, tokens, heads, v_dim), allocate(q, tokens, heads, dtype=torch.float32)
    if tokens * heads == 0:
        return out, lse
    gpu, sinks = gpu_of(q), dense(sinks)
    named = _, _, count, _, runs, length = gather.naming(indices, ranges, kv.shape[0])
    problem = configs.Problem(
        tokens, heads, dim, v_dim, count, runs * length, q.dtype, kv.dtype != q.dtype, True
    )
    kernel, tiles, splits = configs.choose(problem, gpu, "forward")
    # Alignment is asked about only where it matters, which spares a decode step microseconds.
    if kernel == "hopper" and not (tma_ready(q) and gatherable(kv)):
        kernel, tiles, splits = configs.choose(problem._replace(aligned=False), gpu, "forward")
    if kernel == "hopper":
        hopper_forward.forward(q, kv, named, sinks, scale, out, lse, gpu)
        return out, lse

    parts, part_lse = out, lse
    if splits > 1:
        parts = allocate(lse, splits, tokens, heads, v_dim)
        part_lse = allocate(lse, splits, tokens, heads)
    halves = None
    if kv_scale is not None and q.dtype == torch.bfloat16:
        halves = allocate(q, *q.shape, dtype=torch.float16)
    launch(
        forward_kernel, (tokens * cdiv(heads, tiles.heads), splits),
        strided(q), halves, source(kv, kv_scale, gpu), *named,
        None if splits > 1 else sinks, parts, part_lse, scale,
        heads, dim, v_dim, scaled_run(kv, kv_scale), tiles,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    if splits > 1:
        launch(
            merge_kernel, (tokens * heads,), parts, part_lse, sinks, out, lse, splits, heads, v_dim
        )
    return out, lse


@triton.jit(
    do_not_specialize=gather.LENGTHS, do_not_specialize_on_alignment=[*gather.POINTERS, "sinks"]
)
def forward_kernel(
    Q: Strided, halves: tl.tensor, kv: tl.tuple,
    indices: tl.tensor, index_stride: int, count: int, ranges: tl.tensor, runs: int, length: int,
    sinks: tl.tensor, out: tl.tensor, lse: tl.tensor, scale: float,
    H: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, RUN: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    HEADS: tl.constexpr = TILES.heads
    KEYS: tl.constexpr = TILES.keys
    MAIN: tl.constexpr = TILES.main
    TAIL: tl.constexpr = TILES.tail
    named = (indices, index_stride, count, ranges, runs, length)
    blocks: tl.constexpr = (H + HEADS - 1) // HEADS
    token = (tl.program_id(0) // blocks).to(tl.int64)
    head = tl.program_id(0) % blocks * HEADS + tl.arange(0, HEADS)
    real = (head < H) | (H % HEADS == 0)
    q = Q.pointer + (token * Q.strides[0] + head.to(tl.int64) * Q.strides[1])
    gain, shrink = scale * LOG2E, 1.0
    if halves is None:
        query = load_columns(q, Q.strides[2], real, 0, MAIN, D)
        query_tail = load_columns(q, Q.strides[2], real, MAIN, TAIL, D) if TAIL else query
    else:
        halves += (token * H + head) * D
        exponent = scaled.row_exponent(kv, named, token, KEYS, D // RUN)
        shrink, grow = scaled.power_of(-exponent), scaled.power_of(exponent)
        gain *= scaled.halve_queries(q, Q.strides[2], halves, real, D) * grow
        query = load_columns(halves, 1, real, 0, MAIN, D)
        query_tail = load_columns(halves, 1, real, MAIN, TAIL, D) if TAIL else query
    inputs = (query, query_tail, kv, gain, shrink)
    state = (
        tl.full([HEADS], LOWEST, tl.float32),
        tl.zeros([HEADS], tl.float32),
        tl.zeros([HEADS, MAIN], tl.float32),
        tl.zeros([HEADS, TAIL if TAIL else 1], tl.float32),
    )
    begin, step, slot = tl.program_id(1) * KEYS, tl.num_programs(1) * KEYS, tl.arange(0, KEYS)
    if indices is not None:
        row = indexed_rows(named, token, begin + slot)
        for base in range(begin, count, step):
            following = indexed_rows(named, token, base + step + slot)  # the gather never waits
            state = _attend(state, inputs, row, D, DV, RUN, MAIN, TAIL)
            row = following
    if ranges is not None:
        for run in range(runs):
            first, size = run_of(named, token, run)
            for base in range(begin, size, step):
                key = tl.where(base + slot < size, first + base + slot, -1)
                state = _attend(state, inputs, key, D, DV, RUN, MAIN, TAIL)

    peak, total, acc, acc_tail = state
    sink = -float("inf") if sinks is None else tl.load(sinks + head, real, 0.0).to(tl.float32)
    share, log_total = finish(peak * LN2, total, sink)
    if halves is not None:
        share *= grow
    at = (tl.program_id(1).to(tl.int64) * (tl.num_programs(0) // blocks) + token) * H + head
    tl.store(lse + at, log_total, real)
    store_columns(out + at * DV, acc * share[:, None], real, 0, DV)
    if DV > MAIN:
        store_columns(out + at * DV, acc_tail * share[:, None], real, MAIN, DV)


@triton.jit
def _attend(
    state: tl.tuple, inputs: tl.tuple, row: tl.tensor,
    D: tl.constexpr, DV: tl.constexpr, RUN: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Fold a tile of rows into the running softmax, whose logits are in base 2."""
    peak, total, acc, acc_tail = state
    query, query_tail, kv, gain, shrink = inputs
    keys = load_rows(kv, row, 0, MAIN, D, RUN, query.dtype, shrink)
    logits = dot(query, keys.T)
    if TAIL:
        keys_tail = load_rows(kv, row, MAIN, TAIL, D, RUN, query.dtype, shrink)
        logits = dot(query_tail, keys_tail.T, logits)
    logits = tl.where(row[None, :] >= 0, logits * gain, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    p, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(p, 1)
    p = narrow(p, keys.dtype)
    acc = dot(p, keys, acc * decay[:, None])
    if DV > MAIN:
        acc_tail = dot(p, keys_tail, acc_tail * decay[:, None])
    return new_peak, total, acc, acc_tail


@triton.jit(do_not_specialize=["splits", "heads"], do_not_specialize_on_alignment=["sinks"])
def merge_kernel(
    parts: tl.tensor, part_lse: tl.tensor, sinks: tl.tensor, out: tl.tensor, lse: tl.tensor,
    splits: int, heads: int, v_dim: int,
) -> None:  # fmt: skip
    at = tl.program_id(0)
    sink = -float("inf") if sinks is None else tl.load(sinks + at % heads).to(tl.float32)
    rows = at, tl.num_programs(0), splits
    for first in range(0, v_dim, 512):
        column = first + tl.arange(0, 512)
        x, log_total = merge_splits(parts, part_lse, rows, sink, column, v_dim, _MAX_SPLITS)
        tl.store(out + at * v_dim + column, narrow(x, out.dtype.element_ty), column < v_dim)
        tl.store(lse + at, log_total)
