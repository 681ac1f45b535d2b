"""Attention over a cache, paged or dense, with long sequences' keys split among programs.

Rows are packed as in the forward kernel: row r is token r // GROUP of the group's head r % GROUP.
KV heads vary fastest over the grid, so that the programs which read one page run together.
In a program that takes several of them, every tile has one more axis in front.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import LN2, LOG2E, dot, narrow
from mixkern._device.codes import as_bits, as_float, decode_fp8
from mixkern._device.gpu import cdiv, gpu_of, power_of_2
from mixkern._device.plans import allocate, launch, planned
from mixkern._device.softmax import LOWEST, finish, tanh
from mixkern._versions.triton import INTERPRETED
from mixkern.ops.attention.inputs import Rule
from mixkern.ops.attention.kernels.masks import first_key, key_stop
from mixkern.ops.attention.paged.inputs import Cache
from mixkern.ops.attention.paged.kernels import configs
from mixkern.ops.attention.paged.kernels.jobs import Job, find_job, read_sequence
from mixkern.ops.attention.paged.kernels.merge import (
    NOTE,
    ROW_LANES,
    carve,
    merge_kernel,
    workspace_floats,
)


@triton.jit
def scale_of(scale: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A cache's scale is a number, or a pointer and its stride."""
    if len(scale) == 2:
        return tl.load(scale[0] + head * scale[1]).to(tl.float32)
    else:
        return scale[0]


@triton.jit
def _column(x: tl.tensor) -> tl.tensor:
    return tl.expand_dims(x, -1)


@triton.jit
def _load_rows(
    Rows: tl.tensor, stride: tl.tensor, present: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, PADDED)
    at = _column(Rows) + columns.to(tl.int64) * stride
    return tl.load(at, _column(present) & (columns < SIZE), 0.0)


