"""Attention's backward pass on Hopper, in Gluon.

One kernel serves both sides. It holds rows of two tensors in shared memory and walks over the
other two, whose tokens are its columns:

    gives   holds    walks    with scores = held₁ · walked₁ᵀ and d_weights = held₂ · walked₂ᵀ
    q       q, dO    k, v     dq += d_scores · k
    k, v    k, v     q, dO    dk += d_scores · q and dv += weights · dO

No two programs write the same place, so the result is deterministic. The exception is a pass that
gives q, k and v at once: it is the keys' pass, and adds to dq as `hopper_sums` describes.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from mixkern._device.arithmetic import LOG2E
from mixkern._device.hopper import (
    Ring,
    acquire,
    describe,
    make_ring,
    mma_layout,
    place,
    release,
)
from mixkern._device.plans import launch
from mixkern._device.softmax import tanh
from mixkern.ops.attention.inputs import Dropout, Packing, Rule
from mixkern.ops.attention.kernels import hopper_sums
from mixkern.ops.attention.kernels.backward import Saved
from mixkern.ops.attention.kernels.configs import HopperBackwardTiles
from mixkern.ops.attention.kernels.dropout import (
    Dropping,
    drop,
    dropping_of,
    logit_gradients,
    read_seed,
    word,
)
from mixkern.ops.attention.kernels.hopper_backward_loads import GROUPS, load, ticket_tile
from mixkern.ops.attention.kernels.hopper_shared import (
    COUNTS,
    ROWS,
    Work,
    column_words,
    from_any_start,
    hide,
    matrix,
    store_rows,
)
from mixkern.ops.attention.kernels.hopper_tails import (
    add_tails,
    make_tails,
    tail,
)
from mixkern.ops.attention.kernels.hopper_tickets import (
    Queue,
    make_queue,
    queue_arguments,
    take_ticket,
)
from mixkern.ops.attention.kernels.logits import Factors, factors_of
from mixkern.ops.attention.kernels.sequences import Call, call_arguments, count_slots


class Tensors(NamedTuple):
    """Contiguous, and addressed without descriptors."""

    grad1: Tensor
    grad2: Tensor
    lse: Tensor
    delta: Tensor


@gluon.jit
def held(ring: gl.tuple, index: gl.tensor) -> gl.shared_memory_descriptor:
    block = acquire(ring, index)
    return block.reshape([ROWS, block.shape[3]])


@gluon.jit
def per_column(numbers: gl.shared_memory_descriptor, slot: gl.tensor) -> gl.tensor:
    return numbers.index(slot).load(gl.SliceLayout(0, mma_layout(numbers.shape[1])))[None, :]


@gluon.jit
def operand(x: gl.tensor, like: gl.shared_memory_descriptor, acc: gl.tensor) -> gl.tensor:
    LEFT: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    return gl.convert_layout(x.to(like.dtype), LEFT, assert_trivial=True)


@gluon.jit
def store_gradient(
    Grad: gl.tensor, x: gl.tensor, target: gl.tuple, live: gl.tuple,
    SIZE: gl.constexpr, FIRST: gl.constexpr, STAGED: gl.constexpr,
) -> None:  # fmt: skip
    """`target` is the first of x's rows in Grad, their stride, and how many are real.

    Rows outside the `live` range may hold NaN, and are written as 0.
    """
    if (live[0] > 0) | (live[1] < ROWS):
        own = gl.arange(0, ROWS, gl.SliceLayout(1, x.type.layout))[:, None]
        x = gl.where((own >= live[0]) & (own < live[1]), x, 0.0)
    x = x.to(Grad.dtype.element_ty)
    if STAGED:  # through shared memory, so that each thread stores 16 bytes at once, not 4
        x = gl.convert_layout(x, gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
    first, stride, count = target
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, x.type.layout))
    store_rows(Grad + first * SIZE, rows * stride, x, rows < count, SIZE, FIRST)


@gluon.jit
def differentiate(
    ME: gl.constexpr,
    tensors: gl.tuple,
    buffers: gl.tuple,
    work: Work,
    queue: Queue,
    lane_heads: gl.tensor,
    logits: gl.tuple,
    sums: gl.tuple,
    PASS: gl.constexpr,
) -> None:
    Sums, exchange = sums
    Grad1, Grad2, SIZE1, SIZE2, Lse, Delta = tensors
    held1, held2, ring1, ring2, held_tails, tails, shifts, deltas = buffers
    tanh_scale, gain, scale, dropping = logits
    GIVES: gl.constexpr = PASS.gives
    COLUMNS: gl.constexpr = ring1.tiles.shape[4]
    DIM1: gl.constexpr = ring1.tiles.shape[5]
    DIM2: gl.constexpr = ring2.tiles.shape[5]
    TOGETHER: gl.constexpr = PASS.second_stages == 0
    OF_KEYS: gl.constexpr = GIVES != "q"
    FIRST: gl.constexpr = GIVES != "v"
    SECOND: gl.constexpr = GIVES != "q" and GIVES != "k"
    SUMS: gl.constexpr = GIVES == "qkv"
    SPARE: gl.constexpr = held1.tiles.shape[0] > GROUPS
    gl.static_assert(not (SUMS and SPARE), "dq reads the keys from the first two slots")
    gl.static_assert(TOGETHER or not SECOND, "the second block is released after d_weights")
    SCORES: gl.constexpr = mma_layout(COLUMNS)
    unused = gl.zeros([ROWS, COLUMNS], gl.float32, SCORES)

    step, wave, ticket = gl.to_tensor(0), 0, gl.program_id(0)
    while ticket < work.slots * work.lanes:
        tile = ticket_tile(work, queue, ticket, wave, COLUMNS, GIVES)
        row = tile.row + ME * ROWS
        rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
        if not OF_KEYS:
            at = (tile.batch * work.batch_lanes + tile.lane) * work.call.Tq + tile.row_origin + rows
            row_shift = gl.load(Lse + at, rows < tile.rows, 0.0)[:, None] * LOG2E
            row_delta = gl.load(Delta + at, rows < tile.rows, 0.0)[:, None]
        if dropping is not None:
            row_seed, key_seed = read_seed(dropping)
            held_words = word(key_seed, tile.row_origin + rows) if OF_KEYS else word(row_seed, at)
            walked_seed, walked_origin = row_seed if OF_KEYS else key_seed, tile.column_origin
            if OF_KEYS:
                first_head = (tile.batch * work.batch_lanes + tile.lane) * lane_heads
                walked_origin += first_head * work.call.Tq
        x1 = held(held1, wave * GROUPS + ME)
        if FIRST:
            x2 = held(held2, wave * GROUPS + ME)
        grad1 = gl.zeros([ROWS, DIM1], gl.float32, mma_layout(DIM1))
        grad2 = gl.zeros([ROWS, DIM2], gl.float32, mma_layout(DIM2))
        grad_tail = gl.zeros([ROWS, ROWS], gl.float32, mma_layout(ROWS))

        if SUMS:
            acquire(held1, wave * GROUPS + 1 - ME)
            if (row < tile.row_start) | (row + ROWS > tile.row_end):
                hopper_sums.clear_rows(x1, tile.row_start - row, tile.row_end - row)
                hopper_sums.clear_rows(x2, tile.row_start - row, tile.row_end - row)
            origin = (tile.batch * work.batch_lanes + tile.lane) * lane_heads * work.call.Tq
            origin += tile.column_origin

        column, head = tile.first, 0
        for _i in range(tile.steps * lane_heads):
            slot = place(ring1, step)[0]
            zero = hopper_sums.unknown_zero(step)
            mine = zero + (place(held1, wave * GROUPS + ME)[0] if SPARE else ME)
            x1 = held1.tiles.index(mine).reshape([ROWS, DIM1])
            if FIRST:
                x2 = held2.tiles.index(mine).reshape([ROWS, DIM2])
            y1 = matrix(acquire(ring1, step))
            s = hopper.warpgroup_mma(x1, y1.permute((1, 0)), unused, use_acc=False, is_async=True)
            if tails is not None:
                s = add_tails(s, tail(held_tails, mine), tails, slot)
            y2 = matrix(ring2.tiles.index(slot) if TOGETHER else acquire(ring2, step))
            if FIRST:
                dp = hopper.warpgroup_mma(
                    x2, y2.permute((1, 0)), unused, use_acc=False, is_async=True
                )
            scores = hopper.warpgroup_mma_wait(1 if FIRST else 0, deps=(s,))
            if tanh_scale is not None:
                scores = tanh(scores * tanh_scale, False)
            shift = per_column(shifts, slot) if OF_KEYS else row_shift
            weights = gl.exp2(scores * gain - shift)
            if SUMS:  # a dead row's weights would reach dq
                alive = tile.row_start, tile.row_end
                weights = hide(weights, 0.0, column, tile.view, row, 1, alive)
            else:
                weights = hide(weights, 0.0, column, tile.view, row, 1)
            if FIRST:
                d_weights = hopper.warpgroup_mma_wait(0, deps=(dp,))
                if not TOGETHER:
                    release(ring2, step)
            kept = weights
            if dropping is not None:  # `head` stays 0 in the queries' pass
                walked = walked_origin + head * work.call.Tq + column
                walked_words = column_words(walked_seed, walked, weights)
                kept = drop(weights, held_words, walked_words, dropping)
            if FIRST:
                delta = per_column(deltas, slot) if OF_KEYS else row_delta
                if dropping is None:
                    d_scores = weights * (d_weights - delta)
                else:
                    d_scores = logit_gradients(weights, kept, d_weights, delta, dropping)
                if tanh_scale is not None:
                    d_scores *= 1 - scores * scores
                ds = operand(d_scores, y1, grad1)
            if SECOND:  # any earlier, and its operand would not fit beside the scores
                p = operand(kept, y2, grad2)
                second = hopper.warpgroup_mma(p, y2, grad2, is_async=True)
            if SUMS:
                hopper_sums.swap(exchange, step, d_scores.to(y1.dtype), ME)
                dq = hopper_sums.start_dq(exchange, step, held1, zero, ME)
            if FIRST:
                first = hopper.warpgroup_mma(ds, y1, grad1, is_async=True)
            if FIRST and tails is not None:
                narrow = operand(d_scores, y1, grad_tail)
                rest = hopper.warpgroup_mma(narrow, tail(tails, slot), grad_tail, is_async=True)
                grad_tail, narrow = hopper.warpgroup_mma_wait(0, deps=(rest, narrow))
            if SUMS:
                dq = hopper.warpgroup_mma_wait(1, deps=(dq,))
                hopper_sums.add_dq(exchange, Sums, dq, origin + head * work.call.Tq, column, ME)
            if FIRST and SECOND:
                grad1, grad2, ds, p = hopper.warpgroup_mma_wait(0, deps=(first, second, ds, p))
            elif FIRST:
                grad1, ds = hopper.warpgroup_mma_wait(0, deps=(first, ds))
            else:
                grad2, p = hopper.warpgroup_mma_wait(0, deps=(second, p))
            release(ring1, step)
            step += 1
            head = gl.where(head + 1 == lane_heads, 0, head + 1)
            column += gl.where(head == 0, tile.stride, 0)

        if SUMS:
            release(held1, wave * GROUPS + 1 - ME)
        release(held1, wave * GROUPS + ME)
        if FIRST:
            release(held2, wave * GROUPS + ME)
        length = work.call.Tk if OF_KEYS else work.call.Tq
        token = tile.batch.to(gl.int64) * length + tile.row_origin + row
        target = token * work.batch_lanes + tile.lane, work.batch_lanes, tile.rows - row
        live = tile.row_start - row, tile.row_end - row
        if FIRST:
            store_gradient(Grad1, grad1 * scale, target, live, SIZE1, 0, PASS.staged)
        if FIRST and tails is not None:
            store_gradient(Grad1, grad_tail * scale, target, live, SIZE1, DIM1, PASS.staged)
        if SECOND:
            if dropping is not None:
                grad2 *= dropping.gain
            store_gradient(Grad2, grad2, target, live, SIZE2, 0, PASS.staged)
        ticket = take_ticket(queue, wave)
        wave += 1
    if SUMS:
        tma.store_wait(0)


@gluon.jit(do_not_specialize=[*COUNTS, "drawn", "group", "lane_heads"])
def hopper_backward_kernel(
    Held1: tma.tensor_descriptor,
    Held2: tma.tensor_descriptor,
    Walked1: tma.tensor_descriptor,
    Walked2: tma.tensor_descriptor,
    HeldTail: tma.tensor_descriptor,
    WalkedTail: tma.tensor_descriptor,
    Sums: tma.tensor_descriptor,
    direct: Tensors,
    factors: Factors,
    dropping: Dropping,
    scale: gl.tensor,
    kv_start: gl.tensor,
    kv_end: gl.tensor,
    q_offset: gl.tensor,
    left: gl.int64,
    right: gl.int64,
    offsets: gl.tuple,
    count: gl.tensor,
    Tq: gl.tensor,
    Tk: gl.tensor,
    slots: gl.tensor,
    lanes: gl.tensor,
    batch_lanes: gl.tensor,
    section_lanes: gl.tensor,
    drawn: gl.tensor,
    Counter: gl.tensor,
    group: gl.tensor,
    lane_heads: gl.tensor,
    SIZE1: gl.constexpr,
    SIZE2: gl.constexpr,
    PASS: gl.constexpr,
) -> None:
    GIVES: gl.constexpr = PASS.gives
    STAGES: gl.constexpr = PASS.stages
    call = Call((kv_start, kv_end, q_offset, left, right), offsets[0], offsets[1], count, Tq, Tk)
    work = Work(call, slots, lanes, batch_lanes, section_lanes)
    COLUMNS: gl.constexpr = Walked1.block_shape[3]
    NUMBERS: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    shape: gl.constexpr = [STAGES, 1, 1, 1, COLUMNS, Walked2.block_shape[4]]
    held1 = make_ring(Held1, PASS.held_stages * GROUPS, GROUPS if GIVES == "qkv" else 1)
    exchange = held1
    if GIVES == "qkv":
        exchange = hopper_sums.make_exchange(Sums, Held1.dtype, COLUMNS)
    ring1 = make_ring(Walked1, STAGES, GROUPS)
    if PASS.second_stages:
        ring2 = make_ring(Walked2, PASS.second_stages, GROUPS)
    else:
        blocks = gl.allocate_shared_memory(Walked2.dtype, shape, Walked2.layout)
        ring2 = Ring(blocks, ring1.filled, ring1.drained)
    buffers = (
        held1,
        held1 if GIVES == "v" else make_ring(Held2, PASS.held_stages * GROUPS, 1),
        ring1,
        ring2,
        None if HeldTail is None else make_tails(HeldTail, held1),
        None if HeldTail is None else make_tails(WalkedTail, ring1),
        gl.allocate_shared_memory(gl.float32, [STAGES, COLUMNS], NUMBERS),
        gl.allocate_shared_memory(gl.float32, [STAGES, COLUMNS], NUMBERS),
    )
    queue = make_queue(Counter, drawn, GROUPS)
    sources = Held1, Held2, Walked1, Walked2, direct.lse, direct.delta
    tensors = direct.grad1, direct.grad2, SIZE1, SIZE2, direct.lse, direct.delta
    logits = factors.tanh_scale, factors.gain, scale, dropping
    sums = Sums, exchange
    gl.warp_specialize(
        [
            (differentiate, (0, tensors, buffers, work, queue, lane_heads, logits, sums, PASS)),
            (differentiate, (1, tensors, buffers, work, queue, lane_heads, logits, sums, PASS)),
            (load, (sources, buffers, work, queue, (group, lane_heads), PASS)),
        ],
        [4, 1],
        [240, 24],
    )


def backward(
    saved: Saved,
    rule: Rule,
    packing: Packing | None,
    dropout: Dropout | None,
    grads: tuple[Tensor, Tensor, Tensor],
    sums: Tensor | None,
    tiles: HopperBackwardTiles,
) -> None:
    """Fill `grads`. Those of k and v may have several heads for each KV head, to be summed."""
    (B, Tq, Hq, D), (_, Tk, Hkv, Dv) = saved.q.shape, saved.v.shape
    dq, dk, dv = grads
    query_side, key_side, group = (saved.q, saved.dout), (saved.k, saved.v), Hq // Hkv
    for one_pass in tiles.passes:
        gives, columns = one_pass.gives, one_pass.columns
        held, walked, grad = (
            (query_side, key_side, dq) if gives == "q" else (key_side, query_side, dk)
        )
        batch_lanes = grad.shape[2]
        lanes, lane_heads = B * batch_lanes, Hq // batch_lanes
        slots = count_slots(grad.shape[1], GROUPS.value * ROWS.value, packing)
        # A group's lanes of queries walk the same keys. A lane of keys walks its heads in step.
        queue = queue_arguments(grad, tiles.order, slots, lanes, group if gives == "q" else 1)
        launch(
            hopper_backward_kernel,
            (min(slots * lanes, tiles.order.programs),),
            describe(held[0], (1, ROWS.value, 1, tiles.dim)),
            describe(held[1], (1, ROWS.value, 1, tiles.v_dim)),
            from_any_start(walked[0], columns, tiles.dim),
            from_any_start(walked[1], columns, tiles.v_dim),
            describe(held[0], (1, ROWS.value, 1, tiles.tail)) if tiles.tail else None,
            from_any_start(walked[0], columns, tiles.tail) if tiles.tail else None,
            None if sums is None else describe(sums, (ROWS.value, ROWS.value)),
            Tensors(grad, dv, saved.lse, saved.delta),
            *(factors_of(rule, LOG2E.value), dropping_of(dropout), rule.scale),
            *call_arguments(rule, packing, Tq, Tk),
            *(slots, lanes, batch_lanes, *queue, group, lane_heads),
            *(D, Dv, one_pass),
            num_warps=4,
            maxnreg=168,
        )
    if sums is not None:
        hopper_sums.round_sums(sums, dq, rule.scale)
