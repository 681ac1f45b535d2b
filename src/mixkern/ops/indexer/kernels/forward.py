"""Indexer scores. Keys are the product's rows, so the sum over heads stays within four threads."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mixkern._device.addressing import strided
from mixkern._device.arithmetic import dot, relu
from mixkern._device.codes import decode_bytes, readable
from mixkern._device.gpu import cdiv, gpu_of, tma_ready
from mixkern._device.plans import launch, planned
from mixkern._device.windows import clip, dense
from mixkern.ops.indexer.kernels import configs, hopper_forward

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
    kernel, tiles, split, tma_keys = configs.choose(
        "forward", tokens, length, heads, dim, q.dtype, gpu, tma_ready(q), tma_ready(k)
    )
    start, end, k_scale = dense(start), dense(end), dense(k_scale)
    if kernel == "hopper":
        hopper_forward.scores(q, k, weights, start, end, scale, k_scale, out, fill, split, tiles)
        return
    q, k = readable(q, gpu), readable(k, gpu)
    keys = TensorDescriptor.from_tensor(k, [tiles.keys, tiles.width]) if tma_keys else strided(k)
    for head in range(0, heads, tiles.heads):
        launch(
            scores_kernel, (cdiv(tokens, tiles.tokens), cdiv(length, split)),
            strided(q), keys, strided(weights), start, end, k_scale, out, out.stride(0),
            scale, tokens, length, split, head, int(fill),
            H=heads, D=dim, TILES=tiles, TMA=tma_keys, ADD=head > 0, num_stages=tiles.stages,
        )  # fmt: skip


@triton.jit(
    do_not_specialize=["out_stride", "tokens", "length", "split", "first_head", "fill"],
    do_not_specialize_on_alignment=["start", "end", "k_scale"],
)
def scores_kernel(
    q: tl.tuple, k: tl.tuple, weights: tl.tuple,
    start: tl.tensor, end: tl.tensor, k_scale: tl.tensor, out: tl.tensor, out_stride: int,
    scale: float, tokens: int, length: int, split: int, first_head: int, fill: int,
    H: tl.constexpr, D: tl.constexpr, TILES: tl.constexpr, TMA: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    """With TMA, k is a descriptor."""
    TOKENS: tl.constexpr = TILES.tokens
    HEADS: tl.constexpr = TILES.heads
    KEYS: tl.constexpr = TILES.keys
    # Late tokens have the longest causal windows, so they go first.
    first_token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * TOKENS
    # Spare rows of the last block repeat its last token, which saves masks.
    token = tl.minimum(first_token + tl.arange(0, TOKENS), tokens - 1)
    real = first_token + tl.arange(0, TOKENS) < tokens
    out += token[None, :] * out_stride
    left = tl.program_id(1) * split
    right = left + tl.minimum(split, length - left)
    lo = clip(start, token, left, right, left)
    hi = clip(end, token, left, right, right)
    hi = tl.where(real, hi, left)
    last = tl.max(tl.where(lo < hi, hi, left))
    first = tl.min(tl.where(lo < hi, lo // KEYS * KEYS, last))

    column = tl.arange(0, TOKENS * HEADS)
    owner = tl.minimum(first_token + column // HEADS, tokens - 1)
    head = (first_head + column % HEADS).to(tl.int64)
    d = tl.arange(0, TILES.width).to(tl.int64)
    q_rows = owner * q.strides[0] + head * q.strides[1]
    q_at = q.pointer + (q_rows[:, None] + d[None, :] * q.strides[2])
    weights_at = weights.pointer + (owner * weights.strides[0] + head * weights.strides[1])
    if first < last:
        queries = decode_bytes(tl.load(q_at, (head < H)[:, None] & (d < D)[None, :], 0.0))
        gains = tl.load(weights_at, head < H, 0.0).to(tl.float32) * scale
        for base in tl.range(first, last, KEYS):
            key = base + tl.arange(0, KEYS)
            if TMA:
                block = k.load([base, 0])
            else:
                at = key.to(tl.int64)[:, None] * k.strides[0] + d[None, :] * k.strides[1]
                block = tl.load(k.pointer + at, (key < last)[:, None] & (d < D)[None, :], 0.0)
            if k_scale is not None:
                factor = tl.load(k_scale + key, key < last, 0.0).to(tl.float32)
            logits = dot(decode_bytes(block), queries.T)
            terms = relu(logits) * gains[None, :]
            if H % HEADS:  # an infinite key times a padding head's zeros is NaN
                terms = tl.where((head < H)[None, :], terms, 0.0)
            total = tl.sum(terms.reshape(KEYS, TOKENS, HEADS), 2)
            if k_scale is not None:
                total *= factor[:, None]
            seen = (key[:, None] >= lo[None, :]) & (key[:, None] < hi[None, :])
            if ADD:
                total += tl.load(out + key[:, None], seen, 0.0)
            tl.store(out + key[:, None], total, seen)
    if fill:
        _fill(out, tl.zeros_like(lo) + left, tl.where(real, lo, left))
        _fill(out, tl.where(real, hi, right), tl.zeros_like(hi) + right)


@triton.jit
def _fill(out: tl.tensor, first: tl.tensor, last: tl.tensor) -> None:
    for base in range(tl.min(first) // 32 * 32, tl.max(last), _FILL):
        key = base + tl.arange(0, _FILL)[:, None]
        tl.store(out + key, -float("inf"), (key >= first[None, :]) & (key < last[None, :]))
