"""The products. Each weight is read once, by one program, so no sum crosses programs."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import dot, narrow, share
from mixkern._device.gpu import cdiv
from mixkern._device.plans import allocate, launch, planned
from mixkern.ops.linear_step.inputs import Linear
from mixkern.ops.linear_step.kernels.configs import Choice


class Columns(NamedTuple):
    """A program's columns of the result, which all belong to one weight."""

    which: tl.tensor
    weight: tl.tensor  # a pointer to that weight
    own: tl.tensor  # their rows in it; the last one repeats past its end
    places: tl.tensor  # in the result
    live: tl.tensor
    bias: tl.tensor
    up_bias: tl.tensor


@triton.jit
def optional(Values: tl.tensor, own: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    if Values is None:
        return tl.zeros(own.shape, tl.float32)
    else:
        return tl.load(Values + own, wanted, 0.0).to(tl.float32)


@triton.jit
def columns_of(
    Weights: tl.tuple, Biases: tl.tuple, WIDTHS: tl.constexpr, COLUMNS: tl.constexpr
) -> Columns:
    """With a gate, WIDTHS leaves out the up projection, which is the second of the weights."""
    tile, Weight, width, first, which = tl.program_id(0), Weights[0], WIDTHS[0], 0, 0
    for i in tl.static_range(1, len(WIDTHS)):
        tiles = (WIDTHS[i - 1] + COLUMNS - 1) // COLUMNS
        later = (tile >= tiles) & (which == i - 1)
        tile, first = tl.where(later, tile - tiles, tile), tl.where(later, first + width, first)
        Weight, width = tl.where(later, Weights[i], Weight), tl.where(later, WIDTHS[i], width)
        which = tl.where(later, i, which)
    own = tile * COLUMNS + tl.arange(0, COLUMNS)
    live = own < width
    bias = optional(Biases[0], own, own < tl.where(which == 0, width, 0))
    for i in tl.static_range(1, len(WIDTHS)):
        bias += optional(Biases[i], own, own < tl.where(which == i, width, 0))
    up_bias = optional(Biases[1] if len(Weights) > len(WIDTHS) else None, own, live)
    rows = tl.minimum(own, width - 1).to(tl.int64)
    return Columns(tl.cast(which, tl.int32), Weight, rows, first + own, live, bias, up_bias)


@triton.jit
def _load(
    Rows: tl.tensor, at: tl.tensor, K: tl.constexpr, WHOLE: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    if WHOLE:
        return tl.load(Rows + at, eviction_policy=POLICY)
    else:
        return tl.load(Rows + at, at < K, 0.0, eviction_policy=POLICY)


@triton.jit
def vector_kernel(
    X: tl.tensor,
    Residual: tl.tensor,
    Out: tl.tensor,
    Gains: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    Weights: tl.tuple,
    Biases: tl.tuple,
    WIDTHS: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """One row, without the tensor cores. The norm's divisor is applied to the finished sums."""
    COLUMNS: tl.constexpr = TILES.columns
    STEP: tl.constexpr = TILES.depth * TILES.warps
    columns = columns_of(Weights, Biases, WIDTHS, COLUMNS)
    residual = optional(Residual, columns.places, columns.live)
    starts = columns.own[:, None] * K
    sums, ups = tl.zeros((COLUMNS, STEP), tl.float32), tl.zeros((COLUMNS, STEP), tl.float32)
    squares = tl.zeros((1, STEP), tl.float32)
    for start in tl.static_range(0, K, STEP):
        at = start + tl.arange(0, STEP)[None, :]
        # The weights pass through the caches once, and must not push x out of them.
        weights = _load(columns.weight + starts, at, K, start + STEP <= K, "evict_first")
        if ACTIVATION is not None:
            up_weights = _load(Weights[1] + starts, at, K, start + STEP <= K, "evict_first")
        x = _load(X, at, K, start + STEP <= K, "").to(tl.float32)
        if Gains is not None:
            squares += x * x
            x *= _load(Gains, at, K, start + STEP <= K, "").to(tl.float32) + offset
        sums += weights.to(tl.float32) * x
        if ACTIVATION is not None:
            ups += up_weights.to(tl.float32) * x
    scale = 1.0 if Gains is None else tl.rsqrt(tl.sum(squares, 1) * (1.0 / K) + eps)
    out = tl.sum(sums, 1) * scale + columns.bias
    if ACTIVATION is not None:
        out *= share(out, ACTIVATION) * (tl.sum(ups, 1) * scale + columns.up_bias)
    tl.store(Out + columns.places, narrow(out + residual, Out.dtype.element_ty), columns.live)


@triton.jit
def _total(sums: tl.tensor) -> tl.tensor:
    """The sum over 2 or 4 warps. `tl.sum` would exchange single words, with bank conflicts."""
    parts = sums.permute(1, 2, 0)
    if sums.shape[0] == 4:
        evens, odds = parts.reshape(sums.shape[1], sums.shape[2], 2, 2).split()
        parts = evens + odds
    first, second = parts.split()
    return first + second


@triton.jit(do_not_specialize=["M"])
def matrix_kernel(
    X: tl.tensor,
    Residual: tl.tensor,
    Out: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    Weights: tl.tuple,
    Biases: tl.tuple,
    WIDTHS: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """One tile of rows. The result's tile is too small to share, so the warps split the sum."""
    ROWS: tl.constexpr = TILES.rows
    COLUMNS: tl.constexpr = TILES.columns
    DEPTH: tl.constexpr = TILES.depth
    WARPS: tl.constexpr = TILES.warps
    WHOLE: tl.constexpr = K % (WARPS * DEPTH) == 0
    columns = columns_of(Weights, Biases, WIDTHS, COLUMNS)
    rows = tl.arange(0, ROWS).to(tl.int64)[:, None]
    places, live = rows * N + columns.places[None, :], (rows < M) & columns.live[None, :]
    residual = optional(Residual, places, live)
    starts = columns.own[None, :, None] * K
    inner = tl.arange(0, WARPS)[:, None, None] * DEPTH + tl.arange(0, DEPTH)[None, None, :]
    sums = tl.zeros((WARPS, ROWS, COLUMNS), tl.float32)
    ups = tl.zeros((WARPS, ROWS, COLUMNS), tl.float32)
    for start in range(0, K, WARPS * DEPTH):
        at = start + inner
        x = tl.load(X + rows[None] * K + at, (rows[None] < M) & (at < K), 0.0)
        weights = _load(columns.weight + starts, at, K, WHOLE, "evict_first")
        sums = dot(x, weights.permute(0, 2, 1), sums)
        if ACTIVATION is not None:
            weights = _load(Weights[1] + starts, at, K, WHOLE, "evict_first")
            ups = dot(x, weights.permute(0, 2, 1), ups)
    out = _total(sums) + columns.bias[None, :]
    if ACTIVATION is not None:
        out *= share(out, ACTIVATION) * (_total(ups) + columns.up_bias[None, :])
    tl.store(Out + places, narrow(out + residual, Out.dtype.element_ty), live)


@planned
def forward(call: Linear, choice: Choice) -> Tensor:
    """All the tensors are contiguous, and in tuples. Only the vector kernel takes a norm."""
    x, weights, biases, norm_weight, eps, offset, activation, residual = call[:8]
    out, (kernel, tiles) = allocate(x, *call.shape), choice
    N, K = out.shape[-1], x.shape[-1]
    widths = (N,) if activation else tuple(len(weight) for weight in weights)
    launch(
        vector_kernel if kernel == "vector" else matrix_kernel,
        (sum(cdiv(width, tiles.columns) for width in widths),),
        *(x, residual, out),
        *((norm_weight, eps, offset) if kernel == "vector" else (x.numel() // K, N)),
        *(weights, biases, widths, K, activation, tiles),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out
