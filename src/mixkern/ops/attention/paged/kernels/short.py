"""One query for each of a few sequences, in one launch.

A KV head's keys are split among programs, and whichever of them finishes last merges their
results. Such a call is over in microseconds, so what counts is how many loads wait for each other.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import Strided, strided
from mixkern._device.arithmetic import LN2, LOG2E, dot, narrow
from mixkern._device.counters import arrives_last, claim
from mixkern._device.plans import allocate, launch
from mixkern._device.softmax import LOWEST, finish, tanh
from mixkern.ops.attention.inputs import Rule
from mixkern.ops.attention.paged.inputs import Cache
from mixkern.ops.attention.paged.kernels.configs import FEW_ROWS, ShortTiles
from mixkern.ops.attention.paged.kernels.operands import as_float16, as_operand, load_rows, page_ids
from mixkern.ops.attention.paged.kernels.stored import Stored, scale_of, stored

ROWS = tl.constexpr(FEW_ROWS)


@triton.jit
def _merge(
    Parts: tl.tensor, parts: tl.tensor, sink: tl.tensor, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows' outputs and lses. Other programs wrote the parts, so the loads skip L1."""
    GROUP: tl.constexpr = TILES.group
    DV: tl.constexpr = TILES.v_dim
    SPLITS: tl.constexpr = TILES.splits
    rows = tl.arange(0, GROUP)[:, None]
    loaded: tl.tuple = ()
    peak = tl.full([GROUP, 1], LOWEST, tl.float32)
    for split in tl.static_range(SPLITS):  # unrolled, the sums need no exchange between threads
        at = split * GROUP + rows
        Peaks, real = Parts + SPLITS * GROUP * DV + at, at < parts * GROUP
        its_peak = tl.load(Peaks, real, LOWEST, cache_modifier=".cg")
        its_total = tl.load(Peaks + SPLITS * GROUP, real, 0.0, cache_modifier=".cg")
        its_sums = tl.load(Parts + at * DV + tl.arange(0, DV), real, 0.0, cache_modifier=".cg")
        loaded += ((its_peak, its_total, its_sums),)
        peak = tl.maximum(peak, its_peak)
    total, sums = tl.zeros([GROUP, 1], tl.float32), tl.zeros([GROUP, DV], tl.float32)
    for split in tl.static_range(SPLITS):
        weight = tl.exp2(loaded[split][0] - peak)
        total += loaded[split][1] * weight
        sums += loaded[split][2] * weight
    factor, lse = finish(peak * LN2, total, sink)
    return sums * factor, lse