@triton.jit
def _as_operand(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if stored.dtype == dtype:
        return stored
    elif stored.dtype == tl.uint8:  # FP8, on a GPU that has no such type
        return narrow(decode_fp8(stored, "e4m3"), dtype)
    elif stored.dtype.is_fp8():
        return stored.to(dtype)
    else:
        return narrow(stored.to(tl.float32), dtype)


@triton.jit
def _as_float16(q: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row over a power of two that brings it into float16's range, and those powers."""
    wide = q.to(tl.float32)
    exponent = as_bits(tl.max(tl.abs(wide), -1, keep_dims=True)) >> 23 & 255
    power = tl.maximum(exponent - 14, 1)
    return (wide * as_float(254 - power << 23)).to(tl.float16), as_float(power << 23)


@triton.jit
def _page_ids(Table: tl.tensor, keys: tl.tensor, stop: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    return tl.load(Table + keys.to(tl.uint32) // PAGE, keys < stop, -1)


@triton.jit(
    do_not_specialize=[
        *("kv_start", "kv_end", "q_offset", "left", "right"),
        *("table_stride", "pages", "parts", "B", "Tq", "Tk", "Hkv"),
    ]
)
def decode_kernel(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    Sinks: tl.tensor,
    Table: tl.tensor,
    Offsets: tl.tensor,
    Space: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    k_scale: tl.tuple,
    v_scale: tl.tuple,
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
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED_D: tl.constexpr,
    PADDED_DV: tl.constexpr,
) -> None:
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
    Q += batch * q_strides[0] + tokens * q_strides[1] + heads * q_strides[2]
    q = _load_rows(Q, q_strides[3], real, D, PADDED_D)
    K += head * k_strides[2]
    V += head * v_strides[2]
    gain *= scale_of(k_scale, head if HEADS == 1 else _column(head))
    if q.dtype == tl.bfloat16 and K.dtype.element_ty.primitive_bitwidth == 8:
        q, size = _as_float16(q)  # FP8 becomes float16 in a quarter of the instructions
        gain *= size
    firsts, stops = first_key(view, queries), tl.minimum(key_stop(view, queries), top)
    all_from, all_to = first_key(view, last), tl.minimum(key_stop(view, first), top)

    peak, total = tl.full(heads.shape, LOWEST, tl.float32), tl.zeros(heads.shape, tl.float32)
    acc = _column(total) + tl.zeros([PADDED_DV], tl.float32)
    if Table is not None:
        Table += sequence * table_stride
        ahead = _page_ids(Table, bottom + tl.arange(0, KEYS), top, PAGE)
    for start in range(bottom, top, KEYS):
        keys = start + tl.arange(0, KEYS)
        if Table is None:
            page, slots, present = sequence, keys.to(tl.int64), keys < top
        else:
            # Read a step early, the ids leave all of the pipeline's stages to the keys and values.
            page, slots = ahead.to(tl.int64), (keys.to(tl.uint32) % PAGE).to(tl.int64)
            present = (ahead >= 0) & (ahead < pages)
            ahead = _page_ids(Table, keys + KEYS, top, PAGE)
        Keys = K + page * k_strides[0] + slots * k_strides[1]
        Values = V + page * v_strides[0] + slots * v_strides[1]
        k = _as_operand(_load_rows(Keys, k_strides[3], present, D, PADDED_D), q.dtype)
        logits = dot(q, k.T if HEADS == 1 else k.permute(0, 2, 1)) * gain  # in base 2
        if softcap is not None:
            logits = tanh(logits, q.dtype == tl.float32) * (softcap * LOG2E)
        if ROWS <= 16 or (start < all_from) | (start + KEYS > all_to):
            visible = (keys[None, :] >= firsts[:, None]) & (keys[None, :] < stops[:, None])
            logits = tl.where(visible, logits, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, -1))
        weights, decay = tl.exp2(logits - _column(new_peak)), tl.exp2(peak - new_peak)
        v = _as_operand(_load_rows(Values, v_strides[3], present, DV, PADDED_DV), q.dtype)
        acc = dot(narrow(weights, q.dtype), v, acc * _column(decay))
        peak, total = new_peak, total * decay + tl.sum(weights, -1)

    sink = tl.full(heads.shape, -float("inf"), tl.float32)
    if Sinks is not None:
        sink = tl.where(job.splits == 1, tl.load(Sinks + heads).to(tl.float32), sink)
    factor, lse = finish(peak * LN2, total, sink)
    acc *= _column(factor * scale_of(v_scale, head))
    columns, Hq = tl.arange(0, PADDED_DV), Hkv * GROUP
    if job.splits == 1:
        tl.store(Lse + (batch * Hq + heads) * Tq + tokens, lse, real)
        Rows = Out + _column((batch * Tq + tokens) * Hq + heads) * DV
        tl.store(Rows + columns, narrow(acc, Out.dtype.element_ty), real[:, None] & (columns < DV))
    elif Space is not None:
        at = ((job.first_part + job.split) * Hkv + kv_head) * ROWS + rows
        tl.store(space.lses + at, lse, real)
        tl.store(space.outs + _column(at) * PADDED_DV + columns, acc, real[:, None])
        if (job.split == 0) & (lane == 0):
            note = job.first_part, job.splits, batch, first_token * GROUP + first_row, height
            for i in tl.static_range(NOTE):
                tl.store(space.notes + job.note * NOTE + i, note[i])


def addressable(pool: Tensor) -> Tensor:
    """An FP8 cache goes as bytes where Triton cannot convert that type."""
    if pool.dtype == torch.float8_e4m3fn and (INTERPRETED or not gpu_of(pool).fp8):
        return pool.view(torch.uint8)
    return pool


def _aligned(pool: Tensor) -> bool:
    """Whether Triton can tell that every row is whole 16-byte pieces."""
    *outer, inner = pool.stride()
    return inner == 1 and math.gcd(pool.data_ptr(), pool.shape[3], *outer) % 16 == 0


def scale_argument(scale: Tensor | float) -> tuple[Tensor, int] | tuple[float]:
    if isinstance(scale, Tensor):
        return scale, scale.stride(0) if scale.ndim else 0
    return (scale,)


@planned
def decode(
    q: Tensor, cache: Cache, sinks: Tensor | None, rule: Rule, out: Tensor, lse: Tensor
) -> None:
    """Fill `out` and `lse`. Packed queries come as a batch of one."""
    k, v, table, offsets, k_scale, v_scale = cache
    (B, Tq, Hq, D), (pages, Tk, Hkv, Dv) = q.shape, v.shape
    gpu, group, page_size = gpu_of(q), Hq // Hkv, None
    if table is not None:
        B, page_size, Tk = table.shape[0], Tk, table.shape[1] * Tk
    k, v = addressable(k), addressable(v)

    # In a packed call, one sequence may have all the tokens that are left once each has one.
    rows = group * (Tq if offsets is None else max(Tq - B + 1, 1))
    direct = k.dtype == q.dtype and _aligned(k) and _aligned(v)
    element_bytes = max(q.element_size(), k.element_size())
    tiles = configs.tiles(configs.Problem(rows, Hkv, max(D, Dv), element_bytes, direct), gpu)
    if offsets is None:
        tile_count = B * cdiv(rows, tiles.rows)
    else:  # each sequence, and the padding, may end in a short tile
        tile_count = Tq * group // tiles.rows + min(B + 1, Tq)
    parts = configs.parts(tiles, Hkv, min(Tk, rule.left + rule.right + 1), gpu)
    if offsets is None and configs.ample(tiles, tile_count, Hkv, gpu):
        parts = 0
    v_dim, space = power_of_2(Dv, 16), None
    if parts:
        space = allocate(lse, workspace_floats(parts, Hkv, tiles.rows, v_dim))

    launch(
        decode_kernel,
        ((tile_count + parts) * Hkv // tiles.heads,),
        q,
        k,
        v,
        out,
        lse,
        sinks,
        table,
        offsets,
        space,
        q.stride(),
        k.stride(),
        v.stride(),
        scale_argument(k_scale),
        scale_argument(v_scale),
        rule.scale / rule.softcap if rule.softcap else rule.scale * LOG2E.value,
        rule.softcap or None,
        *rule[:5],
        0 if table is None else table.stride(0),
        pages,
        parts or None,
        B,
        Tq,
        Tk,
        Hkv,
        page_size,
        group,
        D,
        Dv,
        tiles.heads,
        tiles.rows,
        tiles.keys,
        power_of_2(D, 16),
        v_dim,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=tiles.registers,
    )
    if parts:
        block, warps = configs.merge_tiles(parts // B, v_dim)
        launch(
            merge_kernel,
            (min(tile_count, parts // 2) * Hkv, ROW_LANES.value),
            space,
            out,
            lse,
            sinks,
            parts,
            Tq,
            Hkv,
            group,
            Dv,
            tiles.rows,
            v_dim,
            block,
            num_warps=warps,
        )
