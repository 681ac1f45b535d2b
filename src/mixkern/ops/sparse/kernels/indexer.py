"""Indexer scores. Keys are the product's rows, so the sum over heads stays within four threads."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mixkern._core.gpu import cdiv, gpu_of, power_of_2, tma_ready
from mixkern._core.jit import dot
from mixkern._core.plans import launch, planned
from mixkern.ops.sparse.kernels import configs
from mixkern.ops.sparse.kernels.rows import decode, readable
from mixkern.ops.sparse.kernels.windows import clip, dense

_LEAST_SPLIT = 512  # keys; fewer would not pay for loading the queries
_PROGRAMS = 16  # per multiprocessor, which splitting the keys aims at
_FILL = tl.constexpr(256)


@planned
def scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    scale: float,
    k_scale: Tensor | None,
    out: Tensor,
    fill: bool,
) -> None:
    """Write scores to the first S columns of `out`; outside the windows, −inf only if `fill`."""
    (tokens, heads, dim), length = q.shape, len(k)
    if tokens == 0 or length == 0:
        return
    gpu = gpu_of(q)
    tiles = configs.indexer(heads, dim, q.dtype, gpu)
    q, k = readable(q, gpu), readable(k, gpu)
    blocks, width = cdiv(tokens, tiles.tokens * tiles.products), power_of_2(dim, 32)
    splits = cdiv(_PROGRAMS * gpu.multiprocessors, blocks)
    split = cdiv(length, splits * _LEAST_SPLIT) * _LEAST_SPLIT
    tma = gpu.capability == 90 and tma_ready(k)
    keys = TensorDescriptor.from_tensor(k, [tiles.keys, width]) if tma else k
    for head in range(0, heads, tiles.heads):
        launch(
            _scores_kernel, (blocks, cdiv(length, split)),
            q, q.stride(), keys, k.stride(), weights, weights.stride(),
            dense(start), dense(end), dense(k_scale), out, out.stride(0),
            scale, tokens, length, split, head, int(fill),
            H=heads, D=dim, TOKENS=tiles.tokens, HEADS=tiles.heads, KEYS=tiles.keys, WIDTH=width,
            PRODUCTS=tiles.products, TMA=tma, ADD=head > 0,
            num_stages=tiles.stages, num_warps=tiles.warps, maxnreg=tiles.registers,
        )  # fmt: skip


@triton.jit(
    do_not_specialize=["out_stride", "tokens", "length", "split", "first_head", "fill"],
    do_not_specialize_on_alignment=["start", "end", "k_scale"],
)
def _scores_kernel(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple,
    weights: tl.tensor, weight_strides: tl.tuple,
    start: tl.tensor, end: tl.tensor, k_scale: tl.tensor, out: tl.tensor, out_stride: int,
    scale: float, tokens: int, length: int, split: int, first_head: int, fill: int,
    H: tl.constexpr, D: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr,
    KEYS: tl.constexpr, WIDTH: tl.constexpr, PRODUCTS: tl.constexpr,
    TMA: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    # Late tokens have the longest causal windows, so they go first.
    first_token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * (TOKENS * PRODUCTS)
    left = tl.program_id(1) * split
    right = left + tl.minimum(split, length - left)
    first, last = right, left
    windows: tl.tuple = ()
    for i in tl.static_range(PRODUCTS):
        # Spare rows of the last block repeat its last token, which saves masks.
        wanted = first_token + i * TOKENS + tl.arange(0, TOKENS)
        token, real = tl.minimum(wanted, tokens - 1), wanted < tokens
        lo = clip(start, token, left, right, left)
        hi = tl.where(real, clip(end, token, left, right, right), left)
        last = tl.maximum(last, tl.max(tl.where(lo < hi, hi, left)))
        first = tl.minimum(first, tl.min(tl.where(lo < hi, lo // KEYS * KEYS, right)))
        windows += ((out + token[None, :] * out_stride, lo, hi, real),)

    column = tl.arange(0, TOKENS * HEADS)
    head = (first_head + column % HEADS).to(tl.int64)
    d = tl.arange(0, WIDTH).to(tl.int64)
    if first < last:
        askers: tl.tuple = ()
        for i in tl.static_range(PRODUCTS):
            owner = tl.minimum(first_token + i * TOKENS + column // HEADS, tokens - 1)
            at = (owner * q_strides[0] + head * q_strides[1])[:, None] + d[None, :] * q_strides[2]
            queries = decode(tl.load(q + at, (head < H)[:, None] & (d < D)[None, :], 0.0))
            own = weights + owner * weight_strides[0] + head * weight_strides[1]
            askers += ((queries, tl.load(own, head < H, 0.0).to(tl.float32) * scale),)
        for base in tl.range(first, last, KEYS):
            key = base + tl.arange(0, KEYS)
            if TMA:
                block = k.load([base, 0])
            else:
                places = key.to(tl.int64)[:, None] * k_strides[0] + d[None, :] * k_strides[1]
                block = tl.load(k + places, (key < last)[:, None] & (d < D)[None, :], 0.0)
            factor = None
            if k_scale is not None:
                factor = tl.load(k_scale + key, key < last, 0.0).to(tl.float32)
            for i in tl.static_range(PRODUCTS):
                _score(decode(block), key, factor, askers[i], windows[i], head < H, H, HEADS, ADD)
    if fill:
        for i in tl.static_range(PRODUCTS):
            _fill_around(windows[i], left, right)


@triton.jit
def _score(
    block: tl.tensor, key: tl.tensor, factor: tl.tensor, asker: tl.tuple, window: tl.tuple,
    real_head: tl.tensor, H: tl.constexpr, HEADS: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    queries, gains = asker
    out, lo, hi, _ = window
    terms = tl.maximum(dot(block, queries.T), 0.0, tl.PropagateNan.ALL) * gains[None, :]
    if H % HEADS:  # an infinite key times a padding head's zeros is NaN
        terms = tl.where(real_head[None, :], terms, 0.0)
    total = tl.sum(terms.reshape(block.shape[0], lo.shape[0], HEADS), 2)
    if factor is not None:
        total *= factor[:, None]
    seen = (key[:, None] >= lo[None, :]) & (key[:, None] < hi[None, :])
    if ADD:
        total += tl.load(out + key[:, None], seen, 0.0)
    tl.store(out + key[:, None], total, seen)


@triton.jit
def _fill_around(window: tl.tuple, left: tl.tensor, right: tl.tensor) -> None:
    out, lo, hi, real = window
    _fill(out, tl.zeros_like(lo) + left, tl.where(real, lo, left))
    _fill(out, tl.where(real, hi, right), tl.zeros_like(hi) + right)


@triton.jit
def _fill(out: tl.tensor, first: tl.tensor, last: tl.tensor) -> None:
    for base in range(tl.min(first) // 32 * 32, tl.max(last), _FILL):
        key = base + tl.arange(0, _FILL)[:, None]
        tl.store(out + key, -float("inf"), (key >= first[None, :]) & (key < last[None, :]))
