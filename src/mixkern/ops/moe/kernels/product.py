"""The grouped product on any GPU, in any format, with the expert layer's gather and activation.

The weights are the MMA's left operand: decoded ones then go straight from registers into it, and
a tile can have as few as 16 rows of x.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import dot, narrow, relu
from mixkern._device.gpu import cdiv, gpu_of, tma_ready
from mixkern._device.plans import allocate, launch, planned
from mixkern.ops.moe.inputs import Activation
from mixkern.ops.moe.kernels import configs, hopper_4bit, hopper_packed, hopper_product
from mixkern.ops.moe.kernels.activations import Epilogue, gated, in_halves, limit_of, marked
from mixkern.ops.moe.kernels.groups import find_tile, group_lanes, most_row_tiles
from mixkern.ops.moe.kernels.rows import decode_rows
from mixkern.ops.quant.kernels.values import (
    RowPointers,
    across_of,
    as_fp8,
    as_scales,
    load_stored,
    load_values,
    row_factors,
    stored,
    weight_rows,
)
from mixkern.ops.quant.operands import Operand

PLAIN = Activation("", None)
FLOAT_SCALINGS = "tensor", "rows", "block", "square"


@planned
def matmul(
    x: Operand,
    w: Operand,
    sizes: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    tokens: Tensor | None = None,
) -> Tensor:
    out = allocate(x.data, len(x.data if tokens is None else tokens), w.data.shape[1], dtype=dtype)
    _multiply(x, tokens, w, sizes, bias, PLAIN, out, None)
    return out


def activated_matmul(
    x: Operand,
    tokens: Tensor | None,
    w: Operand,
    sizes: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    activation: Activation,
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    M, N = len(x.data if tokens is None else tokens), w.data.shape[1]
    out = allocate(x.data, M, N // 2 if activation.gated else N, dtype=dtype)
    kept = allocate(out, M, N) if keep else None
    _multiply(x, tokens, w, sizes, bias, activation, out, kept)
    return out, kept


def is_ready(x: Tensor, tokens: Tensor | None) -> bool:
    """Hopper gathers rows 16 bytes at a time, which Triton must be able to tell."""
    return tma_ready(x) and (tokens is None or x.stride(0) % 16 == 0)


def _multiply(
    x: Operand,
    tokens: Tensor | None,
    w: Operand,
    sizes: Tensor,
    bias: Tensor | None,
    activation: Activation,
    out: Tensor,
    kept: Tensor | None,
) -> None:
    M, (E, N, _), K, gpu = len(out), w.data.shape, w.columns, gpu_of(out)
    sizes, bias = sizes.contiguous(), None if bias is None else bias.contiguous()
    fp8 = x.format.scaling in ("tensor", "block") and w.format.scaling in FLOAT_SCALINGS
    if x.quantized and not (fp8 and gpu.fp8):
        # Float16 is too narrow for some formats' values.
        dtype = torch.bfloat16 if w.quantized and out.dtype != torch.float32 else out.dtype
        x = Operand(decode_rows(x, sizes, dtype))
    x_ready = is_ready(x.data, tokens)
    w_ready = tma_ready(w.data) or (not w.quantized and tma_ready(w.data.mT))
    widths = x.data.element_size(), out.element_size()
    problem = configs.Problem(M, E, N, K, *widths, x_ready, w_ready, w.format, activation.name)
    kernel, tiles = configs.choose("forward", problem, gpu)
    epilogue = Epilogue(bias, out, kept, limit_of(activation))
    if kernel == "hopper":
        hopper_product.multiply(x, tokens, w, sizes, epilogue, activation.name, tiles, gpu)
    elif kernel == "hopper_packed":
        hopper_packed.multiply(x.data, tokens, w, sizes, epilogue, activation.name, tiles, gpu)
    elif kernel == "hopper_4bit":
        hopper_4bit.multiply(x.data, tokens, w, sizes, epilogue, activation.name, tiles)
    else:
        launch(
            product_kernel,
            (most_row_tiles(M, E, tiles.rows) * cdiv(N, tiles.columns),),
            *(stored(x), tokens, stored(w), sizes, E, M, N, K, across_of(w), epilogue),
            *(activation.name, x.format, w.format, gpu.fp8, tiles, group_lanes(E)),
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )


@triton.jit(do_not_specialize=["E", "M"])
def product_kernel(
    X: tl.tuple,
    Tokens: tl.tensor,
    W: tl.tuple,
    Sizes: tl.tensor,
    E: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    across: tl.tensor,
    epilogue: tl.tuple,
    ACTIVATION: tl.constexpr,
    X_FORMAT: tl.constexpr,
    W_FORMAT: tl.constexpr,
    HAS_FP8: tl.constexpr,
    TILES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = TILES.rows
    COLUMNS: tl.constexpr = TILES.columns
    DEPTH: tl.constexpr = TILES.depth
    SCALING: tl.constexpr = W_FORMAT.scaling
    ELEMENT: tl.constexpr = W_FORMAT.element
    W_FACTOR: tl.constexpr = W_FORMAT.factor
    X_FACTOR: tl.constexpr = X_FORMAT.factor
    X_SCALING: tl.constexpr = X_FORMAT.scaling
    X_ELEMENT: tl.constexpr = X_FORMAT.element
    tile = find_tile(Sizes, E, M, tl.cdiv(N, COLUMNS), ROWS, tl.arange(0, LANES))
    if tile.row >= tile.stop:
        return
    real = tile.group < E
    rows = (tile.row + tl.arange(0, ROWS)).to(tl.int64)
    live = rows < tile.stop
    sources = rows if Tokens is None else tl.load(Tokens + rows, live, 0).to(tl.int64)
    x_scales = X.block_scales + sources * tl.cdiv(K, 128)
    x = RowPointers(X.pointer + sources[:, None] * X.strides[0], X.strides[1], K, x_scales, live)
    columns, wanted = tile_columns(tl.arange(0, COLUMNS), tile.column_tile, N, ACTIVATION)
    w = weight_rows(W, tile.group, columns, wanted, N, K, across, SCALING)

    # Float16 is too narrow for some formats' values.
    given: tl.constexpr = X.pointer.dtype.element_ty
    dtype: tl.constexpr = tl.bfloat16 if SCALING != "" and given == tl.float16 else given
    acc = tl.zeros((COLUMNS, ROWS), tl.float32)
    for first in range(0, tl.where(real, K, 0), DEPTH):
        if X_SCALING == "":
            left = load_values(w, first, K, DEPTH, dtype, SCALING, ELEMENT, HAS_FP8)
            acc = dot(left, load_values(x, first, K, DEPTH, dtype, "", "", HAS_FP8).T, acc)
        else:
            # The tensor cores' own FP8 sum is good for one step only.
            left = as_fp8(load_stored(w, first, DEPTH), ELEMENT)
            part = dot(left, as_fp8(load_stored(x, first, DEPTH), X_ELEMENT).T)
            if SCALING == "block" or SCALING == "square":
                scales = tl.load(w.scales + first // 128, wanted, 0)
                part *= as_scales(scales, SCALING, HAS_FP8)[:, None]
            if X_SCALING != "tensor":
                part *= tl.load(x.scales + first // 128, live, 0.0)[None, :]
            acc += part
    held = columns < tl.where(real, N, 0)
    acc = acc * row_factors(W, tile.group, columns[:, None], held[:, None], N, W_FACTOR)
    acc = acc * row_factors(X, tile.group, 0, real, 1, X_FACTOR)
    if epilogue.bias is not None:
        bias = tl.load(epilogue.bias + tile.group.to(tl.int64) * N + columns, held, 0)
        acc += bias.to(tl.float32)[:, None]
    finish(acc.T, epilogue, rows[:, None], live[:, None], tile.column_tile, N, ACTIVATION)


@triton.jit
def tile_columns(
    places: tl.tensor, column_tile: tl.tensor, N: tl.tensor, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The columns at a tile's places, and which exist. A gate shares a tile with its up."""
    HALF: tl.constexpr = places.shape[0] // 2
    if in_halves(ACTIVATION):
        units = column_tile * HALF + places % HALF
        return units + places // HALF * (N // 2), units < N // 2
    else:
        columns = column_tile * 2 * HALF + places
        return columns, columns < N


