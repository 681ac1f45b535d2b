"""The gradients through `indices` on Hopper, for rows of 512, in two passes over a run of jobs.

A job is one token's 64 heads. The first pass, in Gluon, gathers each row once: it stacks q over
dout, so that one product gives the logits and the probabilities' gradients, and it sums dq. It
leaves the logits' gradients, stacked over the probabilities, in a workspace. The second pass
scatters dkv a slice of columns at a time, so that its atomics land in L2.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from mixkern._device import gather
from mixkern._device.arithmetic import LOG2E
from mixkern._device.gather import checked_rows, indexed_rows, load_indices
from mixkern._device.gpu import cdiv
from mixkern._device.plans import launch
from mixkern._device.row_sums import Sums, add_to_rows
from mixkern._versions.triton import copy_to_shared, keep_alive, sync_partition
from mixkern.ops.sparse_attention.kernels import configs
from mixkern.ops.sparse_attention.kernels.hopper_forward import SWIZZLED

D = gl.constexpr(512)
HEADS = gl.constexpr(64)
STEP = gl.constexpr(32)  # rows; two tiles of these fit beside q and dout
TILE = gl.constexpr(64)  # slots of a tile of the workspace, which is (2 · HEADS, TILE)
PIECES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
WORKSPACE_BYTES = 1 << 29


def backward(
    dout: Tensor,
    dlse: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    kv: Tensor,
    named: tuple[Any, ...],
    scale: float,
    dq: Tensor,
    dkv: Sums | None,
    delta: Tensor,
) -> None:
    """`named` is from `gather.naming`, and has no ranges."""
    blocks, tiles = q.shape[1] // HEADS.value, cdiv(named[2], TILE.value)
    jobs, tile_size = len(q) * blocks, 2 * HEADS.value * TILE.value
    run = cdiv(jobs, cdiv(jobs * tiles * tile_size * q.element_size(), WORKSPACE_BYTES))
    workspace = q.new_empty(run, tiles, tile_size)
    shared = (q, *q.stride()[:2], dout, *dout.stride()[:2]), *named
    scatter = configs.SCATTER
    for first in range(0, jobs, run):
        programs = min(run, jobs - first)
        launch(
            hopper_dq_kernel, (programs,),
            *shared, workspace, first, blocks, kv, kv.stride(0), out, lse, dlse, dq, delta, scale,
            num_warps=8,
        )  # fmt: skip
        if dkv is not None:
            launch(
                scatter_kernel, (programs, D.value // scatter.columns),
                *shared, workspace, first, blocks, dkv, scatter.columns,
                num_warps=scatter.warps, num_stages=scatter.stages,
            )  # fmt: skip


@triton.jit
def _stacked_rows(
    inputs: tl.tuple, token: tl.tensor, first_head: tl.tensor, line: tl.tensor
) -> tl.tensor:
    """Where each line of q stacked over dout starts."""
    q, q_token, q_head, dout, dout_token, dout_head = inputs
    head = (first_head + line % HEADS).to(tl.int64)
    queries = q + token * q_token + head * q_head
    starts = tl.where(line < HEADS, queries, dout + token * dout_token + head * dout_head)
    return tl.multiple_of(starts, 16)  # newer Tritons lose sight of that in the choice


@gluon.jit
def _gather(
    tile: gl.shared_memory_descriptor, kv: gl.tensor, stride: gl.tensor, row: gl.tensor
) -> None:
    start = kv + gl.maximum(row, 0).to(gl.int64) * stride
    column = gl.arange(0, D, gl.SliceLayout(0, PIECES))
    copy_to_shared(tile, start[:, None] + column[None, :], (row >= 0)[:, None])
    async_copy.commit_group()


@gluon.jit(
    do_not_specialize=[*gather.LENGTHS, "first_job", "blocks"],
    do_not_specialize_on_alignment=[*gather.POINTERS, "dlse"],
)
def hopper_dq_kernel(
    inputs: gl.tuple, indices: gl.tensor, index_stride: gl.tensor, count: gl.tensor,
    ranges: gl.tensor, runs: gl.tensor, length: gl.tensor,
    workspace: gl.tensor, first_job: gl.tensor, blocks: gl.tensor,
    kv: gl.tensor, kv_stride: gl.tensor, out: gl.tensor, lse: gl.tensor, dlse: gl.tensor,
    dq: gl.tensor, deltas: gl.tensor, scale: gl.tensor,
) -> None:  # fmt: skip
    STACKED: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, STEP, 16])
    HALVES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 2], [16, D // 2, 16])
    PAIRED: gl.constexpr = gl.BlockedLayout([1, 8, 2], [8, 4, 1], [8, 1, 1], [2, 1, 0])
    SMALL: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [8, 1], [1, 0])
    dtype: gl.constexpr = kv.dtype.element_ty
    stack = gl.allocate_shared_memory(dtype, [2 * HEADS, D], SWIZZLED)
    tiles = gl.allocate_shared_memory(dtype, [2, STEP, D], SWIZZLED)
    dlogits = gl.allocate_shared_memory(dtype, [HEADS, STEP], gl.NVMMASharedLayout(64, 16, 2))

    named, job = (indices, index_stride, count, ranges, runs, length), first_job + gl.program_id(0)
    token, first_head = (job // blocks).to(gl.int64), job % blocks * HEADS
    column = gl.arange(0, D, gl.SliceLayout(0, PIECES))[None, :]
    line = gl.arange(0, 2 * HEADS, gl.SliceLayout(1, PIECES))
    copy_to_shared(stack, _stacked_rows(inputs, token, first_head, line)[:, None] + column)
    gathered = gl.arange(0, STEP, gl.SliceLayout(1, PIECES))
    _gather(tiles.index(0), kv, kv_stride, indexed_rows(named, token, gathered))
    following = load_indices(named, token, STEP + gathered)

    head = gl.arange(0, HEADS, gl.SliceLayout(1, PIECES))
    douts = _stacked_rows(inputs, token, first_head, HEADS + head)[:, None] + column
    offsets = (job.to(gl.int64) * HEADS + head)[:, None] * D + column
    delta = gl.sum(gl.load(douts).to(gl.float32) * gl.load(out + offsets).to(gl.float32), 1)
    lane = gl.arange(0, HEADS, gl.SliceLayout(1, SMALL))
    at = job.to(gl.int64) * HEADS + lane
    delta = gl.convert_layout(delta, gl.SliceLayout(1, SMALL)) - gl.load(dlse + at)
    gl.store(deltas + at, delta)
    shift = gl.load(lse + at)[:, None] * LOG2E

    slot, used = gl.arange(0, STEP, gl.SliceLayout(0, SMALL)), gl.cdiv(count, TILE)
    workspace += gl.program_id(0).to(gl.int64) * used * (2 * HEADS * TILE)
    acc = gl.zeros([HEADS, D], gl.float32, HALVES)
    unused = gl.zeros([2 * HEADS, STEP], gl.float32, STACKED)
    scored = load_indices(named, token, slot)
    for step in range(used * (TILE // STEP)):
        async_copy.wait_group(0)
        hopper.fence_async_shared()
        sync_partition()  # this tile has landed, and every warp is done with the other one
        keys = tiles.index(step & 1)
        both = hopper.warpgroup_mma(
            stack, keys.permute((1, 0)), unused, use_acc=False, is_async=True
        )
        _gather(tiles.index(step & 1 ^ 1), kv, kv_stride, checked_rows(following, named))
        valid = (checked_rows(scored, named) >= 0)[None, :]
        # Nothing reads these before the next step, so nothing waits for them.
        following = load_indices(named, token, (step + 2) * STEP + gathered)
        scored = load_indices(named, token, (step + 1) * STEP + slot)
        both = hopper.warpgroup_mma_wait(0, deps=(both,))

        logits, dp = gl.convert_layout(
            both.reshape([2, HEADS, STEP]).permute(1, 2, 0), PAIRED
        ).split()
        logits, dp = gl.convert_layout(logits, SMALL), gl.convert_layout(dp, SMALL)
        p = gl.where(valid, gl.exp2(logits * (scale * LOG2E) - shift), 0.0)
        ds = gl.where(valid, p * (dp - delta[:, None]) * scale, 0.0).to(dtype)
        dlogits.store(ds)
        hopper.fence_async_shared()
        sync_partition()
        pending = hopper.warpgroup_mma(dlogits, keys, acc, is_async=True)
        saved = workspace + gl.cast(step // 2, gl.int64) * (2 * HEADS * TILE) + step % 2 * STEP
        saved += lane[:, None] * TILE + slot[None, :]
        gl.store(saved, ds)
        gl.store(saved + HEADS * TILE, p.to(dtype))
        acc = hopper.warpgroup_mma_wait(0, deps=(pending,))
    async_copy.wait_group(0)
    sync_partition()
    # Until here, no scratch may take the place of what the products and copies use.
    keep_alive(stack)
    keep_alive(tiles)
    keep_alive(dlogits)
    gl.store(dq + offsets, gl.convert_layout(acc.to(dtype), PIECES))


@triton.jit(
    do_not_specialize=[*gather.LENGTHS, "first_job", "blocks"],
    do_not_specialize_on_alignment=gather.POINTERS,
)
def scatter_kernel(
    inputs: tl.tuple,
    indices: tl.tensor, index_stride: int, count: int, ranges: tl.tensor, runs: int, length: int,
    workspace: tl.tensor, first_job: int, blocks: int, dkv: tl.tuple, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    named, job = (indices, index_stride, count, ranges, runs, length), first_job + tl.program_id(0)
    token, used = (job // blocks).to(tl.int64), tl.cdiv(count, TILE)
    line, slot = tl.arange(0, 2 * HEADS), tl.arange(0, TILE)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    starts = _stacked_rows(inputs, token, job % blocks * HEADS, line)
    stack = tl.load(starts[:, None] + column, eviction_policy="evict_first")
    workspace += tl.program_id(0).to(tl.int64) * used * (2 * HEADS * TILE)
    for tile in range(used):
        row = indexed_rows(named, token, tile * TILE + slot)
        saved = workspace + line[:, None] * TILE + slot[None, :]
        drows = tl.dot(tl.load(saved, eviction_policy="evict_first").T, stack)
        add_to_rows(dkv, row, drows, tl.program_id(1) * COLUMNS, COLUMNS, D)
        workspace += 2 * HEADS * TILE
