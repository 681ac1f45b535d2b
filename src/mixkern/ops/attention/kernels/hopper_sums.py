"""Summing dq from the programs that hold keys, which saves two of the backward's seven products.

The two warpgroups swap their logits' gradients through shared memory. Each then works out half
of the step's dq over all 128 keys, and adds it to float32 sums. The order of those additions
varies, so this is not deterministic.

The sums are (B × Hq × Tq, dim). In each 32 columns, a thread's eight lie together, so that it
stages them in whole 16-byte pieces.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from mixkern._device.gpu import cdiv
from mixkern._device.hopper import Ring, make_barriers, mma_layout
from mixkern._device.plans import launch
from mixkern._versions.triton import reinterpret, sync_partition, tma_add
from mixkern.ops.attention.kernels.backward_rows import ELEMENTS, MARGIN
from mixkern.ops.attention.kernels.hopper_shared import ROWS

PANEL = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))


class Exchange(NamedTuple):
    d_scores: gl.shared_memory_descriptor
    written: gl.shared_memory_descriptor
    staged: gl.shared_memory_descriptor


@gluon.jit
def make_exchange(
    Sums: tma.tensor_descriptor, dtype: gl.constexpr, COLUMNS: gl.constexpr
) -> Exchange:
    """Even and odd steps have their own tiles, so one barrier a step is enough."""
    d_scores = gl.allocate_shared_memory(dtype, [4, ROWS, COLUMNS], PANEL)
    staged = gl.allocate_shared_memory(gl.float32, [2, ROWS, ROWS], Sums.layout)
    return Exchange(d_scores, make_barriers(2, 2), staged)


@gluon.jit
def clear_rows(x: gl.shared_memory_descriptor, first: gl.tensor, stop: gl.tensor) -> None:
    """Zero the rows outside first..stop, where a NaN would reach every query."""
    PIECES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, PIECES))[:, None]
    x.store(gl.where((rows >= first) & (rows < stop), x.load(PIECES), 0.0))
    hopper.fence_async_shared()
    sync_partition()


@gluon.jit
def unknown_zero(step: gl.tensor) -> gl.tensor:
    """Added to a tile's index, it keeps the compilers from holding its addresses in registers."""
    return gl.inline_asm_elementwise("shr.u32 $0, $1, 31;", "=r,r", [step], gl.int32, True, 1)


@gluon.jit
def swap(exchange: Exchange, step: gl.tensor, d_scores: gl.tensor, ME: gl.constexpr) -> None:
    """Write this warpgroup's tile, and wait for the other's."""
    exchange.d_scores.index(2 * (step & 1) + ME).store(d_scores)
    hopper.fence_async_shared()
    sync_partition()
    written = exchange.written.index(step & 1)
    mbarrier.arrive(written)
    mbarrier.wait(written, step >> 1 & 1)


@gluon.jit
def half(
    blocks: gl.shared_memory_descriptor, index: gl.tensor, ME: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A block's 64 columns: all of them, or half of 128, which lie as two such panels."""
    HALVES: gl.constexpr = blocks.shape[len(blocks.shape) - 1] // ROWS
    panels = reinterpret(blocks, blocks.dtype, [blocks.shape[0] * HALVES, ROWS, ROWS], PANEL)
    return panels.index(index * HALVES + ME % HALVES)


@gluon.jit
def start_dq(
    exchange: Exchange, step: gl.tensor, keys: Ring, zero: gl.tensor, ME: gl.constexpr
) -> gl.tensor:
    """Start this warpgroup's 64 × 64 half of the step's dq, as two products."""
    dq = gl.zeros([ROWS, ROWS], gl.float32, mma_layout(ROWS))
    for i in gl.static_range(2):
        ds = half(exchange.d_scores, 2 * (step & 1) + i, ME).permute((1, 0))
        k = half(keys.tiles, zero + i, ME)
        dq = hopper.warpgroup_mma(ds, k, dq, use_acc=i > 0, is_async=True)
    return dq


@gluon.jit
def add_dq(
    exchange: Exchange,
    Sums: tma.tensor_descriptor,
    dq: gl.tensor,
    origin: gl.tensor,
    column: gl.tensor,
    ME: gl.constexpr,
) -> None:
    """`origin` is the sequence's first row among all the sums, and `column` the step's in it."""
    TALL: gl.constexpr = exchange.d_scores.shape[2] > ROWS  # halved by queries, not by width
    column += ME * ROWS if TALL else 0
    if column > -ROWS:
        if column < 0:
            rows = column + gl.arange(0, ROWS, gl.SliceLayout(1, dq.type.layout))[:, None]
            dq = gl.where(rows >= 0, dq, 0.0)
        tma.store_wait(0)
        sync_partition()
        staged = exchange.staged.index(ME)
        staged.store(dq.reshape([ROWS, 2, 4, 4, 2]).permute(0, 1, 3, 2, 4).reshape(dq.shape))
        hopper.fence_async_shared()
        sync_partition()
        tma_add(Sums, [MARGIN + origin + column, 0 if TALL else ME * ROWS], staged)


@triton.jit(do_not_specialize=["Tq", "Hq"])
def round_sums_kernel(
    Sums: tl.tensor,
    DQ: tl.tensor,
    scale: tl.tensor,
    Tq: tl.tensor,
    Hq: tl.tensor,
    D: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    head, block, blocks = tl.program_id(0) % Hq, tl.program_id(0) // Hq, tl.cdiv(Tq, TOKENS)
    batch = (block // blocks).to(tl.int64)
    tokens, d = block % blocks * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, DIM)[None, :]
    sums = tl.load(Sums + (MARGIN + (batch * Hq + head) * Tq + tokens) * DIM + d, tokens < Tq)
    dq = sums.reshape(TOKENS, DIM // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(TOKENS, DIM)
    at = ((batch * Tq + tokens) * Hq + head) * D + d
    tl.store(DQ + at, (dq * scale).to(DQ.dtype.element_ty), (tokens < Tq) & (d < D))


def round_sums(sums: Tensor, dq: Tensor, scale: float) -> None:
    (B, Tq, Hq, D), dim = dq.shape, sums.shape[1]
    tokens = ELEMENTS // dim
    grid = (B * cdiv(Tq, tokens) * Hq,)
    launch(round_sums_kernel, grid, sums, dq, scale, Tq, Hq, D, dim, tokens, num_warps=8)
