"""Writing new keys and values into a paged cache. A program takes one token."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow
from mixkern._device.codes import encode_fp8, widen
from mixkern._device.pieces import sequence_at
from mixkern._device.plans import launch, planned
from mixkern.ops.attention.paged.inputs import Cache
from mixkern.ops.attention.paged.kernels.decode import addressable, scale_argument, scale_of

BLOCK = tl.constexpr(1024)


@triton.jit
def _write(
    source: tl.tuple,
    cache: tl.tuple,
    scale: tl.tuple,
    H: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """`source` and `cache` each hold a pointer, its four strides and a place on the first two."""
    X, x_strides, batch, token = source
    Pool, strides, page, slot = cache
    X += batch * x_strides[0] + token * x_strides[1]
    Pool += page * strides[0] + slot * strides[1]
    for start in range(0, H * D, BLOCK):
        at = start + tl.arange(0, BLOCK)
        heads, columns = (at // D).to(tl.int64), (at % D).to(tl.int64)
        x = widen(tl.load(X + heads * x_strides[2] + columns * x_strides[3], at < H * D))
        x = tl.div_rn(x, scale_of(scale, tl.minimum(heads, H - 1)))
        if Pool.dtype.element_ty.primitive_bitwidth == 8:
            codes = encode_fp8(x, "e4m3", Pool.dtype.element_ty.is_fp8())
            stored = codes.to(Pool.dtype.element_ty, bitcast=True)
        else:
            stored = narrow(x, Pool.dtype.element_ty)
        tl.store(Pool + heads * strides[2] + columns * strides[3], stored, at < H * D)


@triton.jit(do_not_specialize=["table_stride", "pages", "page_size", "B", "T", "capacity"])
def append_kernel(
    K: tl.tensor,
    V: tl.tensor,
    KCache: tl.tensor,
    VCache: tl.tensor,
    Table: tl.tensor,
    Lengths: tl.tensor,
    Offsets: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    k_cache_strides: tl.tuple,
    v_cache_strides: tl.tuple,
    k_scale: tl.tuple,
    v_scale: tl.tuple,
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
        keys = KCache, k_cache_strides, page, slot.to(tl.int64)
        values = VCache, v_cache_strides, page, slot.to(tl.int64)
        _write((K, k_strides, batch, token), keys, k_scale, H, D)
        _write((V, v_strides, batch, token), values, v_scale, H, DV)


@planned
def append(k: Tensor, v: Tensor, cache: Cache, kv_lens: Tensor) -> None:
    """Packed tokens come as a batch of one."""
    k_cache, v_cache, table, offsets, k_scale, v_scale = cache
    (rows, T, H, D), (pages, page_size, _, Dv) = k.shape, v_cache.shape
    assert table is not None
    k_cache, v_cache = addressable(k_cache), addressable(v_cache)
    launch(
        append_kernel,
        (rows * T,),
        k,
        v,
        k_cache,
        v_cache,
        table,
        kv_lens,
        offsets,
        k.stride(),
        v.stride(),
        k_cache.stride(),
        v_cache.stride(),
        scale_argument(k_scale),
        scale_argument(v_scale),
        table.stride(0),
        pages,
        page_size,
        table.shape[0],
        T,
        table.shape[1] * page_size,
        H,
        D,
        Dv,
    )
