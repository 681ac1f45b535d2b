"""Sparse attention's forward pass on Hopper, in Gluon, for 512 values in rows of 512 or 576.

Each program stays on its multiprocessor and takes jobs of one token's 64 heads. One warpgroup
gathers 64 rows at a time. The leader scores them, and sums the left half of the values; the
follower takes its probabilities and sums the right half. A job's last tile stages its output.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from mixkern._device import gather
from mixkern._device.arithmetic import LN2, LOG2E
from mixkern._device.gpu import Gpu, cdiv
from mixkern._device.hopper import (
    Ring,
    acquire,
    describe,
    make_barriers,
    mma_layout,
    per_row,
    release,
)
from mixkern._device.plans import launch
from mixkern._device.rescaling import raised, rescale
from mixkern._device.softmax import LOWEST, finish
from mixkern._versions.triton import copy_to_shared, sync_partition, tma_load, tma_store
from mixkern.ops.sparse_attention.kernels.rows import (
    count_slots,
    rows_from,
)

TILE = gl.constexpr(64)  # heads of a job, rows of a tile, and columns of the tail
HALF = gl.constexpr(256)
SLOTS = gl.constexpr(2)
GATHERERS = gl.constexpr(128)  # threads
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Shared(NamedTuple):
    left: Ring  # its barriers also cover `tails` and `hidden`
    right: Ring
    tails: gl.shared_memory_descriptor
    hidden: gl.shared_memory_descriptor  # for each row of a tile: 0, or −inf if it is skipped
    p: Ring  # its barriers also cover `factors`
    factors: gl.shared_memory_descriptor  # each head's decay and, on a job's last tile, its share


def forward(
    q: Tensor,
    kv: Tensor,
    named: tuple[Any, ...],
    sinks: Tensor | None,
    scale: float,
    out: Tensor,
    lse: Tensor,
    gpu: Gpu,
) -> None:
    tokens, heads, dim = q.shape
    blocks, half = cdiv(heads, TILE.value), (1, TILE.value, HALF.value)
    tail = describe(q, (1, TILE.value, TILE.value)) if dim > 2 * HALF.value else None
    launch(
        hopper_forward_kernel, (min(tokens * blocks, gpu.multiprocessors),),
        describe(q, half), tail, describe(out, half), kv, kv.stride(0), *named, sinks, lse,
        scale * LOG2E.value, tokens * blocks, blocks, heads, num_warps=4, maxnreg=168,
    )  # fmt: skip


@gluon.jit(
    do_not_specialize=[*gather.LENGTHS, "jobs", "blocks", "heads"],
    do_not_specialize_on_alignment=[*gather.POINTERS, "sinks"],
)
def hopper_forward_kernel(
    Q: tma.tensor_descriptor, QTail: tma.tensor_descriptor, Out: tma.tensor_descriptor,
    kv: gl.tensor, kv_stride: gl.tensor, indices: gl.tensor, index_stride: gl.tensor,
    count: gl.tensor, ranges: gl.tensor, runs: gl.tensor, length: gl.tensor,
    sinks: gl.tensor, lse: gl.tensor, gain: gl.tensor,
    jobs: gl.tensor, blocks: gl.tensor, heads: gl.tensor,
) -> None:  # fmt: skip
    TAIL: gl.constexpr = QTail is not None
    shared = Shared(
        _ring(Q.dtype, SLOTS, HALF, GATHERERS + 1),
        _ring(Q.dtype, SLOTS, HALF, GATHERERS + 1),
        gl.allocate_shared_memory(Q.dtype, [SLOTS, TILE, TILE], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [SLOTS, TILE], PLAIN),
        _ring(Q.dtype, 1, TILE, 1),
        gl.allocate_shared_memory(gl.float32, [2, TILE], PLAIN),
    )
    halves = gl.allocate_shared_memory(Q.dtype, [2, 1, TILE, HALF], Q.layout)
    tail = gl.allocate_shared_memory(Q.dtype, [1, TILE, TILE], Q.layout)
    queries = (Q, QTail, halves, tail, make_barriers(1, 1).index(0))
    work = (jobs, blocks, (indices, index_stride, count, ranges, runs, length))
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_lead, (shared, work, queries, Out, lse, sinks, gain, heads)),
            (_follow, (shared, work, Out)),
            (_gather, (shared, work, kv, kv_stride, TAIL)),
        ],
        [4, 4],
        [176, 88],
    )


@gluon.jit
def _ring(
    dtype: gl.constexpr, COUNT: gl.constexpr, COLUMNS: gl.constexpr, FILLERS: gl.constexpr
) -> Ring:
    tiles = gl.allocate_shared_memory(dtype, [COUNT, TILE, COLUMNS], SWIZZLED)
    return Ring(tiles, make_barriers(COUNT, FILLERS), make_barriers(COUNT, 1))


@gluon.jit
def _place(work: gl.tuple, job: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A job's token, first head and number of tiles, which is at least one."""
    _, blocks, named = work
    token = job // blocks
    tiles = (count_slots(named, token.to(gl.int64)) + TILE - 1) // TILE
    return token, job % blocks * TILE, gl.maximum(tiles, 1).to(gl.int32)