@triton.jit
def finish(
    acc: tl.tensor,
    epilogue: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    column_tile: tl.tensor,
    N: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = acc.shape[0]
    HALF: tl.constexpr = acc.shape[1] // 2
    Out, Kept, limit = epilogue.out, epilogue.kept, epilogue.limit
    places = tl.arange(0, 2 * HALF)
    columns, wanted = tile_columns(places, column_tile, N, ACTIVATION)
    if Kept is not None:
        is_up = places % 2 == 1 if ACTIVATION == "gpt_oss" else places >= HALF
        kept = marked(acc, tl.where(is_up, -limit, -float("inf"))[None, :], limit)
        kept = narrow(kept, Kept.dtype.element_ty)
        tl.store(Kept + rows * N + columns[None, :], kept, live & wanted[None, :])
    if ACTIVATION == "relu2":
        acc = relu(acc) * relu(acc)
    elif ACTIVATION != "":
        if ACTIVATION == "gpt_oss":
            gate, up = tl.split(tl.reshape(acc, (ROWS, HALF, 2)))
        else:
            gate, up = tl.split(tl.permute(tl.reshape(acc, (ROWS, 2, HALF)), (0, 2, 1)))
        acc, N = gated(gate, up, limit, ACTIVATION), N // 2
        columns = column_tile * HALF + tl.arange(0, HALF)
        wanted = columns < N
    out = narrow(acc, Out.dtype.element_ty)
    tl.store(Out + rows * N + columns[None, :], out, live & wanted[None, :])
