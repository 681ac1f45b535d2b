"""The warp that finds the tiles of `hopper_backward`, and loads them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mixkern._device.arithmetic import LOG2E
from mixkern._device.hopper import fill, place
from mixkern._versions.triton import sync_partition, tma_load
from mixkern.ops.attention.kernels.hopper_shared import ROWS, Work, divide
from mixkern.ops.attention.kernels.hopper_tails import fill_with_tail, load_tail
from mixkern.ops.attention.kernels.hopper_tickets import Queue, draw, pass_ticket, ticketed
from mixkern.ops.attention.kernels.hopper_walks import Tile, find_tile

GROUPS = gl.constexpr(2)  # warpgroups, of ROWS rows each


@gluon.jit
def ticket_tile(
    work: Work, queue: Queue, ticket: gl.tensor, wave: gl.tensor,
    COLUMNS: gl.constexpr, GIVES: gl.constexpr,
) -> Tile:  # fmt: skip
    at = ticketed(work, queue, ticket)
    if GIVES == "qkv":  # scheduled waves go to and fro, so that each starts on what is still in L2
        return find_tile(work, at, GROUPS * ROWS, COLUMNS, True, wave & 1 > queue.drawn)
    else:
        return find_tile(work, at, GROUPS * ROWS, COLUMNS, GIVES != "q")


@gluon.jit
def load(
    sources: gl.tuple,
    buffers: gl.tuple,
    work: Work,
    queue: Queue,
    heads: gl.tuple,
    PASS: gl.constexpr,
) -> None:
    Held1, Held2, Walked1, Walked2, Lse, Delta = sources
    held1, held2, ring1, ring2, held_tails, tails, shifts, deltas = buffers
    group, lane_heads = heads
    GIVES: gl.constexpr = PASS.gives
    COLUMNS: gl.constexpr = Walked1.block_shape[3]
    OF_KEYS: gl.constexpr = GIVES != "q"
    TOGETHER: gl.constexpr = PASS.second_stages == 0
    BYTES: gl.constexpr = (
        Walked1.block_type.nbytes
        + (Walked2.block_type.nbytes if TOGETHER else 0)
        + (0 if tails is None else tails.source.block_type.nbytes)
    )
    step, wave, ticket = 0, 0, gl.program_id(0)
    while ticket < work.slots * work.lanes:
        tile = ticket_tile(work, queue, ticket, wave, COLUMNS, GIVES)
        head = tile.lane * lane_heads
        kv_head = divide(head, group)[0]
        for i in gl.static_range(GROUPS):
            at = tile.batch, tile.row_origin + tile.row + i * ROWS, kv_head if OF_KEYS else head, 0
            fill_with_tail(held1, held_tails, wave * GROUPS + i, Held1, at)
            if GIVES != "v":
                fill(held2, wave * GROUPS + i, Held2, at)

        start = tile.column_origin + tile.view.start
        for i in range(tile.steps):
            column = tile.first + i * tile.stride - tile.view.start
            for h in range(lane_heads):
                if OF_KEYS:
                    queries = column + gl.arange(0, COLUMNS, gl.BlockedLayout([1], [32], [1], [0]))
                    rows = (tile.batch * work.batch_lanes * lane_heads + head + h) * work.call.Tq
                    lse = gl.load(Lse + (rows + start + queries), queries >= 0, 0.0)
                    delta = gl.load(Delta + (rows + start + queries), queries >= 0, 0.0)
                # The columns' numbers share the first ring's barriers.
                slot, phase = place(ring1, step)
                mbarrier.wait(ring1.drained.index(slot), phase ^ 1)
                if OF_KEYS:
                    shifts.index(slot).store(lse * LOG2E)
                    deltas.index(slot).store(delta)
                    sync_partition()
                filled = ring1.filled.index(slot)
                mbarrier.expect(filled, BYTES)
                block = tile.batch, head + h if OF_KEYS else kv_head, start, column, 0
                tma_load(Walked1, block, filled, ring1.tiles.index(slot))
                if tails is not None:
                    load_tail(tails, slot, block, filled)
                if TOGETHER:
                    tma_load(Walked2, block, filled, ring2.tiles.index(slot))
                else:
                    fill(ring2, step, Walked2, block)
                step += 1
        ticket = pass_ticket(queue, work, draw(queue, wave), wave)
        wave += 1