@gluon.jit
def _gather(
    shared: Shared, work: gl.tuple, kv: gl.tensor, stride: gl.tensor, TAIL: gl.constexpr
) -> None:
    PIECES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    offset = gl.arange(0, TILE, gl.SliceLayout(1, PIECES)).to(gl.int64)
    column = gl.arange(0, HALF, gl.SliceLayout(0, PIECES))[None, :]
    tail_column = 2 * HALF + gl.arange(0, TILE, gl.SliceLayout(0, PIECES))[None, :]
    jobs, blocks, named = work
    step, indices = 0, gather.load_indices(named, (gl.program_id(0) // blocks).to(gl.int64), offset)
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        token, _head, tiles = _place(work, job)
        next_token = gl.minimum(job + gl.num_programs(0), jobs - 1) // blocks
        for tile in range(tiles):
            slots, last = offset + gl.cast(tile, gl.int64) * TILE, tile == tiles - 1
            row = rows_from(indices, named, token.to(gl.int64), slots)
            # Indices come from memory, not L2, so they are read a whole step early.
            following = gl.where(last, next_token, token).to(gl.int64)
            indices = gather.load_indices(named, following, gl.where(last, offset, slots + TILE))
            valid = (row >= 0)[:, None]  # the copy writes zeros for the others
            start = kv + (gl.maximum(row, 0).to(gl.int64) * stride)[:, None]
            slot, phase = step & 1, step >> 1 & 1
            mbarrier.wait(shared.left.drained.index(slot), phase ^ 1)
            copy_to_shared(shared.left.tiles.index(slot), start + column, valid)
            if TAIL:
                copy_to_shared(shared.tails.index(slot), start + tail_column, valid)
            shared.hidden.index(slot).store(gl.where(row >= 0, 0.0, -float("inf")))
            _arrive_when_copied(shared.left.filled.index(slot))
            mbarrier.wait(shared.right.drained.index(slot), phase ^ 1)
            copy_to_shared(shared.right.tiles.index(slot), start + HALF + column, valid)
            _arrive_when_copied(shared.right.filled.index(slot))
            step += 1


@gluon.jit
def _arrive_when_copied(barrier: gl.shared_memory_descriptor) -> None:
    """Each thread arrives once its copies have landed, and one more for the plain stores."""
    async_copy.mbarrier_arrive(barrier, increment_count=False)
    sync_partition()
    mbarrier.arrive(barrier)


@gluon.jit
def _load_queries(queries: gl.tuple, work: gl.tuple, job: gl.tensor) -> None:
    Q, QTail, halves, tail, loaded = queries
    token, head = job // work[1], job % work[1] * TILE
    mbarrier.expect(loaded, 2 * TILE * (2 * HALF + (0 if QTail is None else TILE)))
    tma_load(Q, [token, head, 0], loaded, halves.index(0))
    tma_load(Q, [token, head, HALF], loaded, halves.index(1))
    if QTail is not None:
        tma_load(QTail, [token, head, 2 * HALF], loaded, tail)


@gluon.jit
def _score(shared: Shared, queries: gl.tuple, step: gl.tensor) -> gl.tensor:
    _, QTail, halves, tail, _ = queries
    qk = gl.zeros([TILE, TILE], gl.float32, mma_layout(TILE))
    left = acquire(shared.left, step).permute((1, 0))
    hopper.fence_async_shared()
    q = halves.index(0).reshape([TILE, HALF])
    qk = hopper.warpgroup_mma(q, left, qk, use_acc=False, is_async=True)
    if QTail is not None:
        keys = shared.tails.index(step & 1).permute((1, 0))
        qk = hopper.warpgroup_mma(tail.reshape([TILE, TILE]), keys, qk, is_async=True)
    right = acquire(shared.right, step).permute((1, 0))
    hopper.fence_async_shared()
    return hopper.warpgroup_mma(halves.index(1).reshape([TILE, HALF]), right, qk, is_async=True)


@gluon.jit
def _lead(
    shared: Shared, work: gl.tuple, queries: gl.tuple, Out: tma.tensor_descriptor,
    lse: gl.tensor, sinks: gl.tensor, gain: gl.tensor, heads: gl.tensor,
) -> None:  # fmt: skip
    BY_HEAD: gl.constexpr = gl.SliceLayout(1, mma_layout(TILE))
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, mma_layout(HALF), 2)
    _load_queries(queries, work, gl.program_id(0))
    step, phase = 0, 0
    for job in range(gl.program_id(0), work[0], gl.num_programs(0)):
        token, first_head, tiles = _place(work, job)
        head = first_head + gl.arange(0, TILE, BY_HEAD)
        sink = (
            -float("inf") if sinks is None else gl.load(sinks + head, head < heads).to(gl.float32)
        )
        peak = gl.full([TILE], LOWEST, gl.float32, BY_HEAD)
        total, share = gl.zeros_like(peak), gl.zeros_like(peak)
        acc = gl.zeros([TILE, HALF], gl.float32, mma_layout(HALF))
        mbarrier.wait(queries[4], phase)
        phase ^= 1
        for tile in range(tiles):
            last = tile == tiles - 1
            qk = _score(shared, queries, step)
            hidden = shared.hidden.index(step & 1).load(gl.SliceLayout(0, mma_layout(TILE)))
            logits = hopper.warpgroup_mma_wait(0, deps=(qk,))
            if last & (job + gl.num_programs(0) < work[0]):
                sync_partition()  # every warp is done with the queries
                _load_queries(queries, work, job + gl.num_programs(0))
            logits = logits * gain + hidden[None, :]
            new_peak = raised(peak, gl.max(logits, 1))
            weights, decay = gl.exp2(logits - new_peak[:, None]), gl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + gl.sum(weights, 1)
            p, acc = weights.to(Out.dtype), rescale(acc, decay)
            own = gl.convert_layout(p, OPERAND, assert_trivial=True)
            pv = hopper.warpgroup_mma(own, shared.left.tiles.index(step & 1), acc, is_async=True)

            mbarrier.wait(shared.p.drained.index(0), step & 1 ^ 1)
            shared.p.tiles.index(0).store(p)
            shared.factors.index(0).store(decay)
            if last:
                share, log_total = finish(peak * LN2, total, sink)
                shared.factors.index(1).store(share)
                gl.store(lse + token.to(gl.int64) * heads + head, log_total, head < heads)
            hopper.fence_async_shared()
            sync_partition()
            mbarrier.arrive(shared.p.filled.index(0))

            acc, own = hopper.warpgroup_mma_wait(0, deps=(pv, own))
            if not last:
                release(shared.left, step)
            step += 1
        _write(Out, [token, first_head, 0], acc * per_row(share, acc), shared.left, step - 1)


@gluon.jit
def _follow(shared: Shared, work: gl.tuple, Out: tma.tensor_descriptor) -> None:
    BY_HEAD: gl.constexpr = gl.SliceLayout(1, mma_layout(HALF))
    step = 0
    for job in range(gl.program_id(0), work[0], gl.num_programs(0)):
        token, first_head, tiles = _place(work, job)
        acc = gl.zeros([TILE, HALF], gl.float32, mma_layout(HALF))
        for tile in range(tiles):
            p, values = acquire(shared.p, step), acquire(shared.right, step)
            acc = rescale(acc, shared.factors.index(0).load(BY_HEAD))
            pv = hopper.warpgroup_mma(p, values, acc, is_async=True)
            acc = hopper.warpgroup_mma_wait(0, deps=(pv,))
            if tile < tiles - 1:
                release(shared.right, step)
                release(shared.p, step)
            step += 1
        acc *= shared.factors.index(1).load(BY_HEAD)[:, None]
        release(shared.p, step - 1)
        _write(Out, [token, first_head, HALF], acc, shared.right, step - 1)


@gluon.jit
def _write(
    Out: tma.tensor_descriptor, at: gl.tuple, x: gl.tensor, ring: Ring, step: gl.tensor
) -> None:
    """Send x out through the step's tile, then hand that back."""
    staged = ring.tiles.index(step & 1)
    sync_partition()  # every warp's product has read the tile
    staged.store(x.to(Out.dtype))
    hopper.fence_async_shared()
    sync_partition()
    tma_store(Out, at, staged.reshape(Out.block_shape))
    tma.store_wait(0)
    release(ring, step)
