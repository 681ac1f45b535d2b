"""Indexer scores. Keys are the product's rows, so the sum over heads stays within four threads."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mixkern._device.arithmetic import dot
from mixkern._device.codes import decode_bytes, readable
from mixkern._device.gpu import cdiv, gpu_of, power_of_2, tma_ready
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
    hopper_tiles = configs.hopper_indexer(tokens, heads, dim, q.dtype)
    if hopper_tiles and gpu.hopper and tma_ready(q) and tma_ready(k):
        inputs = q, k, weights, dense(start), dense(end), scale, dense(k_scale)
        split = configs.indexer_split(cdiv(tokens, 2 * hopper_forward.TOKENS.value), length, gpu)
        hopper_forward.scores(*inputs, out, fill, split, hopper_tiles)
        return
    tiles = configs.indexer(heads, dim, q.dtype)
    q, k = readable(q, gpu), readable(k, gpu)
    blocks, width = cdiv(tokens, tiles.tokens), power_of_2(dim, 32)
    split = configs.indexer_split(blocks, length, gpu)
    tma = gpu.capability == 90 and tma_ready(k)
    keys = TensorDescriptor.from_tensor(k, [tiles.keys, width]) if tma else k
    for head in range(0, heads, tiles.heads):
        launch(
            scores_kernel, (blocks, cdiv(length, split)),
            q, q.stride(), keys, k.stride(), weights, weights.stride(),
            dense(start), dense(end), dense(k_scale), out, out.stride(0),
            scale, tokens, length, split, head, int(fill),
            H=heads, D=dim, TOKENS=tiles.tokens, HEADS=tiles.heads, KEYS=tiles.keys, WIDTH=width,
            TMA=tma, ADD=head > 0, num_stages=tiles.stages,
        )  # fmt: skip


@triton.jit(
    do_not_specialize=["out_stride", "tokens", "length", "split", "first_head", "fill"],
    do_not_specialize_on_alignment=["start", "end", "k_scale"],
)
def scores_kernel(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple,
    weights: tl.tensor, weight_strides: tl.tuple,
    start: tl.tensor, end: tl.tensor, k_scale: tl.tensor, out: tl.tensor, out_stride: int,
    scale: float, tokens: int, length: int, split: int, first_head: int, fill: int,
    H: tl.constexpr, D: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr,
    KEYS: tl.constexpr, WIDTH: tl.constexpr, TMA: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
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
    d = tl.arange(0, WIDTH).to(tl.int64)
    q += (owner * q_strides[0] + head * q_strides[1])[:, None] + d[None, :] * q_strides[2]
    weights += owner * weight_strides[0] + head * weight_strides[1]
    if first < last:
        queries = decode_bytes(tl.load(q, (head < H)[:, None] & (d < D)[None, :], 0.0))
        gains = tl.load(weights, head < H, 0.0).to(tl.float32) * scale
        for base in tl.range(first, last, KEYS):
            key = base + tl.arange(0, KEYS)
            if TMA:
                block = k.load([base, 0])
            else:
                at = key.to(tl.int64)[:, None] * k_strides[0] + d[None, :] * k_strides[1]
                block = tl.load(k + at, (key < last)[:, None] & (d < D)[None, :], 0.0)
            if k_scale is not None:
                factor = tl.load(k_scale + key, key < last, 0.0).to(tl.float32)
            logits = dot(decode_bytes(block), queries.T)
            terms = tl.maximum(logits, 0.0, tl.PropagateNan.ALL) * gains[None, :]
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
