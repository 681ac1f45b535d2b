"""Attention on Hopper for heads of up to 512, in Gluon.

A tile of 64 results takes two warpgroups' registers, so one kernel makes one result a pass. It
holds 64 rows and walks over the other side's tokens. A third warpgroup scores each step, and hands
the other two a matrix of weights, by which they sum a half each of the `summed` tensor's columns:

    gives   holds    scored   summed   with the weights
    out     q        k        v        p, from q · kᵀ
    v       k        q        dO       pᵀ, from k · qᵀ
    q       dO, q    v        k        d_scores, from dO · vᵀ and q · kᵀ
    k       v, k     dO       q        d_scoresᵀ, from v · dOᵀ and k · qᵀ

Shared memory has room for little more than one step, so tensors travel in pieces that are handed
back one by one, and each walked tensor has its own loading warp. No two programs write the same
place, so the result is deterministic.
"""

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
    fill,
    make_barriers,
    make_ring,
    mma_layout,
    per_row,
    release,
)
from mixkern._device.plans import launch
from mixkern._device.rescaling import rescale
from mixkern.ops.attention.inputs import Dropout, Packing, Rule
from mixkern.ops.attention.kernels.backward import Saved
from mixkern.ops.attention.kernels.configs import WidePass, WideTiles
from mixkern.ops.attention.kernels.dropout import Dropping, dropping_of
from mixkern.ops.attention.kernels.hopper_shared import (
    COUNTS,
    ROWS,
    Work,
    count_waves,
    divide,
    from_any_start,
    matrix,
    store_rows,
)
from mixkern.ops.attention.kernels.hopper_wide_scores import (
    PIECE,
    PIECES,
    Shared,
    score,
    wide_tile,
)
from mixkern.ops.attention.kernels.logits import Factors, factors_of
from mixkern.ops.attention.kernels.sequences import Call, call_arguments, count_slots


@gluon.jit
def load(
    Walked: tma.tensor_descriptor,
    ring: Ring,
    Held: gl.tuple,
    held: Ring,
    work: Work,
    heads: gl.tuple,
    PASS: gl.constexpr,
) -> None:
    """Before each tile's steps, it loads the rows of any tensors in `Held`."""
    group, lane_heads = heads
    OF_KEYS: gl.constexpr = PASS.gives == "k" or PASS.gives == "v"
    piece = 0
    for wave in range(count_waves(work)):
        tile = wide_tile(work, wave, PASS)
        head = tile.lane * lane_heads
        kv_head = divide(head, group)[0]
        for n in gl.static_range(len(Held)):
            for j in range(PIECES):
                at = tile.batch, tile.row_origin + tile.row, kv_head if OF_KEYS else head, j * PIECE
                fill(held, (wave * len(Held) + n) * PIECES + j, Held[n], at)

        start = tile.column_origin + tile.view.start
        for i in range(tile.steps):
            column = tile.first + i * tile.stride - tile.view.start
            for h in range(lane_heads):
                for j in range(PIECES):
                    block = tile.batch, head + h if OF_KEYS else kv_head, start, column, j * PIECE
                    fill(ring, piece, Walked, block)
                    piece += 1


@gluon.jit
def sum_half(
    ME: gl.constexpr,
    shared: Shared,
    work: Work,
    result: gl.tuple,
    lane_heads: gl.tensor,
    PASS: gl.constexpr,
) -> None:
    """It waits for weights before it waits for pieces.

    By then all earlier steps' pieces have landed, the other half's too, so no barrier of the ring
    is a lap behind. And the scoring warpgroup is done with this step's.
    """
    Result, SIZE, scale = result
    FORWARD: gl.constexpr = PASS.gives == "out"
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(PIECE))
    piece, message = 2 * ME, 0
    for wave in range(count_waves(work)):
        tile = wide_tile(work, wave, PASS)
        left = gl.zeros([ROWS, PIECE], gl.float32, mma_layout(PIECE))
        right = gl.zeros([ROWS, PIECE], gl.float32, mma_layout(PIECE))
        for _i in range(tile.steps * lane_heads):
            weights = acquire(shared.weights, message)
            if FORWARD:
                decay = shared.factors.load(BY_ROW)
                left, right = rescale(left, decay), rescale(right, decay)
            x, y = matrix(acquire(shared.summed, piece)), matrix(acquire(shared.summed, piece + 1))
            first = hopper.warpgroup_mma(weights, x, left, is_async=True)
            second = hopper.warpgroup_mma(weights, y, right, is_async=True)
            left, right = hopper.warpgroup_mma_wait(0, deps=(first, second))
            release(shared.weights, message)
            release(shared.summed, piece)
            release(shared.summed, piece + 1)
            piece += PIECES
            message += 1

        factor = scale
        if FORWARD:
            acquire(shared.weights, message)
            factor = shared.factors.load(BY_ROW)[:, None] * scale
            release(shared.weights, message)
            message += 1
        rows = tile.row + gl.arange(0, ROWS, BY_ROW)
        length = work.call.Tq if FORWARD or PASS.gives == "q" else work.call.Tk
        tokens = tile.batch.to(gl.int64) * length + tile.row_origin + rows
        places, real = tokens * work.batch_lanes + tile.lane, rows < tile.rows
        # The other rows may hold NaN.
        live = per_row((rows >= tile.row_start) & (rows < tile.row_end), left)
        halves = left, right
        for j in gl.static_range(2):
            sums = gl.where(live, halves[j] * factor, 0.0)
            store_rows(Result, places, sums, real, SIZE, (2 * ME + j) * PIECE)


