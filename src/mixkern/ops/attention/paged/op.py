"""The paged calls as registered ops, with their choice of backend."""

import functools
import importlib
from types import ModuleType
from typing import Any

from torch import Tensor

from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.ops import register
from mixkern.ops.attention.inputs import Rule
from mixkern.ops.attention.op import MAX_DIM, MAX_ROWS
from mixkern.ops.attention.paged import portable, reference
from mixkern.ops.attention.paged.inputs import Cache, check_contents


@functools.cache
def _kernels(name: str) -> ModuleType:
    return importlib.import_module(f"mixkern.ops.attention.kernels.{name}")


def _cache(
    k: Tensor,
    v: Tensor,
    table: Tensor,
    offsets: Tensor | None,
    k_scales: Tensor | None,
    k_scale: float,
    v_scales: Tensor | None,
    v_scale: float,
) -> Cache:
    return Cache(
        k,
        v,
        table if table.stride(1) == 1 else table.contiguous(),
        None if offsets is None else offsets.contiguous(),
        k_scale if k_scales is None else k_scales,
        v_scale if v_scales is None else v_scales,
    )


def _past_limits(x: Tensor, k_cache: Tensor, table: Tensor) -> str | None:
    if x.shape[:-1].numel() > MAX_ROWS or table.shape[1] * k_cache.shape[1] > MAX_ROWS:
        return f"its kernels take tokens × heads and max_pages × page_size up to {MAX_ROWS:,}"
    return None


def _empty_results(q: Tensor, k_cache: Tensor, v_cache: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    *batch, Tq, Hq, _D = q.shape
    out = q.new_empty((*batch, Tq, Hq, v_cache.shape[3]))
    return out, q.new_empty((*batch, Hq, Tq), dtype=wide(q.dtype))


@register("attention_paged", fake=_empty_results)
def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    kv_lens: Tensor,
    offsets: Tensor | None,
    k_scales: Tensor | None,
    k_scale: float,
    v_scales: Tensor | None,
    v_scale: float,
    sinks: Tensor | None,
    left: int,
    right: int,
    scale: float,
    softcap: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    cache = _cache(k_cache, v_cache, table, offsets, k_scales, k_scale, v_scales, v_scale)
    if q.is_cpu:
        check_contents(cache, kv_lens, q.shape[-3], left)
    limit, widest = _past_limits(q, k_cache, table), max(k_cache.shape[3], v_cache.shape[3])
    if widest > MAX_DIM:
        limit = f"its kernels take head sizes up to {MAX_DIM}, not {widest}"
    kernels = use_kernels("attention_paged", backend, q, limit)

    out, lse = _empty_results(q, k_cache, v_cache)
    if out.numel() == 0:
        return out, lse
    rule = Rule(0, kv_lens.contiguous(), None, left, right, scale, softcap)
    q = q if offsets is None else q[None]
    if kernels and kv_lens.numel():
        sinks = None if sinks is None else sinks.contiguous()
        _kernels("decode").decode(q, cache, sinks, rule, out, lse)
    elif backend == "reference":
        exact = reference.attention(
            q, k_cache, v_cache, table, *cache[3:], kv_lens, sinks, left, right, scale, softcap
        )
        out.copy_(exact[0].view_as(out))
        lse.copy_(exact[1].view_as(lse))
    else:
        portable.attention(q, cache, kv_lens, sinks, rule, out, lse)
    return out, lse


@register("append_paged", fake=lambda *_: None, mutates=("k_cache", "v_cache"))
def append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    kv_lens: Tensor,
    offsets: Tensor | None,
    k_scales: Tensor | None,
    k_scale: float,
    v_scales: Tensor | None,
    v_scale: float,
    backend: str,
) -> None:
    cache = _cache(k_cache, v_cache, table, offsets, k_scales, k_scale, v_scales, v_scale)
    if k.is_cpu:
        check_contents(cache, kv_lens, k.shape[-3], 0)
    kernels = use_kernels("append_paged", backend, k, _past_limits(k, k_cache, table))
    if k.shape[:-1].numel() == 0 or kv_lens.numel() == 0:
        return
    if offsets is not None:
        k, v = k[None], v[None]
    if kernels:
        _kernels("append").append(k, v, cache, kv_lens.contiguous())
    elif backend == "reference":
        reference.append(k, v, k_cache, v_cache, table, *cache[3:], kv_lens)
    else:
        portable.append(k, v, cache, kv_lens)


@register("append_paged_half", fake=lambda *_: None, mutates=("cache",))
def append_half(
    x: Tensor,
    cache: Tensor,
    table: Tensor,
    kv_lens: Tensor,
    offsets: Tensor | None,
    scales: Tensor | None,
    scale: float,
    backend: str,
) -> None:
    """`append` for the keys or the values alone, which is how a compiled call makes it.

    Given one op that writes two views of a pool, Inductor copies the second, and from the wrong
    place if its offset is dynamic.
    """
    # The first column stands in for the other half, and so is written twice.
    gains = scales, scale, None if scales is None else scales.detach(), scale
    append(x, x[..., :1], cache, cache[..., :1], table, kv_lens, offsets, *gains, backend)
