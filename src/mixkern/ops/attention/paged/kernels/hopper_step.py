"""One query for each sequence, on Hopper, in Gluon and in one launch.

A job is a run of one sequence's keys, and a program takes one job for one or more KV heads.
Whichever of a sequence's programs finishes last merges their results, in a fixed order.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixkern._device.addressing import Strided, strided
from mixkern._device.arithmetic import LOG2E
from mixkern._device.counters import arrives_last
from mixkern._device.plans import allocate, launch
from mixkern._versions.triton import sync_partition
from mixkern.ops.attention.inputs import Rule
from mixkern.ops.attention.kernels.hopper_shared import divide
from mixkern.ops.attention.paged.inputs import Cache
from mixkern.ops.attention.paged.kernels import configs
from mixkern.ops.attention.paged.kernels.hopper_join import (
    MARGIN,
    join_programs,
    join_warps,
    store_part,
    write_results,
)
from mixkern.ops.attention.paged.kernels.hopper_stream import (
    KEYS,
    Walk,
    axis,
    pieces_layout,
    products_layout,
    stream,
)
from mixkern.ops.attention.paged.kernels.stored import Stored, scale_of, stored

SEQUENCES = gl.constexpr(configs.STEP_SEQUENCES)
FEWEST_STEPS = gl.constexpr(configs.FEWEST_STEPS)


@gluon.jit
def _span(length: gl.tensor, limits: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    left, capacity = limits
    top = gl.minimum(gl.maximum(length, 0), capacity).to(gl.int32)
    return gl.maximum(top - 1 - left, 0).to(gl.int32), top


@gluon.jit
def _steps(bottom: gl.tensor, top: gl.tensor, STEP: gl.constexpr) -> gl.tensor:
    return (top - (bottom & -KEYS) + (STEP - 1)).to(gl.uint32) // STEP


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _deal(
    Lengths: gl.tensor, limits: gl.tuple, B: gl.tensor, job: gl.tensor, parts: gl.tensor,
    STEP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:  # fmt: skip
    """Cut all the steps into `parts` shares, and give a sequence one job for each whole share.

    Returns this job's sequence, and that sequence's first job and count of jobs.
    """
    b = gl.arange(0, SEQUENCES, gl.BlockedLayout([SEQUENCES // 32], [32], [gl.num_warps()], [0]))
    bottom, top = _span(gl.load(Lengths + b, b < B, 0), limits)
    steps = _steps(bottom, top, STEP)
    share = gl.maximum(gl.cdiv(gl.sum(steps), parts.to(gl.uint32)), FEWEST_STEPS)
    counts = gl.maximum(steps // share, 1).to(gl.int32)
    ends = gl.associative_scan(counts, 0, _add)
    # One reduction gives all three, in 10 bits each.
    mine = gl.where(ends - counts <= job, counts << 20, 0)
    found = gl.sum(gl.where(ends <= job, counts << 10 | 1, mine))
    return found & 1023, found >> 10 & 1023, found >> 20


@gluon.jit(do_not_specialize=["left", "table_stride", "pages", "capacity", "B", "parts"])
def hopper_step_kernel(
    Out: gl.tensor, Lse: gl.tensor, Parts: gl.tensor, Counters: gl.tensor, Sinks: gl.tensor,
    Table: gl.tensor, Lengths: gl.tensor, Q: Strided, K: Stored, V: Stored,
    gain: gl.tensor, softcap: gl.tensor, left: gl.int64, table_stride: gl.tensor,
    pages: gl.tensor, capacity: gl.tensor, B: gl.tensor, parts: gl.tensor,
    PAGE: gl.constexpr, HKV: gl.constexpr, GROUP: gl.constexpr,
    D: gl.constexpr, DV: gl.constexpr, TILES: gl.constexpr,
) -> None:  # fmt: skip
    WARPS: gl.constexpr = TILES.warps
    HEADS: gl.constexpr = TILES.heads
    LANES: gl.constexpr = HKV // HEADS
    STEP: gl.constexpr = WARPS // HEADS * KEYS
    QUERIES: gl.constexpr = max(TILES.group, 8)
    lane, split, sequence = gl.program_id(0), gl.program_id(1), gl.program_id(2)
    splits = gl.num_programs(1)
    first_job = sequence * splits
    if parts > 0:
        sequence, first_job, splits = _deal(Lengths, (left, capacity), B, split, parts, STEP)
        split -= first_job
    if sequence >= B:
        return
    sequence = sequence.to(gl.int64)
    bottom, top = _span(gl.load(Lengths + sequence), (left, capacity))
    Counters += sequence * LANES + lane

    RIGHT: gl.constexpr = gl.DotOperandLayout(1, products_layout(WARPS), 2)
    head = lane.to(gl.int64) * HEADS + axis(0, WARPS, RIGHT) % HEADS
    columns, members = axis(1, TILES.dim, RIGHT), axis(2, QUERIES, RIGHT)
    Queries = Q.pointer + sequence * Q.strides[0] + (head * GROUP + members) * Q.strides[2]
    q = gl.load(
        Queries + columns.to(gl.int64) * Q.strides[3], (members < GROUP) & (columns < D), 0.0
    )

    steps = gl.maximum(_steps(bottom, top, STEP).to(gl.int32), 1)
    splits = gl.minimum(splits, gl.cdiv(steps, FEWEST_STEPS))
    if split >= splits:
        return
    reach, longer = divide(steps, splits)  # that many jobs take one more step
    first = (bottom & -KEYS) + (split * reach + gl.minimum(split, longer)) * STEP
    top = first + gl.minimum(top - first, (reach + (split < longer)) * STEP)
    walk = Walk(Table + sequence * table_stride, pages, first, bottom, top)
    head = lane.to(gl.int64) * HEADS + axis(0, WARPS, pieces_layout(WARPS)) % HEADS
    caches = (
        (K.pointer + head * K.strides[2], K.strides),
        (V.pointer + head * V.strides[2], V.strides),
    )
    gain *= scale_of(K.scale, lane * HEADS + axis(0, WARPS, products_layout(WARPS)) % HEADS)
    each = stream(q, walk, caches, Counters, splits > 1, gain, softcap, PAGE, (D, DV), TILES)

    mine = join_warps(each, HEADS)
    results = Out + sequence * (HKV * GROUP * DV), Lse + sequence * (HKV * GROUP), Sinks, V.scale
    if splits == 1:
        write_results(mine, results, lane * HEADS, GROUP, DV, HEADS)
        return
    first_part = lane * gl.num_programs(1) * gl.num_programs(2) + first_job
    Parts += first_part * (HEADS * TILES.group * (TILES.v_dim + MARGIN))
    store_part(Parts, split, mine, TILES)
    sync_partition()
    if arrives_last(Counters, splits):
        write_results(join_programs(Parts, splits, TILES), results, lane * HEADS, GROUP, DV, HEADS)


def attend(
    q: Tensor,
    cache: Cache,
    sinks: Tensor | None,
    rule: Rule,
    out: Tensor,
    lse: Tensor,
    choice: configs.Step,
) -> None:
    """Fill `out` and `lse`, for q of (B, 1, Hq, D)."""
    k, v, table, _, k_scale, v_scale = cache
    (B, _, Hq, D), (pages, page_size, Hkv, Dv) = q.shape, v.shape
    assert table is not None
    tiles, splits, parts = choice
    jobs, lanes = B + parts if parts else B * splits, Hkv // tiles.heads
    rows = jobs * Hkv * tiles.group if jobs > B else 1
    launch(
        hopper_step_kernel,
        (lanes, jobs, 1) if parts else (lanes, splits, B),
        *(out, lse, allocate(lse, rows, tiles.v_dim + MARGIN.value)),
        *(allocate(lse, B * lanes, dtype=torch.int64), sinks, table, rule.kv_end),
        *(strided(q), stored(k, k_scale), stored(v, v_scale)),
        rule.scale / rule.softcap if rule.softcap else rule.scale * LOG2E.value,
        rule.softcap or None,
        *(rule.left, table.stride(0), pages, table.shape[1] * page_size, B, parts),
        *(page_size, Hkv, Hq // Hkv, D, Dv, tiles),
        num_warps=tiles.warps,
    )
