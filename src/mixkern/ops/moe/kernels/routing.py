"""Sorting the slots by expert, and summing each token's results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow
from mixkern._device.gpu import cdiv, power_of_2
from mixkern._device.plans import allocate, launch
from mixkern.ops.moe.inputs import Routes
from mixkern.ops.moe.kernels.configs import choose_sort

SLOTS, COLUMNS, CHOICES = tl.constexpr(4096), tl.constexpr(1024), tl.constexpr(4)
RUN = tl.constexpr(1024)  # of slots, which one program sorts


def route(expert_ids: Tensor, experts: int) -> Routes:
    count = expert_ids.numel()
    shapes = (experts,), (count,), (count,), expert_ids.shape
    routes = Routes(*[allocate(expert_ids, *shape, dtype=torch.int32) for shape in shapes])
    ids = expert_ids.contiguous()
    sizes = experts, count, ids.shape[1]
    if choose_sort(count, experts) == "by_expert":
        launch(route_kernel, (experts + 1,), ids, *routes, *sizes, num_warps=16)
        return routes
    runs, lanes = cdiv(count, RUN.value), power_of_2(experts + 2, 64)
    counts, before = (allocate(ids, runs, lanes, dtype=torch.int32) for _ in range(2))
    totals = allocate(ids, lanes, dtype=torch.int32)
    launch(count_kernel, (runs,), ids, counts, experts, count, lanes)
    launch(total_kernel, (lanes,), counts, before, totals, routes.sizes, experts, runs, lanes)
    launch(place_kernel, (runs,), ids, counts, before, totals, *routes[1:], *sizes, lanes)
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


@triton.jit(do_not_specialize=["E", "count"])
def count_kernel(
    Ids: tl.tensor, Counts: tl.tensor, E: tl.tensor, count: tl.tensor, LANES: tl.constexpr
) -> None:
    """How many of a run's slots each expert has."""
    run = tl.program_id(0)
    experts = _experts_of(Ids, run * RUN + tl.arange(0, RUN), count, E)
    tl.store(Counts + run.to(tl.int64) * LANES + tl.arange(0, LANES), tl.histogram(experts, LANES))


@triton.jit(do_not_specialize=["E", "runs"])
def total_kernel(
    Counts: tl.tensor,
    Before: tl.tensor,
    Totals: tl.tensor,
    Sizes: tl.tensor,
    E: tl.tensor,
    runs: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """How many slots an expert has before each run, and in all."""
    expert, total = tl.program_id(0), 0
    for first in range(0, runs, 256):
        own = first + tl.arange(0, 256)
        at = own.to(tl.int64) * LANES + expert
        counts = tl.load(Counts + at, own < runs, 0)
        tl.store(Before + at, total + tl.cumsum(counts, 0) - counts, own < runs)
        total += tl.sum(counts)
    tl.store(Totals + expert, total)
    tl.store(Sizes + expert, total, expert < E)


@triton.jit(do_not_specialize=["E", "count", "k"])
def place_kernel(
    Ids: tl.tensor,
    Counts: tl.tensor,
    Before: tl.tensor,
    Totals: tl.tensor,
    Tokens: tl.tensor,
    Slots: tl.tensor,
    Rows: tl.tensor,
    E: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Sort a run, and move each expert's part of it behind that of the earlier runs."""
    run, places, lanes = tl.program_id(0), tl.arange(0, RUN), tl.arange(0, LANES)
    at = run.to(tl.int64) * LANES + lanes
    elsewhere = tl.load(Totals + lanes) - tl.load(Counts + at)
    shifts = tl.cumsum(elsewhere, 0) - elsewhere + tl.load(Before + at)
    keys = tl.sort(_experts_of(Ids, run * RUN + places, count, E) * RUN + places)
    experts, slots = keys // RUN, run * RUN + keys % RUN
    rows = places + tl.gather(shifts, experts, 0)
    tl.store(Tokens + rows, slots // k, experts <= E)
    tl.store(Slots + rows, slots, experts <= E)
    tl.store(Rows + slots, tl.where(experts < E, rows, -1), experts <= E)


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
