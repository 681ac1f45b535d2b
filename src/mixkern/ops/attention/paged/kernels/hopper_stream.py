"""The loop of Hopper's kernel for single queries.

Each warp streams its own blocks of 16 keys and keeps its own softmax, so a step has no reduction
between warps. The keys are the products' rows, and a KV head's queries are their columns.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from mixkern._device.arithmetic import LOG2E
from mixkern._device.counters import claim
from mixkern._device.softmax import LOWEST, tanh
from mixkern._versions.triton import copy_to_shared, keep_alive, sync_partition
from mixkern.ops.attention.paged.kernels import configs

KEYS = gl.constexpr(configs.STEP_KEYS)
SWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [2, 1, 0]))


class Softmax(NamedTuple):
    """Unnormalised results, with the peak in base 2."""

    peak: gl.tensor
    total: gl.tensor
    sums: gl.tensor


class Walk(NamedTuple):
    """The keys bottom..top of one sequence. Its steps start at `first`, a whole block."""

    Table: gl.tensor
    pages: gl.tensor
    first: gl.tensor
    bottom: gl.tensor
    top: gl.tensor


@gluon.constexpr_function
def pieces_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, 8], [1, 4, 8], [warps, 1, 1], [2, 1, 0])


@gluon.constexpr_function
def products_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.jit
def axis(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The indices along one of three axes."""
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]


@gluon.jit
def _page_ids(walk: Walk, keys: gl.tensor, PAGE: gl.constexpr) -> gl.tensor:
    return gl.load(walk.Table + keys.to(gl.uint32) // PAGE, keys < walk.top, -1)


@gluon.jit
def _fetch(
    walk: Walk, caches: gl.tuple, rings: gl.tuple, slot: gl.tensor, first: gl.tensor,
    ids: gl.tensor, PAGE: gl.constexpr, SIZES: gl.constexpr,
) -> None:  # fmt: skip
    """Start copying each warp's block, whose first key is `first`. What is absent becomes 0."""
    LAYOUT: gl.constexpr = first.type.layout
    rows = axis(1, KEYS, LAYOUT)
    stop = gl.where((ids >= 0) & (ids < walk.pages), walk.top - first, 0)
    present = (rows >= walk.bottom - first) & (rows < stop)
    in_page = (first.to(gl.uint32) % PAGE).to(gl.int64)
    for i in gl.static_range(2):
        Heads, strides = caches[i]
        columns = axis(2, rings[i].shape[3], LAYOUT)
        Block = Heads + (ids.to(gl.int64) * strides[0] + in_page * strides[1])
        At = Block + rows.to(gl.int64) * strides[1] + columns
        copy_to_shared(rings[i].index(slot), At, present & (columns < SIZES[i]))
    async_copy.commit_group()


@gluon.jit
def stream(
    q: gl.tensor, walk: Walk, caches: gl.tuple, Counter: gl.tensor, shared: gl.tensor,
    gain: gl.tensor, softcap: gl.tensor,
    PAGE: gl.constexpr, SIZES: gl.constexpr, TILES: gl.constexpr,
) -> Softmax:  # fmt: skip
    """Each warp's results, as (warp, query) and (warp, column, query)."""
    WARPS: gl.constexpr = TILES.warps
    STAGES: gl.constexpr = TILES.stages
    STEP: gl.constexpr = WARPS // TILES.heads * KEYS
    MMA: gl.constexpr = products_layout(WARPS)
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    RIGHT: gl.constexpr = q.type.layout
    rings = (
        gl.allocate_shared_memory(q.dtype, [STAGES, WARPS, KEYS, TILES.dim], SWIZZLED),
        gl.allocate_shared_memory(q.dtype, [STAGES, WARPS, KEYS, TILES.v_dim], SWIZZLED),
    )
    first = walk.first + axis(0, WARPS, pieces_layout(WARPS)) // TILES.heads * KEYS
    early: gl.tuple = ()
    for i in gl.static_range(STAGES):
        early += (_page_ids(walk, first + i * STEP, PAGE),)
    for i in gl.static_range(STAGES - 1):
        _fetch(walk, caches, rings, i, first + i * STEP, early[i], PAGE, SIZES)
    first, ids = first + (STAGES - 1) * STEP, early[STAGES - 1]
    if shared:  # here it waits with the first keys
        claim(Counter, gl.load(Counter))

    keys = axis(0, WARPS, MMA) // TILES.heads * KEYS + axis(1, KEYS, MMA)
    zeros = gl.zeros([WARPS, KEYS, q.shape[2]], gl.float32, MMA)
    peak, totals = gl.full([WARPS, q.shape[2]], LOWEST, gl.float32, gl.SliceLayout(1, MMA)), zeros
    DV: gl.constexpr = TILES.v_dim
    sums = gl.zeros([WARPS, DV, q.shape[2]], gl.float32, MMA)
    slot, free = gl.to_tensor(0), gl.to_tensor(STAGES - 1)
    for start in range(walk.first, walk.top, STEP):
        async_copy.wait_group(STAGES - 2)
        sync_partition()
        _fetch(walk, caches, rings, free, first, ids, PAGE, SIZES)
        first += STEP
        ids = _page_ids(walk, first, PAGE)

        logits = mma_v2(rings[0].index(slot).load(LEFT), q, zeros) * gain  # in base 2
        if softcap is not None:
            logits = tanh(logits, False) * (softcap * LOG2E)
        visible = (keys >= walk.bottom - start) & (keys < walk.top - start)
        logits = gl.where(visible, logits, -float("inf"))
        new_peak = gl.maximum(peak, gl.max(logits, 1))
        weights, decay = gl.exp2(logits - new_peak[:, None]), gl.exp2(peak - new_peak)[:, None]
        values = rings[1].index(slot).permute((0, 2, 1)).load(LEFT)
        sums = mma_v2(values, gl.convert_layout(weights.to(q.dtype), RIGHT), sums * decay)
        peak, totals = new_peak, totals * decay + weights
        free, slot = slot, gl.where(slot == STAGES - 1, 0, slot + 1)
    async_copy.wait_group(0)
    keep_alive(rings[0])
    keep_alive(rings[1])
    sync_partition()
    return Softmax(peak, gl.sum(totals, 1), sums)