@gluon.jit(do_not_specialize=[*COUNTS, "group", "lane_heads"])
def hopper_wide_kernel(
    Held1: tma.tensor_descriptor,
    Held2: tma.tensor_descriptor,
    Scored: tma.tensor_descriptor,
    Summed: tma.tensor_descriptor,
    Result: gl.tensor,
    Lse: gl.tensor,
    Delta: gl.tensor,
    Sinks: gl.tensor,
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
    group: gl.tensor,
    lane_heads: gl.tensor,
    SIZE: gl.constexpr,
    PASS: gl.constexpr,
) -> None:
    COLUMNS: gl.constexpr = PASS.columns
    call = Call((kv_start, kv_end, q_offset, left, right), offsets[0], offsets[1], count, Tq, Tk)
    work = Work(call, slots, lanes, batch_lanes, section_lanes)
    Held = (Held1,) if Held2 is None else (Held1, Held2)
    WEIGHTS: gl.constexpr = gl.NVMMASharedLayout(2 * COLUMNS, 16, 2)
    weights = gl.allocate_shared_memory(Held1.dtype, [1, ROWS, COLUMNS], WEIGHTS)
    shared = Shared(
        make_ring(Held1, len(Held) * PIECES - PASS.in_registers, 1),
        make_ring(Scored, PASS.scored_slots, 1),
        make_ring(Summed, PASS.summed_slots, 1),
        Ring(weights, make_barriers(1, 1), make_barriers(1, 2)),
        gl.allocate_shared_memory(gl.float32, [ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    logits = Sinks, factors.tanh_scale, factors.gain, dropping
    result, heads = (Result, SIZE, scale), (group, lane_heads)
    gl.warp_specialize(
        [
            (score, (shared, work, (Lse, Delta), logits, lane_heads, PASS)),
            (sum_half, (0, shared, work, result, lane_heads, PASS)),
            (sum_half, (1, shared, work, result, lane_heads, PASS)),
            (load, (Scored, shared.scored, Held, shared.held, work, heads, PASS)),
            (load, (Summed, shared.summed, (), shared.held, work, heads, PASS)),
        ],
        [4, 4, 1, 1],
        [160, 160, 24, 24],  # which leaves 168 for the warpgroup that scores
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
    tiles: WideTiles,
) -> None:
    _run(tiles.passes[0], (q, None, k, v, out), (lse, None, sinks), rule, packing, dropout, tiles)


def backward(
    saved: Saved,
    rule: Rule,
    packing: Packing | None,
    dropout: Dropout | None,
    grads: tuple[Tensor, Tensor, Tensor],
    tiles: WideTiles,
) -> None:
    """Fill `grads`. Those of k and v may have several heads for each KV head, to be summed."""
    q, k, v, dout, (dq, dk, dv) = saved.q, saved.k, saved.v, saved.dout, grads
    roles = {"q": (dout, q, v, k, dq), "k": (v, k, dout, q, dk), "v": (k, None, q, dout, dv)}
    for one_pass in tiles.passes:
        numbers = saved.lse, saved.delta, None
        _run(one_pass, roles[one_pass.gives], numbers, rule, packing, dropout, tiles)


def _run(
    one_pass: WidePass,
    roles: tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor],
    numbers: tuple[Tensor, Tensor | None, Tensor | None],
    rule: Rule,
    packing: Packing | None,
    dropout: Dropout | None,
    tiles: WideTiles,
) -> None:
    held1, held2, scored, summed, result = roles
    of_keys = one_pass.gives in ("k", "v")
    query_side, key_side = (scored, held1) if of_keys else (held1, scored)
    (B, Tq, Hq, _), (_, Tk, Hkv, _) = query_side.shape, key_side.shape
    _, length, batch_lanes, size = result.shape
    slots, lanes, group = count_slots(length, ROWS.value, packing), B * batch_lanes, Hq // Hkv
    section = tiles.section_heads * (1 if of_keys else group)
    gain = 1.0 if dropout is None else dropout.gain
    block = 1, ROWS.value, 1, PIECE.value
    launch(
        hopper_wide_kernel,
        (min(slots * lanes, tiles.programs),),
        *(describe(held1, block), None if held2 is None else describe(held2, block)),
        *(from_any_start(x, one_pass.columns, PIECE.value) for x in (scored, summed)),
        *(result, *numbers, factors_of(rule, LOG2E.value), dropping_of(dropout)),
        gain if held2 is None else rule.scale,  # d_scores come with dropout's gain
        *call_arguments(rule, packing, Tq, Tk),
        *(slots, lanes, batch_lanes, min(section, lanes), group, Hq // batch_lanes),
        *(size, one_pass),
        num_warps=4,
        maxnreg=128,
    )
