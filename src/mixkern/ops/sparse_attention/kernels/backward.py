"""Sparse attention's gradients, and the indexer's target. Both recompute the probabilities.

A program stays on its multiprocessor and takes one token's block of heads at a time. For a window
of the token's slots it first writes the probabilities and the logits' gradients to its own scratch,
which L2 holds. It then walks D: a chunk of columns gives those of dq, and adds to those of dkv.
So no accumulator is as wide as D, and ranges of any length need no more memory.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device import gather
from mixkern._device.addressing import Strided, strided
from mixkern._device.arithmetic import LOG2E, dot, narrow
from mixkern._device.gather import indexed_rows, load_columns, store_columns
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.plans import launch
from mixkern._device.row_sums import Sums, add_to_rows, add_up
from mixkern.ops.sparse_attention.kernels import configs, hopper_backward, scaled
from mixkern.ops.sparse_attention.kernels.rows import (
    count_slots,
    gatherable,
    load_rows,
    named_rows,
    scaled_run,
    source,
)

WINDOW = tl.constexpr(1024)


def backward(
    dout: Tensor,
    dlse: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    kv: Tensor,
    kv_scale: Tensor | None,
    indices: Tensor | None,
    ranges: Tensor | None,
    scale: float,
    dkv: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Add kv's gradient to the float32 zeros `dkv`. Returns dq, and delta = dout·out − dlse."""
    inputs = dout, dlse, out, lse, q, kv, kv_scale, indices, ranges, scale
    return add_up(partial(_backward, *inputs), dkv)


