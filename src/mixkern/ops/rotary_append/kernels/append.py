"""The norms, the rotation and the append. A program takes one token's q head, or k and v head."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import Strided, at, load, read, strided, write
from mixkern._device.arithmetic import narrow
from mixkern._device.codes import encode_fp8, widen
from mixkern._device.plans import allocate_like, launch, planned
from mixkern.ops.attention.paged.inputs import Cache
from mixkern.ops.attention.paged.kernels.stored import Stored, scale_of, stored
from mixkern.ops.rotary.inputs import Rotary
from mixkern.ops.rotary_append.kernels import configs


@triton.jit
def _turned(
    X: Strided,
    Gains: Strided,
    head: tl.tuple,
    angles: tl.tuple,
    eps: tl.tensor,
    offset: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    """Each channel reads its partner from memory again, so that no value changes threads."""
    columns, partners, turns, cos, signed_sin = angles
    x, other = read(X, head + (columns,), columns < D), read(X, head + (partners,), turns)
    if Gains is not None:
        gains, other_gains = read(Gains, (columns,), columns < D), read(Gains, (partners,), turns)
        scale = tl.rsqrt(tl.sum(x * x) * (1.0 / D) + eps)
        x, other = x * scale * (gains + offset), other * scale * (other_gains + offset)
    return tl.where(turns, x * cos + other * signed_sin, x)


@triton.jit
def _store(cache: Stored, slot: tl.tuple, x: tl.tensor, D: tl.constexpr) -> None:
    Slot = at(cache, slot + (tl.arange(0, x.shape[0]),))
    dtype: tl.constexpr = Slot.dtype.element_ty
    x = tl.div_rn(widen(x), scale_of(cache.scale, slot[2]))
    if dtype.primitive_bitwidth == 8:
        x = encode_fp8(x, "e4m3", False).to(dtype, bitcast=True)
    else:
        x = narrow(x, dtype)
    tl.store(Slot, x, tl.arange(0, x.shape[0]) < D)


@triton.jit(do_not_specialize=["table_stride", "pages", "page_size", "T", "capacity"])
def append_kernel(
    Table: tl.tensor,
    Lengths: tl.tensor,
    Q: Strided,
    K: Strided,
    V: Strided,
    Out: Strided,
    QGains: Strided,
    KGains: Strided,
    Cos: Strided,
    Sin: Strided,
    KCache: Stored,
    VCache: Stored,
    eps: tl.tensor,
    offset: tl.tensor,
    table_stride: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    T: tl.tensor,
    capacity: tl.tensor,
    HQ: tl.constexpr,
    HKV: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0) // (HQ + HKV), tl.program_id(0) % (HQ + HKV)
    batch, token, columns = row // T, row % T, tl.arange(0, COLUMNS)
    position = tl.load(Lengths + batch) - (T - token)
    if INTERLEAVED:
        pairs, partners, leads = columns // 2, columns ^ 1, columns % 2 == 0
    else:
        leads = columns < HALF
        pairs = tl.where(leads, columns, columns - HALF)
        partners = tl.where(leads, columns + HALF, pairs)
    turns = columns < 2 * HALF
    cos, sin = read(Cos, (batch, token, pairs), turns), read(Sin, (batch, token, pairs), turns)
    angles = columns, partners, turns, cos, tl.where(leads, -sin, sin)
    if head < HQ:
        q = _turned(Q, QGains, (batch, token, head), angles, eps, offset, D)
        write(Out, (batch, token, head, columns), q, columns < D)
    else:
        placed, kv_head = (position >= 0) & (position < capacity), head - HQ
        entry, slot = position.to(tl.int32) // page_size, position.to(tl.int32) % page_size
        page = tl.load(Table + batch.to(tl.int64) * table_stride + entry, placed, -1)
        v = load(V, (batch, token, kv_head, columns), columns < DV)
        k = _turned(K, KGains, (batch, token, kv_head), angles, eps, offset, D)
        if (page >= 0) & (page < pages):
            _store(KCache, (page, slot, kv_head), narrow(k, v.dtype), D)
            _store(VCache, (page, slot, kv_head), v, DV)


@planned
def forward(call: Rotary, v: Tensor, cache: Cache, kv_lens: Tensor) -> Tensor:
    """The table's rows and the lengths are contiguous."""
    q, k, q_weight, k_weight, (cos, sin, interleaved, eps, offset) = call
    k_cache, v_cache, table, _, k_scale, v_scale = cache
    (B, T, Hq, D), (pages, page_size, Hkv, Dv) = q.shape, v_cache.shape
    assert table is not None
    out, tiles = allocate_like(q), configs.choose(D, Dv)
    launch(
        append_kernel,
        (B * T * (Hq + Hkv),),
        *(table, kv_lens, *map(strided, (q, k, v, out, q_weight, k_weight))),
        *(_by_row(cos), _by_row(sin), stored(k_cache, k_scale), stored(v_cache, v_scale)),
        *(eps, offset, table.stride(0), pages, page_size, T),
        min(table.shape[1] * page_size, 2**31 - 1),
        *(Hq, Hkv, D, Dv, cos.shape[-1], interleaved, tiles.columns),
        num_warps=tiles.warps,
    )
    return out


def _by_row(angles: Tensor) -> Strided:
    """As (B, T, R/2), even if all rows share them."""
    shared = angles.ndim == 2 or len(angles) == 1
    return Strided(angles, (0 if shared else angles.stride(0), *angles.stride()[-2:]))
