"""Attention over a paged cache, and appending to one: the public calls and their checks."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import (
    FLOATS,
    FP8,
    INDICES,
    Arguments,
    DtypeError,
    autocasting,
    check_flag,
    check_float,
)
from mixkern._core.masks import check_window
from mixkern._core.replay import replayed
from mixkern.ops.attention.api import check_factors, check_heads, check_sinks
from mixkern.ops.attention.paged import op
from mixkern.ops.attention.paged.inputs import Cache


@replayed
def attention_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    causal: bool = True,
    window: int | tuple[int, int] | None = None,
    sinks: Tensor | None = None,
    smooth_softmax: bool = False,
    softcap: float | None = None,
    scale: float | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    return_lse: bool = False,
    backend: Backend = "auto",
) -> Any:
    """Attention of each sequence's last positions over its keys in a paged cache. No gradients.

    Key j of sequence b is `k_cache[page_table[b, j // page_size], j % page_size]`. Nothing past
    `kv_lens` or before every query's window has any effect, not even NaN or an invalid page id.
    The arguments that are not listed here are those of `attention`.

    Args:
        q: (B, Tq, Hq, D), or (T, Hq, D) with `cu_seqlens_q`.
        k_cache: (pages, page_size, Hkv, D), in q's dtype or FP8 E4M3.
        v_cache: (pages, page_size, Hkv, Dv), in k_cache's dtype.
        page_table: (B, max_pages), each sequence's pages in order.
        kv_lens: (B,), each sequence's count of keys, the queries' own included.
        k_scale: A key is what is stored times this: a number, or a tensor of shape () or (Hkv,).
        v_scale: The same for values.
        cu_seqlens_q: (B + 1,) offsets into packed queries. Tokens past the last give zeros.
        return_lse: Also return the log-sum-exp: float32 (B, Hq, Tq), or (Hq, T) if packed.

    Returns:
        The output, (B, Tq, Hq, Dv) or (T, Hq, Dv) in q's dtype, or (output, lse).
    """
    check_backend(backend)
    check_flag("return_lse", return_lse)
    args = Arguments()
    q = args.main("q", q, "B Tq Hq D" if cu_seqlens_q is None else "T Hq D")
    check_cache(args, "q", q, k_cache, v_cache, page_table, kv_lens, cu_seqlens_q)
    k_scale, v_scale = check_scale(args, "k_scale", k_scale), check_scale(args, "v_scale", v_scale)
    cache = Cache(k_cache, v_cache, page_table, cu_seqlens_q, k_scale, v_scale)
    sinks = check_sinks(args, sinks, smooth_softmax, q)
    (Hq, D), (Hkv, Dv) = q.shape[-2:], v_cache.shape[2:]
    check_heads(Hq, Hkv, D, Dv, "k_cache", "v_cache")
    left, right = check_window(causal, window)
    scale, softcap = check_factors(scale, softcap, D)
    with torch.no_grad():
        out, lse = op.attend(q, cache, kv_lens, sinks, left, right, scale, softcap, backend)
    return (out, lse) if return_lse else out


@replayed
def append_paged(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    backend: Backend = "auto",
) -> None:
    """Write the keys and values of each sequence's last positions into a paged cache, in place.

    It stores `k / k_scale` and `v / v_scale`; FP8 rounds to nearest even and saturates at ±448.
    Tokens that would lie before position 0 are dropped, so a `kv_lens` of 0 marks an idle row.
    The other arguments are those of the `attention_paged` call that follows.

    Args:
        k: (B, T, Hkv, D), or (T, Hkv, D) with `cu_seqlens_q`.
        v: (B, T, Hkv, Dv), or (T, Hkv, Dv).
        kv_lens: (B,), each sequence's count of keys, the new ones included.
    """
    check_backend(backend)
    args = Arguments()
    tokens = "B T" if cu_seqlens_q is None else "T"
    k, v = args.main("k", k, f"{tokens} Hkv D"), args.main("v", v, f"{tokens} Hkv Dv")
    check_cache(args, "k", k, k_cache, v_cache, page_table, kv_lens, cu_seqlens_q)
    k_scale, v_scale = check_scale(args, "k_scale", k_scale), check_scale(args, "v_scale", v_scale)
    cache = Cache(k_cache, v_cache, page_table, cu_seqlens_q, k_scale, v_scale)
    check_writable(cache)
    with torch.no_grad():
        if torch.compiler.is_compiling():
            op.append_half(k, k_cache, page_table, kv_lens, cu_seqlens_q, k_scale, backend)
            op.append_half(v, v_cache, page_table, kv_lens, cu_seqlens_q, v_scale, backend)
        else:
            op.append(k, v, cache, kv_lens, backend)


def check_cache(
    args: Arguments,
    name: str,
    main: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor | None,
) -> None:
    args.tensor("k_cache", k_cache, "pages page_size Hkv D", (*FLOATS, FP8))
    args.tensor("v_cache", v_cache, "pages page_size Hkv Dv", (k_cache.dtype,))
    args.tensor("page_table", page_table, "B max_pages", INDICES)
    args.tensor("kv_lens", kv_lens, "B", INDICES)
    args.index("cu_seqlens_q", cu_seqlens_q, None)
    stored = k_cache.dtype
    # Autocast would copy the whole cache, so the backends cast only what they read or write.
    if stored not in (main.dtype, FP8) and (
        torch.float64 in (stored, main.dtype) or not autocasting(main)
    ):
        raise DtypeError(
            f"k_cache has dtype {stored}; it needs {main.dtype}, as {name} has, or {FP8}"
        )
    if k_cache.shape[1] == 0:
        raise ValueError("k_cache has a page size of 0; it needs to be at least 1")
    if cu_seqlens_q is not None and cu_seqlens_q.shape != (kv_lens.shape[0] + 1,):
        raise ValueError(
            f"cu_seqlens_q has shape {tuple(cu_seqlens_q.shape)}; "
            f"it needs (B + 1,) = ({kv_lens.shape[0] + 1},)"
        )


def check_scale(args: Arguments, name: str, scale: float | Tensor | None) -> Tensor | float:
    if isinstance(scale, Tensor):
        args.small(name, scale, "Hkv" if scale.ndim else "")
        return scale
    return 1.0 if scale is None else check_float(name, scale)


def check_writable(cache: Cache) -> None:
    for name, number in ("k_scale", cache.k_scale), ("v_scale", cache.v_scale):
        if not isinstance(number, Tensor) and number == 0:
            raise ValueError(f"{name} is 0; it needs to be a number that one can divide by")
    for name, x in ("k_cache", cache.k), ("v_cache", cache.v):
        if 0 in x.stride() and any(
            n > 1 and s == 0 for n, s in zip(x.shape, x.stride(), strict=True)
        ):
            raise ValueError(f"{name} has strides {x.stride()}; it needs memory for every element")
