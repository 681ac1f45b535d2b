"""A packed weight's values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.plans import allocate, launch, planned
from mixkern.ops.quant.kernels.values import (
    across_of,
    load_values,
    row_factors,
    stored,
    weight_rows,
)
from mixkern.ops.quant.operands import Operand

ROWS, COLUMNS = tl.constexpr(32), tl.constexpr(128)


@planned
def expand(w: Operand, dtype: torch.dtype) -> Tensor:
    *members, N, _ = w.data.shape
    out = allocate(w.data, *members, N, K := w.columns, dtype=dtype)
    tiles = (members[0] if members else 1) * cdiv(N, ROWS.value) * cdiv(K, COLUMNS.value)
    weights = stored(w)
    if not members:
        weights = weights._replace(strides=(0, *weights.strides))
    launch(expand_kernel, (tiles,), weights, out, N, K, across_of(w), *w.format, gpu_of(out).fp8)
    return out


@triton.jit
def expand_kernel(
    W: tl.tuple,
    Out: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    across: tl.tensor,
    SCALING: tl.constexpr,
    ELEMENT: tl.constexpr,
    FACTOR: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> None:
    band, first = tl.program_id(0) // tl.cdiv(K, COLUMNS), tl.program_id(0) % tl.cdiv(K, COLUMNS)
    group, first = band // tl.cdiv(N, ROWS), first * COLUMNS
    rows = band % tl.cdiv(N, ROWS) * ROWS + tl.arange(0, ROWS)
    w = weight_rows(W, group, rows, rows < N, N, K, across, SCALING)
    values = load_values(w, first, K, COLUMNS, tl.float32, SCALING, ELEMENT, HAS_FP8)
    values *= row_factors(W, group, rows[:, None], w.live[:, None], N, FACTOR)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    pointers = Out + (group.to(tl.int64) * N + rows[:, None]) * K + columns
    tl.store(pointers, narrow(values, Out.dtype.element_ty), w.live[:, None] & (columns < K))
