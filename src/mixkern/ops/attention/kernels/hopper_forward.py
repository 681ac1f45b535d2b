"""Attention's forward pass on Hopper, in Gluon.

Each program stays on its multiprocessor and works through tiles of queries. One warp loads with
TMA; two or three warpgroups, of 64 rows each, share its keys and values. A row is one token of one
head, and a tile packs heads that read the same KV head.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from mixkern._device.arithmetic import LN2, LOG2E
from mixkern._device.hopper import (
    acquire,
    await_turn,
    describe,
    fill,
    give_turn,
    make_ring,
    mma_layout,
    per_row,
    place,
    release,
)
from mixkern._device.plans import launch
from mixkern._device.rescaling import raised, rescale
from mixkern._device.softmax import LOWEST, finish, tanh
from mixkern._versions.triton import sync_partition, tma_store
from mixkern.ops.attention.inputs import Dropout, Packing, Rule
from mixkern.ops.attention.kernels.configs import HopperTiles
from mixkern.ops.attention.kernels.dropout import Dropping, drop, dropping_of, read_seed, word
from mixkern.ops.attention.kernels.hopper_shared import (
    COUNTS,
    ROWS,
    Work,
    column_words,
    divide,
    from_any_start,
    hide,
    matrix,
    store_rows,
)
from mixkern.ops.attention.kernels.hopper_softmax import (
    HIDDEN,
    as_operand,
    finish_first,
    pack_pairs,
    partial_sums,
)
from mixkern.ops.attention.kernels.hopper_tails import add_tails, fill_with_tail, make_tails, tail
from mixkern.ops.attention.kernels.hopper_tickets import (
    Queue,
    draw,
    make_queue,
    pass_ticket,
    queue_arguments,
    take_ticket,
    ticketed,
)
from mixkern.ops.attention.kernels.logits import Factors, factors_of
from mixkern.ops.attention.kernels.sequences import (
    Call,
    Sequence,
    call_arguments,
    count_slots,
    locate,
    reach,
)


class Tile(NamedTuple):
    """Its keys are `steps` whole steps, taken downwards from `top`."""

    batch: gl.tensor
    lane: gl.tensor
    sequence: Sequence
    token: gl.tensor
    top: gl.tensor
    steps: gl.tensor


@gluon.jit
def find_tile(
    work: Work, at: gl.tuple, GROUPS: gl.constexpr, TOKENS: gl.constexpr, KEYS: gl.constexpr
) -> Tile:
    """Each of its GROUPS warpgroups takes TOKENS."""
    batch, lane, slot = at
    sequence, token = locate(work.call, batch, slot, GROUPS * TOKENS, 1, False)
    # Spare warpgroups go before the first token: under a causal mask that tile costs least.
    token -= (GROUPS - 1 - (sequence.Tq + (GROUPS * TOKENS - 1)) // TOKENS % GROUPS) * TOKENS
    stop = gl.minimum(token + GROUPS * TOKENS, sequence.Tq)
    bottom, span = reach(sequence.view, gl.maximum(token, 0), stop)
    steps = (gl.maximum(span, 1) + KEYS - 1) // KEYS
    # No step reaches past the view's end, where there may be NaN.
    top = gl.minimum(bottom + steps * KEYS, sequence.view.end)
    return Tile(batch, lane, sequence, token, top, steps)


@gluon.jit
def load(
    sources: gl.tuple,
    rings: gl.tuple,
    work: Work,
    queue: Queue,
    group: gl.tensor,
    GROUPS: gl.constexpr,
) -> None:
    Q, K, V = sources
    q_ring, k_ring, v_ring, q_tails, k_tails = rings
    TOKENS: gl.constexpr = Q.block_shape[1]
    PACK: gl.constexpr = Q.block_shape[2]
    KEYS: gl.constexpr = K.block_shape[3]
    step, wave, ticket = 0, 0, gl.program_id(0)
    while ticket < work.slots * work.lanes:
        tile = find_tile(work, ticketed(work, queue, ticket), GROUPS, TOKENS, KEYS)
        batch, head, sequence = tile.batch, tile.lane * PACK, tile.sequence
        token, start = sequence.q_first + tile.token, sequence.k_first + sequence.view.start
        kv_head, _ = divide(head, group)
        row = tile.top - KEYS - sequence.view.start
        fill_with_tail(k_ring, k_tails, step, K, [batch, kv_head, start, row, 0])
        for i in gl.static_range(GROUPS):
            fill_with_tail(
                q_ring, q_tails, wave * GROUPS + i, Q, [batch, token + i * TOKENS, head, 0]
            )
        count = draw(queue, wave)
        for _i in range(1, tile.steps):
            fill_with_tail(k_ring, k_tails, step + 1, K, [batch, kv_head, start, row - KEYS, 0])
            fill(v_ring, step, V, [batch, kv_head, start, row, 0])
            row -= KEYS
            step += 1
        fill(v_ring, step, V, [batch, kv_head, start, row, 0])
        ticket = pass_ticket(queue, work, count, wave)
        step += 1
        wave += 1


@gluon.jit
def stage_out(
    Out: tma.tensor_descriptor, q_slot: gl.shared_memory_descriptor, out: gl.tensor, at: gl.tuple
) -> None:
    """Start storing a tile through the slot that held its queries."""
    DV: gl.constexpr = out.shape[1]
    staged = q_slot if q_slot.shape[3] == DV else q_slot.slice(0, DV, dim=3)
    staged.store(out.to(Out.dtype).reshape(Out.block_shape))
    hopper.fence_async_shared()
    sync_partition()
    tma_store(Out, at, staged)


@gluon.jit
def drop_step(weights: gl.tensor, draws: gl.tuple, key: gl.tensor) -> gl.tensor:
    """Zero what dropout does not keep of a step's weights, whose columns start at `key`."""
    dropping, row_words, key_seed, k_first = draws
    return drop(weights, row_words, column_words(key_seed, k_first + key, weights), dropping)


