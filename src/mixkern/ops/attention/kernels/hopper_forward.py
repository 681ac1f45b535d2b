"""Attention's forward pass on Hopper, in Gluon.

Each program stays on its multiprocessor and works through tiles of queries. One warp loads with
TMA; two to four warpgroups, of 64 rows each, share its keys and values. A row is one token of one
head, and a tile packs heads that read the same KV head.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from mixkern._core.gpu import cdiv
from mixkern._core.hopper import (
    Ring,
    acquire,
    await_turn,
    describe,
    fill,
    give_turn,
    make_ring,
    mma_layout,
    release,
    sync_partition,
    tma_store,
)
from mixkern._core.jit import LN2, LOG2E
from mixkern._core.plans import launch
from mixkern.ops.attention.kernels.configs import HopperTiles
from mixkern.ops.attention.kernels.shared import (
    LOWEST,
    View,
    dense_view,
    finish,
    first_key,
    key_stop,
    tanh,
)
from mixkern.ops.attention.rule import Rule

ROWS = gl.constexpr(64)  # one warpgroup's MMA height


class Work(NamedTuple):
    """The whole call. A lane is one batch row's run of packed heads; a block is a run of tokens."""

    bounds: gl.tuple
    Tq: gl.tensor
    Tk: gl.tensor
    blocks: gl.tensor
    lanes: gl.tensor
    batch_lanes: gl.tensor
    section_lanes: gl.tensor


class Tile(NamedTuple):
    """A block of a lane. Its keys are `steps` whole steps, taken downwards from `top`."""

    batch: gl.tensor
    lane: gl.tensor  # within its batch row
    token: gl.tensor
    view: View
    top: gl.tensor
    steps: gl.tensor