def _backward(
    dout: Tensor,
    dlse: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    kv: Tensor,
    kv_scale: Tensor | None,
    indices: Tensor | None,
    ranges: Tensor | None,
    scale: float,
    dkv: Sums | None,
) -> tuple[Tensor, Tensor]:
    tokens, heads, dim = q.shape
    dq, delta = q.new_empty(q.shape), torch.empty_like(lse)
    if lse.numel() == 0:
        return dq, delta
    gpu, dlse, rest = gpu_of(q), dlse.contiguous(), dq
    named = indices, _, count, ranges, runs, length = gather.naming(indices, ranges, kv.shape[0])
    problem = configs.Problem(
        *(tokens, heads, dim, out.shape[2], count, runs * length, q.dtype, kv.dtype != q.dtype),
        aligned=all(map(gatherable, (q, dout, kv, out))),
    )
    kernel, tiles, _ = configs.choose(problem, gpu, "backward")
    if kernel == "hopper":
        named = gather.naming(indices, None, length)
        hopper_backward.backward(dout, dlse, out, lse, q, kv, named, scale, dq, dkv, delta)
        if ranges is None:
            return dq, delta
        named, rest = gather.naming(None, ranges, length), torch.empty_like(dq)

    jobs = tokens * cdiv(heads, tiles.heads)
    programs = min(jobs, tiles.resident * gpu.multiprocessors)
    scratch = (
        q.new_empty(programs, WINDOW.value, dtype=torch.int32),
        q.new_empty(programs, 2, tiles.heads, WINDOW.value),
        lse.new_empty(programs, tiles.heads, dim),
    )
    launch(
        backward_kernel, (programs,),
        strided(q), strided(dout), source(kv, kv_scale, gpu), *named, out, lse, dlse, scratch,
        rest, dkv, delta, scale, jobs, heads, dim, out.shape[2], scaled_run(kv, kv_scale), tiles,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return dq if rest is dq else dq.add_(rest), delta


@triton.jit(
    do_not_specialize=[*gather.LENGTHS, "jobs"],
    do_not_specialize_on_alignment=[*gather.POINTERS, "dlse"],
)
def backward_kernel(
    Q: Strided, DOut: Strided, kv: tl.tuple,
    indices: tl.tensor, index_stride: int, count: int, ranges: tl.tensor, runs: int, length: int,
    out: tl.tensor, lse: tl.tensor, dlse: tl.tensor, scratch: tl.tuple,
    dq: tl.tensor, dkv: tl.tuple, deltas: tl.tensor, scale: float, jobs: int,
    H: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, RUN: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    HEADS: tl.constexpr = TILES.heads
    KEYS: tl.constexpr = TILES.keys
    DEPTH: tl.constexpr = TILES.depth
    ROWS: tl.constexpr = TILES.rows
    COLUMNS: tl.constexpr = TILES.columns
    named = (indices, index_stride, count, ranges, runs, length)
    blocks: tl.constexpr = (H + HEADS - 1) // HEADS
    program, lane = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS)
    listed = scratch[0] + program * WINDOW
    weights = scratch[1] + (program * 2 * HEADS + lane[:, None]) * WINDOW
    dlogits = weights + HEADS * WINDOW
    partial_dq = scratch[2] + (program * HEADS + lane) * D  # between a token's windows
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        token, head = tl.cast(job // blocks, tl.int64), job % blocks * HEADS + lane
        real, at = (head < H) | (H % HEADS == 0), token * H + head
        queries, grads = _heads(Q, token, head, real), _heads(DOut, token, head, real)
        delta = _row_products(grads, out + at * DV, DV, DEPTH) - tl.load(dlse + at, real, 0.0)
        tl.store(deltas + at, delta, real)
        shift = tl.load(lse + at, real, 0.0) * LOG2E
        slots = count_slots(named, token)
        for base in range(0, tl.maximum(slots, 1), WINDOW):
            size = tl.minimum(slots - base, WINDOW).to(tl.int32)
            for tile in range(0, size, KEYS):
                slot = tile + tl.arange(0, KEYS)
                row = named_rows(named, token, slot.to(tl.int64) + base)
                logits, dp = _products(queries, grads, kv, row, D, DV, RUN, DEPTH)
                valid = row[None, :] >= 0
                p = tl.where(valid, tl.exp2(logits * (scale * LOG2E) - shift[:, None]), 0.0)
                ds = tl.where(valid, p * (dp - delta[:, None]), 0.0)
                tl.store(listed + slot, row)
                tl.store(weights + slot[None, :], narrow(p, dq.dtype.element_ty))
                tl.store(dlogits + slot[None, :], narrow(ds * scale, dq.dtype.element_ty))
            tl.debug_barrier()
            for first in range(0, D, COLUMNS):
                window = (listed, weights, dlogits, size)
                acc = _spread(window, queries, grads, kv, dkv, first, D, DV, RUN, ROWS, COLUMNS)
                if base > 0:
                    acc += load_columns(partial_dq, 1, real, first, COLUMNS, D)
                if base + WINDOW < slots:
                    store_columns(partial_dq, acc, real, first, D)
                else:
                    store_columns(dq + at * D, acc, real, first, D)
            tl.debug_barrier()


@triton.jit
def _heads(X: Strided, token: tl.tensor, head: tl.tensor, real: tl.tensor) -> tl.tuple:
    """What `load_columns` needs to read these heads of a token."""
    return X.pointer + token * X.strides[0] + head.to(tl.int64) * X.strides[1], X.strides[2], real


@triton.jit
def _row_products(
    grads: tl.tuple, outs: tl.tensor, DV: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    douts, stride, real = grads
    acc = tl.zeros([real.shape[0], DEPTH], tl.float32)
    for first in tl.range(0, DV, DEPTH, loop_unroll_factor=2):
        x = load_columns(douts, stride, real, first, DEPTH, DV).to(tl.float32)
        acc += x * load_columns(outs, 1, real, first, DEPTH, DV).to(tl.float32)
    return tl.sum(acc, 1)


@triton.jit
def _products(
    queries: tl.tuple, grads: tl.tuple, kv: tl.tuple, row: tl.tensor,
    D: tl.constexpr, DV: tl.constexpr, RUN: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """q·k and, unless `grads` is None, dout·v for a tile of rows."""
    logits = tl.zeros([queries[2].shape[0], row.shape[0]], tl.float32)
    dp = tl.zeros_like(logits)
    for first in range(0, D, DEPTH):
        query = load_columns(queries[0], queries[1], queries[2], first, DEPTH, D)
        if RUN > 0 and query.dtype == tl.bfloat16:
            logits, keys = scaled.add_logits(logits, query, kv, row, first, DEPTH, D, RUN)
        else:
            keys = load_rows(kv, row, first, DEPTH, D, RUN, query.dtype)
            logits = dot(query, keys.T, logits)
        if grads is not None:
            dp = dot(load_columns(grads[0], grads[1], grads[2], first, DEPTH, DV), keys.T, dp)
    return logits, dp


@triton.jit
def _spread(
    window: tl.tuple, queries: tl.tuple, grads: tl.tuple, kv: tl.tuple, dkv: tl.tuple,
    first: tl.tensor, D: tl.constexpr, DV: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For COLUMNS columns from `first`: add the window's part of dkv, and return that of dq."""
    listed, weights, dlogits, size = window
    query = load_columns(queries[0], queries[1], queries[2], first, COLUMNS, D)
    grad = load_columns(grads[0], grads[1], grads[2], first, COLUMNS, DV)
    acc = tl.zeros(query.shape, tl.float32)
    row = tl.load(listed + tl.arange(0, ROWS))
    for tile in tl.range(0, size, ROWS, num_stages=2):
        slot = tile + tl.arange(0, ROWS)
        following = tl.load(listed + (slot + ROWS) % WINDOW)  # so that the gather never waits
        ds = tl.load(dlogits + slot[None, :])
        if dkv is not None:
            drows = dot(tl.load(weights + slot[None, :]).T, grad, dot(ds.T, query))
        acc = dot(ds, load_rows(kv, row, first, COLUMNS, D, RUN, query.dtype), acc)
        if dkv is not None:
            add_to_rows(dkv, row, drows, first, COLUMNS, D)
        row = following
    return acc


def target(
    q: Tensor, kv: Tensor, kv_scale: Tensor | None, indices: Tensor, lse: Tensor, scale: float
) -> Tensor:
    """The probabilities of `indices`, summed over heads."""
    (tokens, heads, dim), gpu = q.shape, gpu_of(q)
    out = lse.new_empty(indices.shape)
    if out.numel():
        problem = configs.Problem(
            tokens, heads, dim, dim, out.shape[1], 0, q.dtype, kv.dtype != q.dtype, aligned=False
        )
        tiles = configs.choose(problem, gpu, "target").tiles
        launch(
            target_kernel, (tokens * cdiv(out.shape[1], tiles.keys),),
            strided(q), source(kv, kv_scale, gpu), *gather.naming(indices, None, kv.shape[0]),
            lse, out, scale, heads, dim, scaled_run(kv, kv_scale), tiles,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=gather.LENGTHS, do_not_specialize_on_alignment=gather.POINTERS)
def target_kernel(
    Q: Strided, kv: tl.tuple,
    indices: tl.tensor, index_stride: int, count: int, ranges: tl.tensor, runs: int, length: int,
    lse: tl.tensor, out: tl.tensor, scale: float,
    H: tl.constexpr, D: tl.constexpr, RUN: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    HEADS: tl.constexpr = TILES.heads
    KEYS: tl.constexpr = TILES.keys
    DEPTH: tl.constexpr = TILES.depth
    tiles = tl.cdiv(count, KEYS)
    token = (tl.program_id(0) // tiles).to(tl.int64)
    slot = tl.program_id(0) % tiles * KEYS + tl.arange(0, KEYS)
    row = indexed_rows((indices, index_stride, count, ranges, runs, length), token, slot)
    total = tl.zeros([KEYS], tl.float32)
    for first_head in range(0, H, HEADS):
        head = first_head + tl.arange(0, HEADS)
        real = (head < H) | (H % HEADS == 0)
        queries = _heads(Q, token, head, real)
        logits, _ = _products(queries, None, kv, row, D, D, RUN, DEPTH)
        shift = tl.load(lse + token * H + head, real, float("inf"))
        total += tl.sum(tl.exp2((logits * scale - shift[:, None]) * LOG2E), 0)
    tl.store(out + token * count + slot, tl.where(row >= 0, total, 0.0), slot < count)
