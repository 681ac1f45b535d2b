"""Attention over a cache, paged or dense, with long sequences' keys split among programs.

Rows are packed as in the forward kernel: row r is token r // GROUP of the group's head r % GROUP.
KV heads vary fastest over the grid, so that the programs which read one page run together.
In a program that takes several of them, every tile has one more axis in front.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import Strided, strided
from mixkern._device.arithmetic import LN2, LOG2E, dot, narrow
from mixkern._device.gpu import gpu_of
from mixkern._device.plans import allocate, launch, planned
from mixkern._device.softmax import LOWEST, finish, tanh
from mixkern.ops.attention.inputs import Rule
from mixkern.ops.attention.kernels.forward import row_starts
from mixkern.ops.attention.kernels.masks import first_key, key_stop
from mixkern.ops.attention.paged.inputs import Cache
from mixkern.ops.attention.paged.kernels import configs, hopper_step, short
from mixkern.ops.attention.paged.kernels.jobs import Job, find_job, read_sequence
from mixkern.ops.attention.paged.kernels.merge import (
    NOTE,
    ROW_LANES,
    carve,
    merge_kernel,
    workspace_floats,
)
from mixkern.ops.attention.paged.kernels.operands import (
    as_float16,
    as_operand,
    column,
    load_rows,
    page_ids,
)
from mixkern.ops.attention.paged.kernels.stored import Stored, scale_of, stored


@triton.jit(
    do_not_specialize=[
        *("kv_start", "kv_end", "q_offset", "left", "right"),
        *("table_stride", "pages", "parts", "B", "Tq", "Tk", "Hkv"),
    ]
)
def decode_kernel(
    Q: Strided,
    K: Stored,
    V: Stored,
    results: tl.tuple,
    Sinks: tl.tensor,
    Table: tl.tensor,
    Offsets: tl.tensor,
    gain: tl.tensor,
    softcap: tl.tensor,
    kv_start: tl.tensor,
    kv_end: tl.tensor,
    q_offset: tl.tensor,
    left: tl.int64,
    right: tl.int64,
    table_stride: tl.tensor,
    pages: tl.tensor,
    parts: tl.tensor,
    B: tl.tensor,
    Tq: tl.tensor,
    Tk: tl.tensor,
    Hkv: tl.tensor,
    PAGE: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = TILES.heads
    ROWS: tl.constexpr = TILES.rows
    KEYS: tl.constexpr = TILES.keys
    PADDED_D: tl.constexpr = TILES.dim
    PADDED_DV: tl.constexpr = TILES.v_dim
    Out, Lse, Space = results  # Space is for partial results, if keys are split
    number, lane = tl.program_id(0) // (Hkv // HEADS), tl.program_id(0) % (Hkv // HEADS)
    kv_head = lane if HEADS == 1 else lane * HEADS + tl.arange(0, HEADS)[:, None]
    call = Offsets, (kv_start, kv_end, q_offset, left, right), B, Tq, Tk
    if Space is None and Offsets is None:
        tiles = tl.cdiv(Tq * GROUP, ROWS)
        job = Job(number // tiles, number % tiles, 0, 1, 0, 0)
    else:
        job = find_job(call, number, parts, GROUP, ROWS)
    if Space is not None:
        space = carve(Space, parts, Hkv, ROWS, PADDED_DV)
        if tl.program_id(0) == tl.num_programs(0) - 1:  # the grid ends past the last job
            tl.store(space.count, job.note)
    first_token, count, view = read_sequence(call, job.sequence)
    if count == 0:
        return

    first_row = (tl.cdiv(count * GROUP, ROWS) - 1 - job.tile) * ROWS
    height = tl.minimum(count * GROUP - first_row, ROWS)
    first, last = first_row // GROUP, (first_row + height - 1) // GROUP
    bottom, top = first_key(view, first), key_stop(view, last)
    reach = tl.cdiv(tl.cdiv(tl.maximum(top - bottom, 0), KEYS), job.splits) * KEYS
    bottom += job.split * reach
    top = tl.minimum(top, bottom + reach)

    rows = tl.arange(0, ROWS)
    real, queries = rows < height, (first_row + rows) // GROUP
    sequence, head = job.sequence.to(tl.int64), kv_head.to(tl.int64)
    batch = sequence if Offsets is None else 0
    tokens, heads = (first_token + queries).to(tl.int64), head * GROUP + (first_row + rows) % GROUP
    q = load_rows(row_starts(Q, batch, tokens, heads), Q.strides[3], real, D, PADDED_D)
    KHead, VHead = K.pointer + head * K.strides[2], V.pointer + head * V.strides[2]
    gain *= scale_of(K.scale, head if HEADS == 1 else column(head))
    if q.dtype == tl.bfloat16 and KHead.dtype.element_ty.primitive_bitwidth == 8:
        q, size = as_float16(q)  # FP8 becomes float16 in a quarter of the instructions
        gain *= size
    firsts, stops = first_key(view, queries), tl.minimum(key_stop(view, queries), top)
    all_from, all_to = first_key(view, last), tl.minimum(key_stop(view, first), top)

    peak, total = tl.full(heads.shape, LOWEST, tl.float32), tl.zeros(heads.shape, tl.float32)
    acc = column(total) + tl.zeros([PADDED_DV], tl.float32)
    if Table is not None:
        Table += sequence * table_stride
        ahead = page_ids(Table, bottom + tl.arange(0, KEYS), top, PAGE)
    for start in range(bottom, top, KEYS):
        keys = start + tl.arange(0, KEYS)
        if Table is None:
            page, slots, present = sequence, keys.to(tl.int64), keys < top
        else:
            # Read a step early, the ids leave all of the pipeline's stages to the keys and values.
            page, slots = ahead.to(tl.int64), (keys.to(tl.uint32) % PAGE).to(tl.int64)
            present = (ahead >= 0) & (ahead < pages)
            ahead = page_ids(Table, keys + KEYS, top, PAGE)
        Keys = KHead + page * K.strides[0] + slots * K.strides[1]
        Values = VHead + page * V.strides[0] + slots * V.strides[1]
        k = as_operand(load_rows(Keys, K.strides[3], present, D, PADDED_D), q.dtype)
        logits = dot(q, k.T if HEADS == 1 else k.permute(0, 2, 1)) * gain  # in base 2
        if softcap is not None:
            logits = tanh(logits, q.dtype == tl.float32) * (softcap * LOG2E)
        if ROWS <= 16 or (start < all_from) | (start + KEYS > all_to):
            visible = (keys[None, :] >= firsts[:, None]) & (keys[None, :] < stops[:, None])
            logits = tl.where(visible, logits, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, -1))
        weights, decay = tl.exp2(logits - column(new_peak)), tl.exp2(peak - new_peak)
        v = as_operand(load_rows(Values, V.strides[3], present, DV, PADDED_DV), q.dtype)
        acc = dot(narrow(weights, q.dtype), v, acc * column(decay))
        peak, total = new_peak, total * decay + tl.sum(weights, -1)

    sink = tl.full(heads.shape, -float("inf"), tl.float32)
    if Sinks is not None:
        sink = tl.where(job.splits == 1, tl.load(Sinks + heads).to(tl.float32), sink)
    factor, lse = finish(peak * LN2, total, sink)
    acc *= column(factor * scale_of(V.scale, head))
    columns, Hq = tl.arange(0, PADDED_DV), Hkv * GROUP
    if job.splits == 1:
        tl.store(Lse + (batch * Hq + heads) * Tq + tokens, lse, real)
        Rows = Out + column((batch * Tq + tokens) * Hq + heads) * DV
        tl.store(Rows + columns, narrow(acc, Out.dtype.element_ty), real[:, None] & (columns < DV))
    elif Space is not None:
        at = ((job.first_part + job.split) * Hkv + kv_head) * ROWS + rows
        tl.store(space.lses + at, lse, real)
        tl.store(space.outs + column(at) * PADDED_DV + columns, acc, real[:, None])
        if (job.split == 0) & (lane == 0):
            note = job.first_part, job.splits, batch, first_token * GROUP + first_row, height
            for i in tl.static_range(NOTE):
                tl.store(space.notes + job.note * NOTE + i, note[i])


def _aligned(pool: Tensor) -> bool:
    """Whether Triton can tell that every row is whole 16-byte pieces."""
    *outer, inner = pool.stride()
    return inner == 1 and math.gcd(pool.data_ptr(), pool.shape[3], *outer) % 16 == 0


def attend(
    q: Tensor, cache: Cache, sinks: Tensor | None, rule: Rule, out: Tensor, lse: Tensor
) -> None:
    """Fill `out` and `lse`. Packed queries come as a batch of one."""
    k, v, table, offsets, k_scale, v_scale = cache
    (B, Tq, Hq, D), (pages, Tk, Hkv, Dv) = q.shape, v.shape
    group, page_size = Hq // Hkv, None
    if table is not None:
        B, page_size, Tk = table.shape[0], Tk, table.shape[1] * Tk
    problem = configs.Problem(
        *(B, Tq, offsets is not None, min(Tk, rule.left + rule.right + 1), Hkv, group, D, Dv),
        max(q.element_size(), k.element_size()),
        k.dtype == q.dtype and _aligned(k) and _aligned(v),
        page_size or 0,
    )
    choice = configs.choose(problem, gpu_of(q))
    if isinstance(choice, configs.Step):
        hopper_step.attend(q, cache, sinks, rule, out, lse, choice)
        return
    if isinstance(choice, configs.ShortTiles):
        short.attend(q, cache, sinks, rule, out, lse, choice)
        return

    tiles, tile_count, parts, merge_block, merge_warps = choice
    space = allocate(lse, workspace_floats(parts, Hkv, tiles.rows, tiles.v_dim)) if parts else None
    launch(
        decode_kernel,
        ((tile_count + parts) * Hkv // tiles.heads,),
        *(strided(q), stored(k, k_scale), stored(v, v_scale), (out, lse, space)),
        *(sinks, table, offsets),
        rule.scale / rule.softcap if rule.softcap else rule.scale * LOG2E.value,
        rule.softcap or None,
        *rule[:5],
        0 if table is None else table.stride(0),
        *(pages, parts or None, B, Tq, Tk, Hkv, page_size, group, D, Dv, tiles),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=tiles.registers,
    )
    if parts:
        launch(
            merge_kernel,
            (min(tile_count, parts // 2) * Hkv, ROW_LANES.value),
            *(space, out, lse, sinks, parts, Tq, Hkv),
            *(group, Dv, tiles.rows, tiles.v_dim, merge_block),
            num_warps=merge_warps,
        )


# Dense attention calls `attend` inside its own plan, and would pay for a second look-up.
decode = planned(attend)