@gluon.jit
def tile_index(wave: gl.tensor) -> gl.tensor:
    """Waves run back and forth over the programs, which evens out tiles of falling cost."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    return wave * programs + gl.where(wave & 1 == 0, program, programs - 1 - program)


@gluon.jit
def count_waves(work: Work) -> gl.tensor:
    tiles = work.blocks * work.lanes
    whole = tiles // gl.num_programs(0)
    return whole + (tile_index(whole) < tiles).to(gl.int32)


@gluon.jit
def divide(a: gl.tensor, b: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    quotient = (a.to(gl.uint32) // b.to(gl.uint32)).to(gl.int32)
    return quotient, a - quotient * b


@gluon.jit
def find_tile(work: Work, wave: gl.tensor, TOKENS: gl.constexpr, KEYS: gl.constexpr) -> Tile:
    # Lanes go in sections whose keys fit L2. Sections take their blocks in alternate directions,
    # so that a causal tile's cost never jumps, and the last one ends on its cheapest.
    index = work.blocks * work.lanes - 1 - tile_index(wave)
    section, index = divide(index, work.blocks * work.section_lanes)
    first_lane = section * work.section_lanes
    block, lane = divide(index, gl.minimum(work.section_lanes, work.lanes - first_lane))
    token = gl.where(section & 1 == 0, block, work.blocks - 1 - block) * TOKENS
    batch, lane = divide(first_lane + lane, work.batch_lanes)

    view = dense_view(work.bounds, batch, work.Tq, work.Tk)
    bottom = first_key(view, token)
    span = key_stop(view, gl.minimum(token + TOKENS, work.Tq) - 1) - bottom
    steps = (gl.maximum(span, 1) + KEYS - 1) // KEYS
    # No step reaches past the view's end, where there may be NaN.
    return Tile(batch, lane, token, view, gl.minimum(bottom + steps * KEYS, view.end), steps)


@gluon.jit
def load(
    sources: gl.tuple, rings: gl.tuple, work: Work, group: gl.tensor, GROUPS: gl.constexpr
) -> None:
    Q, K, V = sources
    q_ring, k_ring, v_ring = rings
    TOKENS: gl.constexpr = Q.block_shape[1]
    PACK: gl.constexpr = Q.block_shape[2]
    KEYS: gl.constexpr = K.block_shape[3]
    step = 0
    for wave in range(count_waves(work)):
        tile = find_tile(work, wave, GROUPS * TOKENS, KEYS)
        batch, head, start = tile.batch, tile.lane * PACK, tile.view.start
        kv_head, _ = divide(head, group)
        row = tile.top - KEYS - start
        fill(k_ring, step, K, [batch, kv_head, start, row, 0])
        for i in gl.static_range(GROUPS):
            fill(q_ring, wave * GROUPS + i, Q, [batch, tile.token + i * TOKENS, head, 0])
        for _i in range(1, tile.steps):
            fill(k_ring, step + 1, K, [batch, kv_head, start, row - KEYS, 0])
            fill(v_ring, step, V, [batch, kv_head, start, row, 0])
            row -= KEYS
            step += 1
        fill(v_ring, step, V, [batch, kv_head, start, row, 0])
        step += 1


@gluon.jit
def matrix(ring: Ring, step: gl.tensor) -> gl.shared_memory_descriptor:
    tile = acquire(ring, step)
    return tile.reshape([tile.shape[3], tile.shape[4]])


@gluon.jit
def hide(
    scores: gl.tensor, key: gl.tensor, view: View, token: gl.tensor, PACK: gl.constexpr
) -> gl.tensor:
    """Mask the scores of the keys from `key` on, for rows from `token` on."""
    KEYS: gl.constexpr = scores.shape[1]
    LAYOUT: gl.constexpr = scores.type.layout
    tokens = token + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None] // PACK
    columns = gl.arange(0, KEYS, gl.SliceLayout(0, LAYOUT))[None, :]
    # Only bits 1 and 2 of a column differ between threads. With those moved to the other side,
    # each score is compared with a constant.
    fixed, origin = columns & ~6, key + (columns & 6)
    if key < first_key(view, token + ROWS // PACK - 1):
        scores = gl.where(fixed >= first_key(view, tokens) - origin, scores, -float("inf"))
    if key + KEYS > key_stop(view, token):
        scores = gl.where(fixed < key_stop(view, tokens) - origin, scores, -float("inf"))
    return scores


@gluon.jit
def partial_sums(weights: gl.tensor) -> gl.tensor:
    """Sum each row down to 8 columns, which takes no exchange between threads."""
    sums = gl.sum(weights.reshape([ROWS, weights.shape[1] // 8, 8]), 1)
    return gl.convert_layout(sums, mma_layout(8), assert_trivial=True)


@gluon.jit
def pack_pairs(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round x to 16 bits, a pair to a register, to carry it around a loop.

    LLVM would carry a 16-bit tensor as halves, and spend an instruction on joining each pair.
    """
    KIND: gl.constexpr = "bf16x2" if dtype == gl.bfloat16 else "f16x2"
    PTX: gl.constexpr = "cvt.rn." + KIND + ".f32 $0, $3, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(PTX, "=r,=r,r,r", [x], gl.int32, is_pure=True, pack=2)


@gluon.jit
def as_operand(pairs: gl.tensor, dtype: gl.constexpr, acc: gl.tensor) -> gl.tensor:
    """What `pack_pairs` made, as the left side of a product into `acc`. No data moves."""
    bits = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], gl.int16, False, 2)
    LEFT: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    return gl.convert_layout(bits.to(dtype, bitcast=True), LEFT, assert_trivial=True)


