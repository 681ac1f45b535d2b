"""The paged operations' torch backend. It reads the lengths on the host."""

import itertools

import torch
from torch import Tensor

from mixkern._core.checks import wide
from mixkern.ops.attention import portable
from mixkern.ops.attention.inputs import Rule
from mixkern.ops.attention.paged.inputs import Cache

FP8_LARGEST = 448.0


def attention(
    q: Tensor,
    cache: Cache,
    kv_lens: Tensor,
    sinks: Tensor | None,
    rule: Rule,
    out: Tensor,
    lse: Tensor,
) -> None:
    """Gathers one sequence at a time, and of that only the keys that its queries can see."""
    assert cache.table is not None
    (B, Tq, Hq, _), (pages, page_size, _, Dv) = q.shape, cache.v.shape
    out, lse = out.view(B, Tq, Hq, Dv).zero_(), lse.view(B, Hq, Tq)
    lse[:] = -torch.inf if sinks is None else sinks[:, None]
    if cache.offsets is None:
        spans = [(b, 0, Tq) for b in range(B)]
    else:
        spans = [(0, *pair) for pair in itertools.pairwise(cache.offsets.clamp(0, Tq).tolist())]
    lengths = kv_lens.long().clamp(0, cache.table.shape[1] * page_size if pages else 0).tolist()

    for ids, (row, first, stop), length in zip(cache.table, spans, lengths, strict=True):
        if first >= stop or length == 0:
            continue
        offset = length - (stop - first)
        skipped = max(offset - rule.left, 0) // page_size
        ids = ids[skipped : (length - 1) // page_size + 1].clamp(0, pages - 1)
        k, v = (
            _gather(x, ids, gain, q.dtype)
            for x, gain in ((cache.k, cache.k_scale), (cache.v, cache.v_scale))
        )
        base = skipped * page_size
        local = rule._replace(kv_end=length - base, q_offset=offset - base)
        part = portable.forward(q[None, row, first:stop], k, v, sinks, None, local)
        out[row, first:stop], lse[row, :, first:stop] = part[0][0], part[1][0]


def _gather(cache: Tensor, ids: Tensor, gain: Tensor | float, dtype: torch.dtype) -> Tensor:
    """These pages' values, as a dense batch of one."""
    x = cache[ids].flatten(0, 1)[None].to(dtype)
    if isinstance(gain, Tensor):
        return x.to(wide(dtype)) * gain.to(wide(dtype)).reshape(-1, 1)
    return x if gain == 1 else x.to(wide(dtype)) * gain


def append(k: Tensor, v: Tensor, cache: Cache, kv_lens: Tensor) -> None:
    assert cache.table is not None
    (rows, T), (pages, page_size), B = k.shape[:2], cache.k.shape[:2], len(kv_lens)
    row, token = (torch.arange(n, device=k.device) for n in (rows, T))
    row, token = row.repeat_interleave(T), token.repeat(rows)
    if cache.offsets is None:
        sequence, to_end = row, T - token
    else:
        stops = cache.offsets[1:].long()
        sequence = torch.searchsorted(stops, token, right=True).clamp_(max=B - 1)
        to_end = stops[sequence] - token
    position = kv_lens[sequence] - to_end
    capacity = cache.table.shape[1] * page_size
    kept = ((to_end > 0) & (position >= 0) & (position < capacity)).nonzero()[:, 0]
    page = cache.table[sequence[kept], position[kept] // page_size]
    valid = (page >= 0) & (page < pages)
    kept, page = kept[valid], page[valid]

    for x, pool, gain in (k, cache.k, cache.k_scale), (v, cache.v, cache.v_scale):
        # PyTorch would turn a quotient with a Python number into a product, which rounds twice.
        divisor = torch.as_tensor(gain, dtype=wide(x.dtype), device=x.device).reshape(-1, 1)
        stored = x[row[kept], token[kept]] / divisor
        if pool.itemsize == 1:
            stored.clamp_(-FP8_LARGEST, FP8_LARGEST)
        pool[page, position[kept] % page_size] = stored.to(pool.dtype)
