"""Writing new keys and values into a paged cache. A program takes one token."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import Strided, strided
from mixkern._device.arithmetic import narrow
from mixkern._device.codes import encode_fp8, widen
from mixkern._device.pieces import sequence_at
from mixkern._device.plans import launch, planned
from mixkern.ops.attention.paged.inputs import Cache
from mixkern.ops.attention.paged.kernels.stored import Stored, scale_of, stored

BLOCK = tl.constexpr(1024)


@triton.jit
def _write(
    source: Strided,
    token: tl.tuple,
    cache: Stored,
    slot: tl.tuple,
    H: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """`token` and `slot` are places on the first two axes."""
    X = source.pointer + (token[0] * source.strides[0] + token[1] * source.strides[1])
    Pool = cache.pointer + (slot[0] * cache.strides[0] + slot[1] * cache.strides[1])
    for start in range(0, H * D, BLOCK):
        at = start + tl.arange(0, BLOCK)
        heads, columns = (at // D).to(tl.int64), (at % D).to(tl.int64)
        x = widen(tl.load(X + heads * source.strides[2] + columns * source.strides[3], at < H * D))
        x = tl.div_rn(x, scale_of(cache.scale, tl.minimum(heads, H - 1)))
        if Pool.dtype.element_ty.primitive_bitwidth == 8:
            codes = encode_fp8(x, "e4m3", Pool.dtype.element_ty.is_fp8())
            x = codes.to(Pool.dtype.element_ty, bitcast=True)
        else:
            x = narrow(x, Pool.dtype.element_ty)
        tl.store(Pool + heads * cache.strides[2] + columns * cache.strides[3], x, at < H * D)


@triton.jit(do_not_specialize=["table_stride", "pages", "page_size", "B", "T", "capacity"])
def append_kernel(
    K: Strided,
    V: Strided,
    KCache: Stored,
    VCache: Stored,
    Table: tl.tensor,
    Lengths: tl.tensor,
    Offsets: tl.tensor,
    table_stride: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    capacity: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
) -> None:
    batch, token = (tl.program_id(0) // T).to(tl.int64), (tl.program_id(0) % T).to(tl.int64)
    if Offsets is None:
        sequence, stop = batch, T
    else:  # padding counts to the last sequence, and lies past its stop
        sequence = sequence_at(Offsets, B, token).to(tl.int64)
        stop = tl.load(Offsets + sequence + 1)
    position = tl.load(Lengths + sequence) - (stop - token)
    placed = (token < stop) & (position >= 0) & (position < capacity)
    entry, slot = position.to(tl.int32) // page_size, position.to(tl.int32) % page_size
    page = tl.load(Table + sequence * table_stride + entry, placed, -1).to(tl.int64)
    if (page >= 0) & (page < pages):
        _write(K, (batch, token), KCache, (page, slot.to(tl.int64)), H, D)
        _write(V, (batch, token), VCache, (page, slot.to(tl.int64)), H, DV)


@planned
def append(k: Tensor, v: Tensor, cache: Cache, kv_lens: Tensor) -> None:
    """Packed tokens come as a batch of one."""
    k_cache, v_cache, table, offsets, k_scale, v_scale = cache
    (rows, T, H, D), (pages, page_size, _, Dv) = k.shape, v_cache.shape
    assert table is not None
    launch(
        append_kernel,
        (rows * T,),
        *(strided(k), strided(v), stored(k_cache, k_scale), stored(v_cache, v_scale)),
        *(table, kv_lens, offsets, table.stride(0), pages, page_size),
        *(table.shape[0], T, table.shape[1] * page_size, H, D, Dv),
    )