@gluon.jit
def attend(
    ME: gl.constexpr,
    results: gl.tuple,
    rings: gl.tuple,
    work: Work,
    queue: Queue,
    logits: gl.tuple,
    PIPELINE: gl.constexpr,
) -> None:
    Out, OutRows, SIZE, Lse = results
    q_ring, k_ring, v_ring, q_tails, k_tails = rings
    Sinks, tanh_scale, gain, dropping = logits
    GROUPS: gl.constexpr = PIPELINE.warpgroups
    TOKENS: gl.constexpr = Out.block_shape[1]
    PACK: gl.constexpr = Out.block_shape[2]
    DV: gl.constexpr = Out.block_shape[3]
    KEYS: gl.constexpr = k_ring.tiles.shape[4]
    D: gl.constexpr = k_ring.tiles.shape[5]
    SPARE_Q: gl.constexpr = q_ring.tiles.shape[0] > GROUPS
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(KEYS))
    rows = gl.arange(0, ROWS, BY_ROW)
    unused = gl.zeros([ROWS, KEYS], gl.float32, mma_layout(KEYS))

    if PIPELINE.take_turns and ME == GROUPS - 1:
        give_turn(0)
    step, wave, ticket = 0, 0, gl.program_id(0)
    while ticket < work.slots * work.lanes:
        q_slot = acquire(q_ring, wave * GROUPS + ME)
        q = q_slot.reshape([ROWS, D])
        if PIPELINE.hold_q:  # each product then reads a third less shared memory
            q = q.load(gl.DotOperandLayout(0, mma_layout(KEYS), 2))
        if q_tails is not None:
            q_tail = tail(q_tails, place(q_ring, wave * GROUPS + ME)[0])

        k = matrix(acquire(k_ring, step)).permute((1, 0))
        qk = hopper.warpgroup_mma(q, k, unused, use_acc=False, is_async=True)
        if k_tails is not None:
            qk = add_tails(qk, q_tail, k_tails, place(k_ring, step)[0])
        # The first product needs nothing of the tile, and so runs while that is worked out.
        tile = find_tile(work, ticketed(work, queue, ticket), GROUPS, TOKENS, KEYS)
        sequence, token, key = tile.sequence, tile.token + ME * TOKENS, tile.top - KEYS
        heads = tile.lane * PACK + rows % PACK
        sink = -float("inf") if Sinks is None else gl.load(Sinks + heads).to(gl.float32)
        if dropping is not None:
            row_seed, key_seed = read_seed(dropping)
            by_head = (tile.batch * work.batch_lanes * PACK + heads) * work.call.Tq
            row_words = word(row_seed, by_head + sequence.q_first + token + rows // PACK)
            draws = dropping, row_words, key_seed, sequence.k_first
        if SPARE_Q:
            if wave > 0:
                tma.store_wait(0)
                release(q_ring, (wave - 1) * GROUPS + ME)
        scores = hopper.warpgroup_mma_wait(0, deps=(qk,))
        release(k_ring, step)
        if tanh_scale is not None:
            scores = tanh(scores * tanh_scale, False)
        scores = hide(scores, HIDDEN, key, sequence.view, token, PACK)
        peak = gl.maximum(gl.max(scores, 1) * gain, LOWEST)
        weights = gl.exp2(scores * gain - peak[:, None])
        total = partial_sums(weights)
        if dropping is not None:
            weights = drop_step(weights, draws, key)
        pairs = pack_pairs(weights, Out.dtype)
        acc = gl.zeros([ROWS, DV], gl.float32, mma_layout(DV))

        for _i in range(1, tile.steps):
            # This step's QK and the last one's PV are both in flight; softmax overlaps the PV.
            key -= KEYS
            p = as_operand(pairs, Out.dtype, acc)
            k = matrix(acquire(k_ring, step + 1)).permute((1, 0))
            if PIPELINE.take_turns:  # so that one warpgroup's products overlap the others' softmax
                await_turn(ME)
            qk = hopper.warpgroup_mma(q, k, unused, use_acc=False, is_async=True)
            if k_tails is not None:
                qk = add_tails(qk, q_tail, k_tails, place(k_ring, step + 1)[0])
            pv = hopper.warpgroup_mma(p, matrix(acquire(v_ring, step)), acc, is_async=True)
            if PIPELINE.take_turns:
                give_turn((ME + 1) % GROUPS)
            scores = hopper.warpgroup_mma_wait(1, deps=(qk,))
            release(k_ring, step + 1)
            if tanh_scale is not None:
                scores = tanh(scores * tanh_scale, False)
            scores = hide(scores, HIDDEN, key, sequence.view, token, PACK)
            if PIPELINE.lazy:
                new_peak = raised(peak, gl.max(scores, 1) * gain)
            else:
                new_peak = gl.maximum(gl.max(scores, 1) * gain, peak)
            weights = gl.exp2(scores * gain - new_peak[:, None])
            decay = gl.exp2(peak - new_peak)
            peak = new_peak
            total = total * per_row(decay, total) + partial_sums(weights)
            if dropping is not None:
                weights = drop_step(weights, draws, key)
            if PIPELINE.lazy:
                finish_first(total)
            else:  # this passes at once, but its loop does the same for ptxas
                acquire(v_ring, step)
            acc, p = hopper.warpgroup_mma_wait(0, deps=(pv, p))  # p's registers are read till here
            release(v_ring, step)
            acc = rescale(acc, decay) if PIPELINE.lazy else acc * per_row(decay, acc)
            pairs = pack_pairs(weights, Out.dtype)
            step += 1

        p = as_operand(pairs, Out.dtype, acc)
        pv = hopper.warpgroup_mma(p, matrix(acquire(v_ring, step)), acc, is_async=True)
        ticket = take_ticket(queue, wave)
        factor, lse = finish(peak * LN2, gl.convert_layout(gl.sum(total, 1), BY_ROW), sink)
        if dropping is not None:
            factor *= dropping.gain
        acc, p = hopper.warpgroup_mma_wait(0, deps=(pv, p))
        release(v_ring, step)
        step += 1

        out, Hq = acc * per_row(factor, acc), work.batch_lanes * PACK
        real = (token >= 0) & (token + rows // PACK < sequence.Tq)
        tokens = sequence.q_first + token + rows // PACK
        if token < 0:
            pass
        elif OutRows is None:
            stage_out(Out, q_slot, out, [tile.batch, token, tile.lane * PACK, 0])
        elif token + TOKENS <= sequence.Tq:
            stage_out(Out, q_slot, out, [0, sequence.q_first + token, tile.lane * PACK, 0])
        else:  # TMA would write over the next sequence
            store_rows(OutRows, tokens * Hq + heads, out, real, SIZE)
        gl.store(Lse + (tile.batch * Hq + heads) * work.call.Tq + tokens, lse, real)
        if not SPARE_Q:
            tma.store_wait(0)
            release(q_ring, wave * GROUPS + ME)
        wave += 1
    if PIPELINE.take_turns and ME == 0:
        await_turn(0)  # leave no barrier half way
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*COUNTS, "drawn", "group"])
def hopper_forward_kernel(
    Q: tma.tensor_descriptor,
    K: tma.tensor_descriptor,
    V: tma.tensor_descriptor,
    QTail: tma.tensor_descriptor,
    KTail: tma.tensor_descriptor,
    Out: tma.tensor_descriptor,
    OutRows: gl.tensor,
    SIZE: gl.constexpr,
    Lse: gl.tensor,
    Sinks: gl.tensor,
    factors: Factors,
    dropping: Dropping,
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
    PIPELINE: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = PIPELINE.warpgroups
    call = Call((kv_start, kv_end, q_offset, left, right), offsets[0], offsets[1], count, Tq, Tk)
    work = Work(call, slots, lanes, batch_lanes, section_lanes)
    q_ring = make_ring(Q, PIPELINE.q_stages * GROUPS, 1)
    k_ring = make_ring(K, PIPELINE.stages, GROUPS)
    rings = (
        q_ring,
        k_ring,
        make_ring(V, PIPELINE.stages, GROUPS),
        None if QTail is None else make_tails(QTail, q_ring),
        None if KTail is None else make_tails(KTail, k_ring),
    )
    queue, results = make_queue(Counter, drawn, GROUPS), (Out, OutRows, SIZE, Lse)
    logits = Sinks, factors.tanh_scale, factors.gain, dropping
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (attend, (0, results, rings, work, queue, logits, PIPELINE)),
                (attend, (1, results, rings, work, queue, logits, PIPELINE)),
                (load, ((Q, K, V), rings, work, queue, group, GROUPS)),
            ],
            [4, 1],
            [PIPELINE.math_registers, PIPELINE.load_registers],
        )
    else:
        gl.warp_specialize(
            [
                (attend, (0, results, rings, work, queue, logits, PIPELINE)),
                (attend, (1, results, rings, work, queue, logits, PIPELINE)),
                (attend, (2, results, rings, work, queue, logits, PIPELINE)),
                (load, ((Q, K, V), rings, work, queue, group, GROUPS)),
            ],
            [4, 4, 1],
            [PIPELINE.math_registers, PIPELINE.math_registers, PIPELINE.load_registers],
        )


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    rule: Rule,
    packing: Packing | None,
    dropout: Dropout | None,
    out: Tensor,
    lse: Tensor,
    tiles: HopperTiles,
) -> None:
    (B, Tq, Hq, _), (_, Tk, Hkv, _) = q.shape, k.shape
    tokens = ROWS.value // tiles.pack
    slots = count_slots(Tq, tiles.pipeline.warpgroups * tokens, packing)
    batch_lanes = Hq // tiles.pack
    lanes = B * batch_lanes
    queue = queue_arguments(out, tiles.order, slots, lanes, batch_lanes // Hkv)
    launch(
        hopper_forward_kernel,
        (min(slots * lanes, tiles.order.programs),),
        describe(q, (1, tokens, tiles.pack, tiles.dim)),
        from_any_start(k, tiles.keys, tiles.dim),
        from_any_start(v, tiles.keys, tiles.v_dim),
        describe(q, (1, tokens, tiles.pack, tiles.tail)) if tiles.tail else None,
        from_any_start(k, tiles.keys, tiles.tail) if tiles.tail else None,
        describe(out, (1, tokens, tiles.pack, tiles.v_dim)),
        *((None, None) if packing is None else (out, out.shape[3])),
        *(lse, sinks, factors_of(rule, LOG2E.value), dropping_of(dropout)),
        *call_arguments(rule, packing, Tq, Tk),
        *(slots, lanes, batch_lanes, *queue, Hq // Hkv, tiles.pipeline),
        num_warps=4,
        maxnreg=tiles.registers,
    )
