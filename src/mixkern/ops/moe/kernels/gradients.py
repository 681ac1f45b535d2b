"""The gradients of a grouped product, on any GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import dot, narrow
from mixkern._device.gpu import cdiv, gpu_of, tma_ready
from mixkern._device.plans import allocate, launch, planned
from mixkern.ops.moe.inputs import Gather, gathered
from mixkern.ops.moe.kernels import configs, hopper_gradient
from mixkern.ops.moe.kernels.groups import (
    find_tile,
    group_lanes,
    group_rows,
    in_bands,
    most_row_tiles,
)
from mixkern.ops.moe.kernels.product import is_ready, matmul
from mixkern.ops.quant.kernels.values import (
    RowPointers,
    across_of,
    load_stored,
    load_values,
    row_factors,
    stored,
    weight_rows,
)
from mixkern.ops.quant.operands import Operand

SUMMED = tl.constexpr(64)  # the side of a tile of the bias's gradient


def input_gradient(dout: Tensor, w: Operand, sizes: Tensor, tokens: Tensor | None = None) -> Tensor:
    if not w.quantized:
        return matmul(Operand(dout), Operand(w.data.mT), sizes, None, dout.dtype, tokens)
    return _quantized_input_gradient(gathered(dout, tokens), w, sizes)


@planned
def _quantized_input_gradient(dout: Tensor, w: Operand, sizes: Tensor) -> Tensor:
    (M, N), K, E, gpu = dout.shape, w.columns, len(sizes), gpu_of(dout)
    out, width = allocate(dout, M, K), dout.element_size()
    tiles = configs.choose("input_gradient", configs.Problem(M, E, N, K, width, width), gpu).tiles
    launch(
        input_gradient_kernel,
        (most_row_tiles(M, E, tiles.rows) * cdiv(K, tiles.columns),),
        dout,
        stored(w),
        sizes.contiguous(),
        out,
        E,
        M,
        N,
        K,
        across_of(w),
        *w.format,
        gpu.fp8,
        *tiles[:3],
        group_lanes(E),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out


@triton.jit(do_not_specialize=["E", "M"])
def input_gradient_kernel(
    Dout: tl.tensor,
    W: tl.tuple,
    Sizes: tl.tensor,
    Out: tl.tensor,
    E: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    across: tl.tensor,
    SCALING: tl.constexpr,
    ELEMENT: tl.constexpr,
    FACTOR: tl.constexpr,
    HAS_FP8: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """For quantized weights, whose blocks run across this sum and not along it."""
    tile = find_tile(Sizes, E, M, tl.cdiv(K, COLUMNS), ROWS, tl.arange(0, LANES))
    if tile.row >= tile.stop:
        return
    real, column = tile.group < E, tile.column_tile * COLUMNS
    rows = (tile.row + tl.arange(0, ROWS)).to(tl.int64)
    dout = RowPointers(Dout + rows[:, None] * N, 1, N, Dout, rows < tile.stop)
    dtype: tl.constexpr = tl.float32 if Dout.dtype.element_ty == tl.float32 else tl.bfloat16
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, tl.where(real, N, 0), DEPTH):
        summed = first + tl.arange(0, DEPTH)
        w = weight_rows(W, tile.group, summed, summed < N, N, K, across, SCALING)
        right = load_values(w, column, K, COLUMNS, tl.float32, SCALING, ELEMENT, HAS_FP8)
        right *= row_factors(W, tile.group, summed[:, None], w.live[:, None], N, FACTOR)
        left = load_values(dout, first, N, DEPTH, dtype, "", "", HAS_FP8)
        acc = dot(left, narrow(right, dtype), acc)
    out = narrow(acc, Out.dtype.element_ty)
    columns = column + tl.arange(0, COLUMNS)[None, :]
    tl.store(Out + rows[:, None] * K + columns, out, dout.live[:, None] & (columns < K))


@planned
def weight_gradient(
    dout: Tensor, x: Tensor, sizes: Tensor, tokens: Gather = (None, None)
) -> Tensor:
    M = len(dout if tokens[0] is None else tokens[0])
    N, K, E, gpu = dout.shape[1], x.shape[1], len(sizes), gpu_of(x)
    out, sizes = allocate(x, E, N, K), sizes.contiguous()
    width, ready = x.element_size(), all(map(is_ready, (dout, x), tokens))
    problem = configs.Problem(M, E, N, K, width, width, ready, tma_ready(out))
    kernel, tiles = configs.choose("weight_gradient", problem, gpu)
    if kernel == "hopper":
        hopper_gradient.weight_gradient(dout, x, tokens, M, sizes, out, tiles, gpu)
        return out
    dout, x = map(gathered, (dout, x), tokens)
    launch(
        weight_gradient_kernel,
        (E * cdiv(N, tiles.rows) * cdiv(K, tiles.columns),),
        dout,
        dout.stride(),
        x,
        x.stride(),
        sizes,
        out,
        E,
        M,
        N,
        K,
        *tiles[:3],
        group_lanes(E),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out


@triton.jit(do_not_specialize=["E", "M"])
def weight_gradient_kernel(
    Dout: tl.tensor,
    dout_strides: tl.tuple,
    X: tl.tensor,
    x_strides: tl.tuple,
    Sizes: tl.tensor,
    Out: tl.tensor,
    E: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    down, across = tl.cdiv(N, ROWS), tl.cdiv(K, COLUMNS)
    group = tl.program_id(0) // (down * across)
    row_tile, column_tile = in_bands(tl.program_id(0) % (down * across), down, across)
    start, stop = group_rows(Sizes, group, E, M, tl.arange(0, LANES))
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, stop, DEPTH):
        summed = (first + tl.arange(0, DEPTH)).to(tl.int64)
        live = summed < stop
        dout = RowPointers(Dout + summed[:, None] * dout_strides[0], dout_strides[1], N, Dout, live)
        x = RowPointers(X + summed[:, None] * x_strides[0], x_strides[1], K, X, live)
        left = load_stored(dout, row_tile * ROWS, ROWS)
        acc = dot(left.T, load_stored(x, column_tile * COLUMNS, COLUMNS), acc)
    rows = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pointers = Out + (group.to(tl.int64) * N + rows) * K + columns
    tl.store(pointers, narrow(acc, Out.dtype.element_ty), (rows < N) & (columns < K))


def bias_gradient(dout: Tensor, sizes: Tensor, weights: Tensor | None = None) -> Tensor:
    (M, N), E = dout.shape, len(sizes)
    out = dout.new_empty(E, N, dtype=torch.float32)
    launch(
        bias_gradient_kernel,
        (E * cdiv(N, SUMMED.value),),
        dout,
        weights,
        sizes.contiguous(),
        out,
        E,
        M,
        N,
        group_lanes(E),
    )
    return out


@triton.jit(do_not_specialize=["E", "M"])
def bias_gradient_kernel(
    Dout: tl.tensor,
    Weights: tl.tensor,
    Sizes: tl.tensor,
    Out: tl.tensor,
    E: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    group = tl.program_id(0) // tl.cdiv(N, SUMMED)
    columns = tl.program_id(0) % tl.cdiv(N, SUMMED) * SUMMED + tl.arange(0, SUMMED)
    start, stop = group_rows(Sizes, group, E, M, tl.arange(0, LANES))
    sums = tl.zeros((SUMMED, SUMMED), tl.float32)
    for first in range(start, stop, SUMMED):
        rows = (first + tl.arange(0, SUMMED)).to(tl.int64)[:, None]
        mask = (rows < stop) & (columns < N)[None, :]
        part = tl.load(Dout + rows * N + columns[None, :], mask, 0).to(tl.float32)
        sums += part if Weights is None else part * tl.load(Weights + rows, rows < stop, 0)
    tl.store(Out + group.to(tl.int64) * N + columns, tl.sum(sums, 0), columns < N)
