"""The paged calls' registered ops."""

import functools
import importlib
from types import ModuleType
from typing import Any

from torch import Tensor

from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.ops import define_op
from mixkern.ops.attention.inputs import Rule
from mixkern.ops.attention.op import MAX_DIM, MAX_ROWS
from mixkern.ops.attention.paged import portable, reference
from mixkern.ops.attention.paged.inputs import Cache, check_contents

_COUNTS = {"tokens × heads": MAX_ROWS, "max_pages × page_size": MAX_ROWS}


@functools.cache  # an import statement would add a microsecond to every call
def _kernels(name: str) -> ModuleType:
    return importlib.import_module(f"mixkern.ops.attention.paged.kernels.{name}")


def _prepared(x: Tensor, cache: Cache) -> tuple[Cache, Tensor, dict[str, int]]:
    """The cache with contiguous indices, its table, and the counts that the kernels limit."""
    table, offsets = cache.table, cache.offsets
    assert table is not None
    if table.stride(1) != 1:
        cache = cache._replace(table=table.contiguous())
    if offsets is not None and not offsets.is_contiguous():
        cache = cache._replace(offsets=offsets.contiguous())
    rows, keys = x.shape[:-1].numel(), table.shape[1] * cache.k.shape[1]
    return cache, table, {"tokens × heads": rows, "max_pages × page_size": keys}


def _empty_results(q: Tensor, cache: Cache, *_: Any) -> tuple[Tensor, Tensor]:
    *batch, Tq, Hq, _D = q.shape
    out = q.new_empty((*batch, Tq, Hq, cache.v.shape[3]))
    return out, q.new_empty((*batch, Hq, Tq), dtype=wide(q.dtype))


@define_op(
    "attention_paged",
    fake=_empty_results,
    serves=["attention_paged"],
    limits={"D": MAX_DIM, "Dv": MAX_DIM, **_COUNTS},
)
def attend(
    q: Tensor,
    cache: Cache,
    kv_lens: Tensor,
    sinks: Tensor | None,
    left: int,
    right: int,
    scale: float,
    softcap: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    cache, table, sizes = _prepared(q, cache)
    if q.is_cpu:
        check_contents(cache, kv_lens, q.shape[-3], left)
    sizes["D"], sizes["Dv"] = cache.k.shape[3], cache.v.shape[3]
    kernels = use_kernels("attention_paged", backend, q, sizes)

    out, lse = _empty_results(q, cache)
    if out.numel() == 0:
        return out, lse
    rule = Rule(0, kv_lens.contiguous(), None, left, right, scale, softcap)
    q = q if cache.offsets is None else q[None]
    if kernels and kv_lens.numel():
        sinks = None if sinks is None else sinks.contiguous()
        _kernels("decode").decode(q, cache, sinks, rule, out, lse)
    elif backend == "reference":
        stored = cache.k, cache.v, table, cache.offsets, cache.k_scale, cache.v_scale
        exact = reference.attention(q, *stored, kv_lens, sinks, left, right, scale, softcap)
        out.copy_(exact[0].view_as(out))
        lse.copy_(exact[1].view_as(lse))
    else:
        portable.attention(q, cache, kv_lens, sinks, rule, out, lse)
    return out, lse


@define_op(
    "append_paged",
    fake=lambda *_: None,
    mutates=["cache.k", "cache.v"],
    serves=["append_paged"],
    limits=_COUNTS,
)
def append(k: Tensor, v: Tensor, cache: Cache, kv_lens: Tensor, backend: str) -> None:
    cache, table, sizes = _prepared(k, cache)
    if k.is_cpu:
        check_contents(cache, kv_lens, k.shape[-3], 0)
    kernels = use_kernels("append_paged", backend, k, sizes)
    if sizes["tokens × heads"] == 0 or kv_lens.numel() == 0:
        return
    if cache.offsets is not None:
        k, v = k[None], v[None]
    if kernels:
        _kernels("append").append(k, v, cache, kv_lens.contiguous())
    elif backend == "reference":
        stored = cache.k, cache.v, table, cache.offsets, cache.k_scale, cache.v_scale
        reference.append(k, v, *stored, kv_lens)
    else:
        portable.append(k, v, cache, kv_lens)


@define_op("append_paged_half", fake=lambda *_: None, mutates=["cache"])
def append_half(
    x: Tensor,
    cache: Tensor,
    table: Tensor,
    kv_lens: Tensor,
    offsets: Tensor | None,
    scale: Tensor | float,
    backend: str,
) -> None:
    """`append` for the keys or the values alone, which is how a compiled call makes it.

    Given one op that writes two views of a pool, Inductor copies the second, and from the wrong
    place if its offset is dynamic.
    """
    # The first column stands in for the other half, and so is written twice.
    alias = scale.detach() if isinstance(scale, Tensor) else scale
    both = Cache(cache, cache[..., :1], table, offsets, scale, alias)
    append(x, x[..., :1], both, kv_lens, backend)
