"""The indexer's gradients, and its scores at chosen keys.

One kernel walks a token's keys for dq and dweights. For chosen keys it also scatters dk. A window
shares its keys with many tokens, so there a second kernel walks a block of keys' tokens instead.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device import gather
from mixkern._device.addressing import strided
from mixkern._device.arithmetic import dot, narrow, relu
from mixkern._device.codes import decode_bytes, readable
from mixkern._device.gather import indexed_rows, load_columns, store_columns
from mixkern._device.gpu import Gpu, cdiv, gpu_of
from mixkern._device.plans import allocate, launch, planned
from mixkern._device.row_sums import Sums, add_to_rows, add_up
from mixkern._device.windows import clip, dense
from mixkern.ops.indexer.kernels import configs

_TOKENS = tl.constexpr(256)  # that a program walks for its block of keys


class _Call(NamedTuple):
    grad: Tensor
    q: Tensor
    k: Tensor
    weights: Tensor
    window: tuple[Tensor | None, ...]  # start, end and k_scale
    scale: float


def _inputs(q: Tensor, k: Tensor, weights: Tensor, gpu: Gpu) -> tuple[Any, ...]:
    """The first arguments of each kernel here."""
    return strided(readable(q, gpu)), strided(weights), strided(readable(k, gpu))


@planned
def scores_at(q: Tensor, k: Tensor, weights: Tensor, indices: Tensor, scale: float) -> Tensor:
    out = allocate(q, *indices.shape, dtype=torch.float32)
    if out.numel():
        (tokens, heads, dim), length, gpu = q.shape, k.shape[0], gpu_of(q)
        tiles = configs.choose("indexed", tokens, length, heads, dim, q.dtype, gpu).tiles
        launch(
            scores_at_kernel, (tokens * cdiv(indices.shape[1], tiles.keys),),
            *_inputs(q, k, weights, gpu), *gather.naming(indices, None, length), out, scale,
            heads, dim, tiles, num_stages=tiles.stages,
        )  # fmt: skip
    return out


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    indices: Tensor | None,
    scale: float,
    k_scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q (in its dtype), k, weights and k_scale. FP8 gets empty ones."""
    tokens, length = q.shape[0], k.shape[0]
    quantized = q.dtype == torch.float8_e4m3fn
    dq, dk = q.new_empty(0 if quantized else q.shape), grad.new_zeros(0 if quantized else k.shape)
    dweights, dscale = grad.new_empty(weights.shape), grad.new_zeros(length)
    if tokens == 0:
        return dq, dk, dweights, dscale
    call = _Call(grad, q, k, weights, (dense(start), dense(end), dense(k_scale)), scale)
    by_token = partial(_by_token, call, indices, None if quantized else dq, dweights)
    add_up(by_token, None if indices is None else dk)
    if indices is None and length:
        by_key = partial(_by_key, call)
        add_up(by_key, None if quantized else dk, None if k_scale is None else dscale)
    return dq, dk, dweights, dscale


@planned
def _by_token(
    call: _Call, indices: Tensor | None, dq: Tensor | None, dweights: Tensor, dk: Sums | None
) -> None:
    grad, q, k, weights, window, scale = call
    (tokens, heads, dim), length, gpu = q.shape, k.shape[0], gpu_of(q)
    tiles = configs.choose("backward", tokens, length, heads, dim, q.dtype, gpu).tiles
    launch(
        by_token_kernel, (tokens, cdiv(heads, tiles.heads)),
        *_inputs(q, k, weights, gpu), *gather.naming(indices, None, length), *window,
        grad, *grad.stride(), dq, dk, dweights, scale, heads, dim, tiles, num_stages=tiles.stages,
    )  # fmt: skip


@planned
def _by_key(call: _Call, dk: Sums | None, dscale: Sums | None) -> None:
    grad, q, k, weights, window, scale = call
    (tokens, heads, dim), length, gpu = q.shape, k.shape[0], gpu_of(q)
    tiles = configs.choose("backward", tokens, length, heads, dim, q.dtype, gpu).tiles
    programs = cdiv(length, tiles.keys) * cdiv(tokens, _TOKENS.value)
    launch(
        by_key_kernel, (programs, cdiv(heads, tiles.heads)),
        *_inputs(q, k, weights, gpu), *window, grad, *grad.stride(), dk, dscale,
        scale, tokens, length, heads, dim, tiles, num_stages=tiles.stages,
    )  # fmt: skip