@gluon.jit
def per_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def attend(
    ME: gl.constexpr,
    results: gl.tuple,
    rings: gl.tuple,
    work: Work,
    logits: gl.tuple,
    GROUPS: gl.constexpr,
    TAKE_TURNS: gl.constexpr,
) -> None:
    Out, Lse = results
    q_ring, k_ring, v_ring = rings
    Sinks, squeeze, gain = logits
    TOKENS: gl.constexpr = Out.block_shape[1]
    PACK: gl.constexpr = Out.block_shape[2]
    DV: gl.constexpr = Out.block_shape[3]
    KEYS: gl.constexpr = k_ring.tiles.shape[4]
    D: gl.constexpr = k_ring.tiles.shape[5]
    SPARE_Q: gl.constexpr = q_ring.tiles.shape[0] > GROUPS
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(KEYS))
    rows = gl.arange(0, ROWS, BY_ROW)
    unused = gl.zeros([ROWS, KEYS], gl.float32, mma_layout(KEYS))

    if TAKE_TURNS and ME == GROUPS - 1:
        give_turn(0)
    step = 0
    for wave in range(count_waves(work)):
        tile = find_tile(work, wave, GROUPS * TOKENS, KEYS)
        token, key = tile.token + ME * TOKENS, tile.top - KEYS
        heads = tile.lane * PACK + rows % PACK
        sink = -float("inf") if Sinks is None else gl.load(Sinks + heads).to(gl.float32)
        q_slot = acquire(q_ring, wave * GROUPS + ME)
        q = q_slot.reshape([ROWS, D])

        k = matrix(k_ring, step).permute((1, 0))
        qk = hopper.warpgroup_mma(q, k, unused, use_acc=False, is_async=True)
        if SPARE_Q:
            if wave > 0:
                tma.store_wait(0)
                release(q_ring, (wave - 1) * GROUPS + ME)
        scores = hopper.warpgroup_mma_wait(0, deps=(qk,))
        release(k_ring, step)
        if squeeze is not None:
            scores = tanh(scores * squeeze, False)
        scores = hide(scores, key, tile.view, token, PACK)
        peak = gl.maximum(gl.max(scores, 1) * gain, LOWEST)
        weights = gl.exp2(scores * gain - peak[:, None])
        total, pairs = partial_sums(weights), pack_pairs(weights, Out.dtype)
        acc = gl.zeros([ROWS, DV], gl.float32, mma_layout(DV))

        for _i in range(1, tile.steps):
            # This step's QK and the last one's PV are both in flight; softmax overlaps the PV.
            key -= KEYS
            p = as_operand(pairs, Out.dtype, acc)
            k = matrix(k_ring, step + 1).permute((1, 0))
            if TAKE_TURNS:  # so that one warpgroup's products overlap the others' softmax
                await_turn(ME)
            qk = hopper.warpgroup_mma(q, k, unused, use_acc=False, is_async=True)
            pv = hopper.warpgroup_mma(p, matrix(v_ring, step), acc, is_async=True)
            if TAKE_TURNS:
                give_turn((ME + 1) % GROUPS)
            scores = hopper.warpgroup_mma_wait(1, deps=(qk,))
            release(k_ring, step + 1)
            if squeeze is not None:
                scores = tanh(scores * squeeze, False)
            scores = hide(scores, key, tile.view, token, PACK)
            new_peak = gl.maximum(gl.max(scores, 1) * gain, peak)
            weights = gl.exp2(scores * gain - new_peak[:, None])
            decay = gl.exp2(peak - new_peak)
            peak = new_peak
            total = total * per_row(decay, total) + partial_sums(weights)
            # This passes at once, but its loop keeps ptxas from waiting for PV before the softmax.
            acquire(v_ring, step)
            acc, p = hopper.warpgroup_mma_wait(0, deps=(pv, p))  # p's registers are read till here
            release(v_ring, step)
            acc *= per_row(decay, acc)
            pairs = pack_pairs(weights, Out.dtype)
            step += 1

        p = as_operand(pairs, Out.dtype, acc)
        pv = hopper.warpgroup_mma(p, matrix(v_ring, step), acc, is_async=True)
        factor, lse = finish(peak * LN2, gl.convert_layout(gl.sum(total, 1), BY_ROW), sink)
        acc, p = hopper.warpgroup_mma_wait(0, deps=(pv, p))
        release(v_ring, step)
        step += 1

        # The queries' slot stages the output.
        staged = q_slot if DV == D else q_slot.slice(0, DV, dim=3)
        staged.store((acc * per_row(factor, acc)).to(Out.dtype).reshape(Out.block_shape))
        hopper.fence_async_shared()
        sync_partition()
        tma_store(Out, [tile.batch, token, tile.lane * PACK, 0], staged)
        lse_row = (tile.batch * work.batch_lanes * PACK + heads).to(gl.int64)
        tokens = token + rows // PACK
        gl.store(Lse + lse_row * work.Tq + tokens, lse, tokens < work.Tq)
        if not SPARE_Q:
            tma.store_wait(0)
            release(q_ring, wave * GROUPS + ME)
    if TAKE_TURNS and ME == 0:
        await_turn(0)  # leave no barrier half way
    tma.store_wait(0)


