"""One row times packed weights, without the tensor cores.

In a step, a thread has one run of 16 values in each of its program's rows, under one scale.
"""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow, share
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.plans import allocate, launch, planned
from mixkern.ops.linear_step.inputs import Linear
from mixkern.ops.linear_step.kernels.configs import Tiles
from mixkern.ops.linear_step.kernels.product import columns_of, optional
from mixkern.ops.quant.kernels.values import as_factors, as_scales, fp8_values
from mixkern.ops.quant.kernels.words import HALF_SHIFT, add_fp4, add_int4, dealt
from mixkern.ops.quant.operands import BLOCK_COLUMNS


@triton.jit
def _load(Rows: tl.tensor, at: tl.tensor, stop: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    if WHOLE:
        return tl.load(Rows + at)
    else:
        return tl.load(Rows + at, at < stop, 0)


@triton.jit
def _in_runs(THREADS: tl.constexpr, RUN: tl.constexpr, APART: tl.constexpr) -> tl.tensor:
    """A row of offsets. The compiler sees no longer runs in it, and so gives each thread one."""
    places = tl.arange(0, THREADS * RUN)[None, :]
    return places // RUN * APART + places % RUN


@triton.jit
def _products(
    Codes: tl.tensor,
    Scales: tl.tensor,
    rows: tl.tensor,
    xs: tl.tuple,
    start: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tl.tensor:
    """Each run's sum. `xs` has the first eight values of each run of x, and the last eight."""
    THREADS: tl.constexpr = xs[0].shape[1] // 8
    WHOLE: tl.constexpr = start + 16 * THREADS <= K
    SCALING: tl.constexpr = FORMAT.scaling
    ELEMENT: tl.constexpr = FORMAT.element
    sums = tl.zeros((rows.shape[0], THREADS), tl.float32)
    if ELEMENT == "e4m3":
        at = start + tl.arange(0, 16 * THREADS)[None, :]
        values = dealt(fp8_values(_load(Codes + rows * K, at, K, WHOLE), ELEMENT, HAS_FP8), 16)
        x = dealt(xs[0], 8) + dealt(xs[1], 8)
        for j in tl.static_range(16):
            sums += values[j] * x[j]
    else:
        at = start // 8 + _in_runs(THREADS, 2, 2)
        Words = Codes.to(tl.pointer_type(tl.int32)) + rows * (K // 8)
        words = dealt(_load(Words, at, K // 8, WHOLE), 2)
        for j in tl.static_range(2):
            sums = (
                add_int4(sums, words[j], xs[j])
                if ELEMENT == "int4"
                else add_fp4(sums, words[j], xs[j])
            )
    if BLOCK:
        ACROSS: tl.constexpr = (K + BLOCK - 1) // BLOCK
        blocks = tl.minimum((start // 16 + tl.arange(0, THREADS)) // (BLOCK // 16), ACROSS - 1)
        Own = Scales + (rows // 128 if SCALING == "square" else rows) * ACROSS + blocks[None, :]
        # Flat, or the compiler would deal the rows out to the threads.
        scales = as_scales(tl.load(tl.ravel(Own)), SCALING, HAS_FP8).reshape(sums.shape)
        sums = (sums * HALF_SHIFT if ELEMENT == "e2m1" else sums) * scales
    return sums


@triton.jit
def packed_kernel(
    X: tl.tensor,
    Residual: tl.tensor,
    Out: tl.tensor,
    Gains: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    Weights: tl.tuple,
    Scales: tl.tuple,
    Factors: tl.tuple,
    Biases: tl.tuple,
    WIDTHS: tl.constexpr,
    RUNS: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
    HAS_FP8: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """RUNS has how many rows share a factor, for each weight."""
    COLUMNS: tl.constexpr = TILES.columns
    THREADS: tl.constexpr = 32 * TILES.warps
    FACTOR: tl.constexpr = FORMAT.factor
    columns = columns_of(Weights, Biases, WIDTHS, COLUMNS)
    residual, rows, Own = optional(Residual, columns.places, columns.live), columns.own, Scales[0]
    for i in tl.static_range(1, len(WIDTHS)):
        Own = tl.where(columns.which == i, Scales[i], Own)
    factor, up_factor = 1.0, 1.0
    if FACTOR != "":
        given = tl.zeros(rows.shape, tl.float32)
        for i in tl.static_range(len(WIDTHS)):
            given += optional(
                Factors[i], rows // RUNS[i], rows < tl.where(columns.which == i, WIDTHS[i], 0)
            )
        factor = as_factors(given, FACTOR)
        if ACTIVATION is not None:
            up_factor = as_factors(tl.load(Factors[1] + rows // RUNS[1]), FACTOR)
    sums, ups = tl.zeros((COLUMNS, THREADS), tl.float32), tl.zeros((COLUMNS, THREADS), tl.float32)
    squares = tl.zeros((1, 8 * THREADS), tl.float32)
    for start in tl.static_range(0, K, 16 * THREADS):
        xs: tl.tuple = ()
        for j in tl.static_range(2):
            at = start + j * 8 + _in_runs(THREADS, 8, 16)
            x = _load(X, at, K, start + 16 * THREADS <= K).to(tl.float32)
            if Gains is not None:
                squares += x * x
                x *= _load(Gains, at, K, start + 16 * THREADS <= K).to(tl.float32) + offset
            xs += (x,)
        sums += _products(columns.weight, Own, rows[:, None], xs, start, K, BLOCK, FORMAT, HAS_FP8)
        if ACTIVATION is not None:
            ups += _products(
                Weights[1], Scales[1], rows[:, None], xs, start, K, BLOCK, FORMAT, HAS_FP8
            )
    scale = 1.0 if Gains is None else tl.rsqrt(tl.sum(squares, 1) * (1.0 / K) + eps)
    out = tl.sum(sums, 1) * factor * scale + columns.bias
    if ACTIVATION is not None:
        out *= share(out, ACTIVATION) * (tl.sum(ups, 1) * up_factor * scale + columns.up_bias)
    tl.store(Out + columns.places, narrow(out + residual, Out.dtype.element_ty), columns.live)


@planned
def forward(call: Linear, tiles: Tiles) -> Tensor:
    """All the tensors are contiguous, and in tuples."""
    x, weights, biases, norm_weight, eps, offset, activation, residual, format, scales, factors = (
        call
    )
    out = allocate(x, *call.shape)
    widths = (out.shape[-1],) if activation else tuple(len(weight) for weight in weights)
    runs = tuple(
        1 if f is None else len(w) // len(f) for w, f in zip(weights, factors, strict=True)
    )
    block = BLOCK_COLUMNS.get(format.scaling, 0)
    launch(
        packed_kernel,
        (sum(cdiv(width, tiles.columns) for width in widths),),
        *(x, residual, out, norm_weight, eps, offset, weights, scales if block else weights),
        *(
            factors,
            biases,
            widths,
            runs,
            x.shape[-1],
            block,
            format,
            gpu_of(x).fp8,
            activation,
            tiles,
        ),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out
