"""Handing out a Gluon kernel's tiles, which are numbered by tickets.

A program's first ticket is its own number. Its loading warp gets the later ones, and passes them
to the warpgroups. They either follow `schedule`, under which all programs walk a long row in
step, or are drawn from a counter. Drawn tickets go lane by lane: a lane's tiles then start
together, and share their columns in L2. Only the last section's lanes go side by side, so that
the costliest tiles do not start last.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mixkern._device.counters import MOST_COUNTED, claim
from mixkern._device.gpu import cdiv
from mixkern._device.hopper import Ring, acquire, make_barriers, place, release
from mixkern._device.plans import allocate
from mixkern._versions.triton import sync_partition
from mixkern.ops.attention.kernels.configs import Order
from mixkern.ops.attention.kernels.hopper_shared import Work, divide, scheduled, tile_index


class Queue(NamedTuple):
    tickets: Ring
    Counter: gl.tensor
    drawn: gl.tensor  # 1 or 0


def queue_arguments(
    like: Tensor, order: Order, slots: int, lanes: int, head_lanes: int
) -> tuple[int, int, Tensor]:
    """The kernel's `section_lanes`, `drawn` and counter. `head_lanes` walk the same KV head."""
    drawn = order.drawn and slots * lanes <= MOST_COUNTED.value
    section = cdiv(order.programs, slots) if drawn else order.section_heads * head_lanes
    return min(section, lanes), int(drawn), allocate(like, 1, dtype=torch.int64)


@gluon.jit
def make_queue(Counter: gl.tensor, drawn: gl.tensor, USERS: gl.constexpr) -> Queue:
    numbers = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Queue(Ring(numbers, make_barriers(2, 1), make_barriers(2, USERS)), Counter, drawn)


@gluon.jit
def draw(queue: Queue, wave: gl.tensor) -> gl.tensor:
    """Start drawing the ticket that follows this wave's. Only the first thread gets the count."""
    count = 0
    if queue.drawn != 0:
        if wave == 0:
            claim(queue.Counter, gl.load(queue.Counter))
        # Triton's own atomic would wait for the result here.
        PTX: gl.constexpr = (
            "{ .reg .pred p; .reg .b64 x; mov.b32 $0, %laneid; setp.eq.u32 p, $0, 0; mov.b64 x, 0;"
            "@p atom.relaxed.gpu.global.add.u64 x, [$1], 1; cvt.u32.u64 $0, x; }"
        )
        count = gl.inline_asm_elementwise(PTX, "=&r,l", [queue.Counter], gl.int32, False, 1)
    return count


@gluon.jit
def pass_ticket(queue: Queue, work: Work, count: gl.tensor, wave: gl.tensor) -> gl.tensor:
    """The ticket that follows this wave's, given what `draw` returned."""
    ticket = tile_index(wave + 1)
    if queue.drawn != 0:
        count = _from_first_thread(count) & MOST_COUNTED
        gl.store(queue.Counter, 0, count == work.slots * work.lanes - 1)  # each tile draws once
        ticket = gl.num_programs(0) + count
    slot, phase = place(queue.tickets, wave)
    mbarrier.wait(queue.tickets.drained.index(slot), phase ^ 1)
    WARP: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    queue.tickets.tiles.index(slot).store(gl.full([1], ticket, gl.int32, WARP))
    sync_partition()
    mbarrier.arrive(queue.tickets.filled.index(slot))
    return ticket


@gluon.jit
def take_ticket(queue: Queue, wave: gl.tensor) -> gl.tensor:
    """The ticket that follows this wave's."""
    ticket = gl.max(acquire(queue.tickets, wave).load(gl.BlockedLayout([1], [32], [4], [0])))
    release(queue.tickets, wave)
    return _from_first_thread(ticket)  # which shows ptxas that it fits a uniform register


@gluon.jit
def _from_first_thread(x: gl.tensor) -> gl.tensor:
    PTX: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return gl.inline_asm_elementwise(PTX, "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def ticketed(work: Work, queue: Queue, ticket: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A ticket's batch row, its lane in that row, and its slot."""
    index = work.slots * work.lanes - 1 - ticket
    if (queue.drawn != 0) & (index >= work.slots * work.section_lanes):
        lane, slot = divide(index, work.slots)
        batch, lane = divide(lane, work.batch_lanes)
    else:
        batch, lane, slot = scheduled(work, index)
    return batch, lane, slot
