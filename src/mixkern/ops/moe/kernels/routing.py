"""Sorting the slots by expert, and summing each token's results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow
from mixkern._device.gpu import cdiv
from mixkern._device.plans import allocate, launch
from mixkern.ops.moe.inputs import Routes

SLOTS, COLUMNS, CHOICES = tl.constexpr(4096), tl.constexpr(1024), tl.constexpr(4)


def route(expert_ids: Tensor, experts: int) -> Routes:
    count = expert_ids.numel()
    shapes = (experts,), (count,), (count,), expert_ids.shape
    routes = Routes(*[allocate(expert_ids, *shape, dtype=torch.int32) for shape in shapes])
    ids = expert_ids.contiguous()
    launch(route_kernel, (experts + 1,), ids, *routes, experts, count, ids.shape[1], num_warps=16)
    return routes


@triton.jit
def _experts_of(Ids: tl.tensor, slots: tl.tensor, count: tl.tensor, E: tl.tensor) -> tl.tensor:
    """E for a skipped slot, and more past the end."""
    ids = tl.load(Ids + slots, slots < count)
    return tl.where(slots < count, tl.where((ids < 0) | (ids >= E), E, ids), E + 1).to(tl.int32)


@triton.jit(do_not_specialize=["E", "count", "k"])
def route_kernel(
    Ids: tl.tensor,
    Sizes: tl.tensor,
    Tokens: tl.tensor,
    Slots: tl.tensor,
    Rows: tl.tensor,
    E: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
) -> None:
    """A program reads every id and places one expert's slots: one launch, and no atomics."""
    expert = tl.program_id(0)
    earlier = tl.zeros((SLOTS,), tl.int32)
    for first in range(0, count, SLOTS):
        earlier += (_experts_of(Ids, first + tl.arange(0, SLOTS), count, E) < expert).to(tl.int32)
    start = tl.sum(earlier)
    stop = start
    for first in range(0, count, SLOTS):
        slots = first + tl.arange(0, SLOTS)
        mine = _experts_of(Ids, slots, count, E) == expert
        rows = stop + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(Tokens + rows, slots // k, mine)
        tl.store(Slots + rows, slots, mine)
        tl.store(Rows + slots, tl.where(expert < E, rows, -1), mine)
        stop += tl.sum(mine.to(tl.int32))
    tl.store(Sizes + expert, stop - start, expert < E)


def combine(y: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    (T, k), D = rows.shape, y.shape[1]
    out = allocate(y, T, D)
    weights = None if weights is None else weights.contiguous()
    launch(combine_kernel, (T * cdiv(D, COLUMNS.value),), y, rows, weights, out, k, D)
    return out


@triton.jit(do_not_specialize=["k"])
def combine_kernel(
    Y: tl.tensor, Rows: tl.tensor, Weights: tl.tensor, Out: tl.tensor, k: tl.tensor, D: tl.tensor
) -> None:
    column_tiles = tl.cdiv(D, COLUMNS)
    token = (tl.program_id(0) // column_tiles).to(tl.int64)
    columns = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, k, CHOICES):
        for i in tl.static_range(CHOICES):
            slot = token * k + first + i
            row = tl.load(Rows + slot, first + i < k, -1).to(tl.int64)
            part = tl.load(Y + row * D + columns, columns < tl.where(row >= 0, D, 0), 0).to(
                tl.float32
            )
            if Weights is not None:
                part *= tl.load(Weights + slot, row >= 0, 0).to(tl.float32)
            total += part
    tl.store(Out + token * D + columns, narrow(total, Out.dtype.element_ty), columns < D)
