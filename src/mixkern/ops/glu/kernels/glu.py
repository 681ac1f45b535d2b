"""The gate, in one pass each way."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import read, write
from mixkern._device.arithmetic import gate_slope, share
from mixkern._device.gpu import cdiv
from mixkern._device.plans import allocate_like, launch, planned
from mixkern._device.rows import rows_of, unravel
from mixkern.ops.glu.kernels import configs


@triton.jit
def _tile(
    count: tl.tensor, sizes: tl.tuple, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """This program's index into the tensors, and its mask."""
    across = tl.cdiv(width, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return unravel(rows, count, sizes) + (columns,), (rows < count) & (columns < width)


@triton.jit(do_not_specialize=["count"])
def glu_kernel(
    gate: tl.tuple,
    up: tl.tuple,
    inner: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    where, mask = _tile(count, sizes, width, ROWS, COLUMNS)
    gates, ups = read(gate, where, mask), read(up, where, mask)
    write(inner, where, gates * share(gates, ACTIVATION) * ups, mask)


@triton.jit(do_not_specialize=["count"])
def glu_backward_kernel(
    gate: tl.tuple,
    up: tl.tuple,
    dinner: tl.tuple,
    dgate: tl.tuple,
    dup: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RECOMPUTE: tl.constexpr,
) -> None:
    where, mask = _tile(count, sizes, width, ROWS, COLUMNS)
    gates, ups, grad = read(gate, where, mask), read(up, where, mask), read(dinner, where, mask)
    passed = share(gates, ACTIVATION)
    write(dgate, where, grad * ups * gate_slope(gates, passed, ACTIVATION), mask)
    write(dup, where, grad * (gates * passed), mask)
    if RECOMPUTE:
        write(dinner, where, gates * passed * ups, mask)


@planned
def forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    inner = allocate_like(gate)
    _launch(glu_kernel, (gate, up, inner), activation)
    return inner


@planned
def backward(
    gate: Tensor, up: Tensor, activation: str, dinner: Tensor, recompute: bool
) -> tuple[Tensor, Tensor]:
    """With `recompute`, the forward pass's result overwrites dinner."""
    dgate, dup = allocate_like(gate), allocate_like(up)
    _launch(glu_backward_kernel, (gate, up, dinner, dgate, dup), activation, recompute)
    return dgate, dup


def _launch(kernel: Any, tensors: tuple[Tensor, ...], *options: Any) -> None:
    *shape, width = tensors[0].shape
    rows, tiles = rows_of(shape, tensors), configs.choose(width)
    launch(
        kernel,
        (cdiv(rows.total, tiles.rows) * cdiv(width, tiles.columns),),
        *rows.tensors,
        *(rows.total, rows.sizes, width, tiles.rows, tiles.columns, *options),
        num_warps=tiles.warps,
    )