@gluon.jit(
    do_not_specialize=[
        *("kv_start", "kv_end", "q_offset", "left", "right", "Tq", "Tk"),
        *("blocks", "lanes", "batch_lanes", "section_lanes", "group"),
    ]
)
def hopper_forward_kernel(
    Q: tma.tensor_descriptor,
    K: tma.tensor_descriptor,
    V: tma.tensor_descriptor,
    Out: tma.tensor_descriptor,
    Lse: gl.tensor,
    Sinks: gl.tensor,
    squeeze: gl.tensor,
    gain: gl.tensor,
    kv_start: gl.tensor,
    kv_end: gl.tensor,
    q_offset: gl.tensor,
    left: gl.int64,
    right: gl.int64,
    Tq: gl.tensor,
    Tk: gl.tensor,
    blocks: gl.tensor,
    lanes: gl.tensor,
    batch_lanes: gl.tensor,
    section_lanes: gl.tensor,
    group: gl.tensor,
    GROUPS: gl.constexpr,
    STAGES: gl.constexpr,
    Q_STAGES: gl.constexpr,
    TAKE_TURNS: gl.constexpr,
) -> None:
    bounds = kv_start, kv_end, q_offset, left, right
    work = Work(bounds, Tq, Tk, blocks, lanes, batch_lanes, section_lanes)
    rings = (
        make_ring(Q, Q_STAGES * GROUPS, 1),
        make_ring(K, STAGES, GROUPS),
        make_ring(V, STAGES, GROUPS),
    )
    results, logits = (Out, Lse), (Sinks, squeeze, gain)
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (attend, (0, results, rings, work, logits, GROUPS, TAKE_TURNS)),
                (attend, (1, results, rings, work, logits, GROUPS, TAKE_TURNS)),
                (load, ((Q, K, V), rings, work, group, GROUPS)),
            ],
            [4, 1],
            [232, 40],
        )
    elif GROUPS == 3:
        gl.warp_specialize(
            [
                (attend, (0, results, rings, work, logits, GROUPS, TAKE_TURNS)),
                (attend, (1, results, rings, work, logits, GROUPS, TAKE_TURNS)),
                (attend, (2, results, rings, work, logits, GROUPS, TAKE_TURNS)),
                (load, ((Q, K, V), rings, work, group, GROUPS)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
    else:
        gl.warp_specialize(
            [
                (attend, (0, results, rings, work, logits, GROUPS, TAKE_TURNS)),
                (attend, (1, results, rings, work, logits, GROUPS, TAKE_TURNS)),
                (attend, (2, results, rings, work, logits, GROUPS, TAKE_TURNS)),
                (attend, (3, results, rings, work, logits, GROUPS, TAKE_TURNS)),
                (load, ((Q, K, V), rings, work, group, GROUPS)),
            ],
            [4, 4, 4, 1],
            [112, 112, 112, 32],
        )


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    rule: Rule,
    out: Tensor,
    lse: Tensor,
    tiles: HopperTiles,
) -> None:
    (B, Tq, Hq, _), (_, Tk, Hkv, _) = q.shape, k.shape
    tokens = ROWS.value // tiles.pack
    blocks, batch_lanes = cdiv(Tq, tiles.warpgroups * tokens), Hq // tiles.pack
    lanes = B * batch_lanes
    launch(
        hopper_forward_kernel,
        (min(blocks * lanes, tiles.programs),),
        describe(q, (1, tokens, tiles.pack, tiles.dim)),
        _from_any_start(k, tiles.keys, tiles.dim),
        _from_any_start(v, tiles.keys, tiles.v_dim),
        describe(out, (1, tokens, tiles.pack, tiles.v_dim)),
        lse,
        sinks,
        rule.scale / rule.softcap if rule.softcap else None,
        (rule.softcap or rule.scale) * LOG2E.value,
        *rule[:5],
        Tq,
        Tk,
        blocks,
        lanes,
        batch_lanes,
        min(tiles.section_heads * batch_lanes // Hkv, lanes),
        Hq // Hkv,
        tiles.warpgroups,
        tiles.stages,
        tiles.q_stages,
        tiles.take_turns,
        num_warps=4,
        maxnreg=512 // (tiles.warpgroups + 1) // 8 * 8,
    )


def _from_any_start(x: Tensor, keys: int, dim: int) -> object:
    """Address keys as (batch, head, start, key − start, dim).

    TMA gives zeros for a negative coordinate, so nothing before `start` is ever read.
    """
    (B, T, H, D), (batch, token, head, _) = x.shape, x.stride()
    return describe(x, (1, 1, 1, keys, dim), (B, H, T, T, D), (batch, head, token, token, 1))