@triton.jit
def _load_token(
    q: tl.tuple, weights: tl.tuple, token: tl.tensor, head: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """These heads' queries and weights."""
    real, head = head < H, head.to(tl.int64)
    rows = q.pointer + token * q.strides[0] + head * q.strides[1]
    query = load_columns(rows, q.strides[2], real, 0, WIDTH, D)
    at = weights.pointer + token * weights.strides[0] + head * weights.strides[1]
    gains = tl.load(at, real, 0.0)
    return decode_bytes(query), gains.to(tl.float32)


@triton.jit
def _load_keys(k: tl.tuple, row: tl.tensor, D: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    rows = k.pointer + row.to(tl.int64) * k.strides[0]
    return decode_bytes(load_columns(rows, k.strides[1], row >= 0, 0, WIDTH, D))


@triton.jit
def _product(dlogits: tl.tensor, x: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """acc + dlogits @ x. A mean over many tokens makes dlogits too small for float16."""
    if x.dtype == tl.float16:
        return tl.dot(dlogits, x.to(tl.float32), acc, input_precision="tf32")
    else:
        return dot(narrow(dlogits, x.dtype), x, acc)


@triton.jit(do_not_specialize=gather.LENGTHS, do_not_specialize_on_alignment=gather.POINTERS)
def scores_at_kernel(
    q: tl.tuple, weights: tl.tuple, k: tl.tuple,
    indices: tl.tensor, index_stride: int, count: int, ranges: tl.tensor, runs: int, length: int,
    out: tl.tensor, scale: float,
    H: tl.constexpr, D: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    HEADS: tl.constexpr = TILES.heads
    KEYS: tl.constexpr = TILES.keys
    WIDTH: tl.constexpr = TILES.width
    tiles = tl.cdiv(count, KEYS)
    token = (tl.program_id(0) // tiles).to(tl.int64)
    slot = tl.program_id(0) % tiles * KEYS + tl.arange(0, KEYS)
    row = indexed_rows((indices, index_stride, count, ranges, runs, length), token, slot)
    keys, total = _load_keys(k, row, D, WIDTH), tl.zeros([KEYS], tl.float32)
    for first in range(0, H, HEADS):
        query, gains = _load_token(q, weights, token, first + tl.arange(0, HEADS), H, D, WIDTH)
        total += tl.sum(relu(dot(keys, query.T)) * gains[None, :], 1)
    tl.store(
        out + token * count + slot, tl.where(row >= 0, total * scale, -float("inf")), slot < count
    )


@triton.jit(
    do_not_specialize=[*gather.LENGTHS, "grad_row", "grad_column"],
    do_not_specialize_on_alignment=[*gather.POINTERS, "start", "end", "k_scale", "grad"],
)
def by_token_kernel(
    q: tl.tuple, weights: tl.tuple, k: tl.tuple,
    indices: tl.tensor, index_stride: int, count: int, ranges: tl.tensor, runs: int, length: int,
    start: tl.tensor, end: tl.tensor, k_scale: tl.tensor,
    grad: tl.tensor, grad_row: int, grad_column: int,
    dq: tl.tensor, dk: tl.tuple, dweights: tl.tensor, scale: float,
    H: tl.constexpr, D: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    HEADS: tl.constexpr = TILES.heads
    KEYS: tl.constexpr = TILES.keys
    WIDTH: tl.constexpr = TILES.width
    token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)  # long windows first
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    query, gains = _load_token(q, weights, token, head, H, D, WIDTH)
    last = clip(end, token, 0, length, length) if indices is None else count
    dquery, dgains = tl.zeros([HEADS, WIDTH], tl.float32), tl.zeros([HEADS], tl.float32)
    for base in range(clip(start, token, 0, length, 0), last, KEYS):
        slot = base + tl.arange(0, KEYS)
        if indices is None:
            row = tl.where(slot < last, slot, -1)
        else:
            row = indexed_rows((indices, index_stride, count, ranges, runs, length), token, slot)
        keys = _load_keys(k, row, D, WIDTH)
        dscores = tl.load(grad + token * grad_row + slot.to(tl.int64) * grad_column, row >= 0, 0.0)
        dscores *= scale
        if k_scale is not None:
            dscores *= tl.load(k_scale + row, row >= 0, 0.0).to(tl.float32)
        active = tl.where(row[None, :] >= 0, relu(dot(query, keys.T)), 0.0)
        dgains += tl.sum(active * dscores[None, :], 1)
        if dq is not None:
            dlogits = tl.where(active > 0, gains[:, None] * dscores[None, :], active)
            dquery = _product(dlogits, keys, dquery)
        if indices is not None:
            # Recomputed: Triton 3.6 can miscompile a product's transpose that feeds another.
            active = relu(dot(keys, query.T))
            dkeys = _product(tl.where(active > 0, dscores[:, None] * gains[None, :], active), query)
            add_to_rows(dk, row, dkeys, 0, WIDTH, D)
    tl.store(dweights + token * H + head, dgains, head < H)
    if dq is not None:
        store_columns(dq + (token * H + head) * D, dquery, head < H, 0, D)


@triton.jit(
    do_not_specialize=["grad_row", "grad_column", "tokens", "length"],
    do_not_specialize_on_alignment=["start", "end", "k_scale", "grad"],
)
def by_key_kernel(
    q: tl.tuple, weights: tl.tuple, k: tl.tuple,
    start: tl.tensor, end: tl.tensor, k_scale: tl.tensor,
    grad: tl.tensor, grad_row: int, grad_column: int, dk: tl.tuple, dscale: tl.tuple,
    scale: float, tokens: int, length: int,
    H: tl.constexpr, D: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    HEADS: tl.constexpr = TILES.heads
    KEYS: tl.constexpr = TILES.keys
    WIDTH: tl.constexpr = TILES.width
    blocks = tl.cdiv(length, KEYS)
    left = tl.program_id(0) % blocks * KEYS
    right, key = tl.minimum(left + KEYS, length), left + tl.arange(0, KEYS)
    mine = tl.minimum(tl.program_id(0) // blocks * _TOKENS + tl.arange(0, _TOKENS), tokens - 1)
    overlaps = clip(start, mine, left, right, left) < clip(end, mine, left, right, right)
    first, last = tl.min(tl.where(overlaps, mine, tokens)), tl.max(tl.where(overlaps, mine + 1, 0))
    if first < last:
        head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
        row = tl.where(key < length, key, -1)
        keys = _load_keys(k, row, D, WIDTH)
        dkeys, dfactor = tl.zeros([KEYS, WIDTH], tl.float32), tl.zeros([KEYS], tl.float32)
        for turn in range(first, last):
            token = tl.cast(turn, tl.int64)
            seen = key >= clip(start, token, left, right, left)
            seen &= key < clip(end, token, left, right, right)
            query, gains = _load_token(q, weights, token, head, H, D, WIDTH)
            dscores = tl.load(grad + token * grad_row + key.to(tl.int64) * grad_column, seen, 0.0)
            active = tl.where(seen[:, None], relu(dot(keys, query.T)), 0.0)
            if k_scale is not None:
                dfactor += tl.where(seen, dscores * tl.sum(active * gains[None, :], 1), 0.0)
            if dk is not None:
                # A NaN reaches dk through `active` alone, so it stays inside its window.
                finite = tl.where(tl.abs(query.to(tl.float32)) < float("inf"), query, 0.0)
                dlogits = tl.where(active > 0, dscores[:, None] * gains[None, :], active)
                dkeys = _product(dlogits, finite, dkeys)
        if k_scale is not None:
            add_to_rows(dscale, row, dfactor[:, None] * scale, 0, 1, 1)
            dkeys *= tl.load(k_scale + key, key < length, 0.0).to(tl.float32)[:, None]
        if dk is not None:
            add_to_rows(dk, row, dkeys * scale, 0, WIDTH, D)