@triton.jit(do_not_specialize=["left", "table_stride", "pages", "capacity"])
def short_kernel(
    Out: tl.tensor,
    Lse: tl.tensor,
    Parts: tl.tensor,
    Counters: tl.tensor,
    Sinks: tl.tensor,
    Table: tl.tensor,
    Lengths: tl.tensor,
    Q: Strided,
    K: Stored,
    V: Stored,
    gain: tl.tensor,
    softcap: tl.tensor,
    left: tl.int64,
    table_stride: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    PAGE: tl.constexpr,
    HKV: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    SPLITS: tl.constexpr = TILES.splits
    KEYS: tl.constexpr = TILES.keys
    HEIGHT: tl.constexpr = TILES.group
    PADDED_DV: tl.constexpr = TILES.v_dim
    unit, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence, head, rows = unit // HKV, unit % HKV, tl.arange(0, ROWS)
    top = tl.minimum(tl.maximum(tl.load(Lengths + sequence), 0), capacity).to(tl.int32)
    count = tl.load(Counters + unit)
    Queries = Q.pointer + sequence * Q.strides[0] + (head * GROUP + rows) * Q.strides[2]
    q = load_rows(Queries, Q.strides[3], rows < GROUP, D, TILES.dim)
    bottom = tl.maximum(top - 1 - left, 0).to(tl.int32)
    steps = tl.maximum(tl.cdiv(top - bottom, KEYS), 1)
    reach = tl.cdiv(steps, SPLITS)
    parts = tl.cdiv(steps, reach)
    if split >= parts:
        return
    bottom += split * reach * KEYS
    top = tl.minimum(top, bottom + reach * KEYS)
    Table += sequence * table_stride
    ahead = page_ids(Table, bottom + tl.arange(0, KEYS), top, PAGE)
    claim(Counters + unit, count)

    KHead, VHead = K.pointer + head * K.strides[2], V.pointer + head * V.strides[2]
    gain *= scale_of(K.scale, head)
    if q.dtype == tl.bfloat16 and KHead.dtype.element_ty.primitive_bitwidth == 8:
        q, size = as_float16(q)
        gain *= size
    peak, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, PADDED_DV], tl.float32)
    for start in range(bottom, top, KEYS):
        keys = start + tl.arange(0, KEYS)
        page, slots = ahead.to(tl.int64), (keys.to(tl.uint32) % PAGE).to(tl.int64)
        present = (ahead >= 0) & (ahead < pages)
        ahead = page_ids(Table, keys + KEYS, top, PAGE)
        Keys = KHead + page * K.strides[0] + slots * K.strides[1]
        Values = VHead + page * V.strides[0] + slots * V.strides[1]
        k = as_operand(load_rows(Keys, K.strides[3], present, D, TILES.dim), q.dtype)
        v = as_operand(load_rows(Values, V.strides[3], present, DV, PADDED_DV), q.dtype)
        logits = dot(q, k.T) * gain  # in base 2
        if softcap is not None:
            logits = tanh(logits, False) * (softcap * LOG2E)
        logits = tl.where(keys[None, :] < top, logits, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
        acc = dot(narrow(weights, q.dtype), v, acc * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)

    members = tl.arange(0, HEIGHT)[:, None]
    real, sink = members < GROUP, tl.full([HEIGHT, 1], -float("inf"), tl.float32)
    if Sinks is not None:
        sink = tl.load(Sinks + head * GROUP + members, real, 0.0).to(tl.float32)
    Parts += unit * (SPLITS * HEIGHT * (PADDED_DV + 4))
    at, kept, columns = split * HEIGHT + rows, rows < HEIGHT, tl.arange(0, PADDED_DV)[None, :]
    tl.store(Parts + at[:, None] * PADDED_DV + columns, acc, kept[:, None])
    tl.store(Parts + SPLITS * HEIGHT * PADDED_DV + at, peak, kept)
    tl.store(Parts + SPLITS * HEIGHT * (PADDED_DV + 1) + at, total, kept)
    tl.debug_barrier()
    if arrives_last(Counters + unit, parts):
        out, lse = _merge(Parts, parts, sink, TILES)
        out = narrow(out * scale_of(V.scale, head), Out.dtype.element_ty)
        tl.store(Out + (unit * GROUP + members) * DV + columns, out, real & (columns < DV))
        tl.store(Lse + unit * GROUP + members, lse, real)


def attend(
    q: Tensor,
    cache: Cache,
    sinks: Tensor | None,
    rule: Rule,
    out: Tensor,
    lse: Tensor,
    tiles: ShortTiles,
) -> None:
    """Fill `out` and `lse`, for q of (B, 1, Hq, D)."""
    k, v, table, _, k_scale, v_scale = cache
    (B, _, Hq, D), (pages, page_size, Hkv, Dv) = q.shape, v.shape
    assert table is not None
    parts = allocate(lse, B * Hkv, tiles.splits, tiles.group, tiles.v_dim + 4)
    launch(
        short_kernel,
        (B * Hkv, tiles.splits),
        *(out, lse, parts, allocate(lse, B * Hkv, dtype=torch.int64), sinks, table, rule.kv_end),
        *(strided(q), stored(k, k_scale), stored(v, v_scale)),
        rule.scale / rule.softcap if rule.softcap else rule.scale * LOG2E.value,
        rule.softcap or None,
        *(rule.left, table.stride(0), pages, table.shape[1] * page_size),
        *(page_size, Hkv, Hq // Hkv, D, Dv, tiles),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
