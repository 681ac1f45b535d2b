"""The paged operations by their definitions, in float64. Packed tokens come as a batch of one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mixkern.ops.attention import reference


def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    offsets: Tensor | None,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
    kv_lens: Tensor,
    sinks: Tensor | None,
    left: int,
    right: int,
    scale: float,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    def dense(queries: Tensor, pages: Tensor, length: int) -> tuple[Tensor, Tensor]:
        start = max(length - queries.shape[1] - left, 0)
        j = torch.arange(start, length, device=q.device)
        at = pages[j // k_cache.shape[1]], j % k_cache.shape[1]
        k, v = (
            (stored if stored.itemsize == 1 else stored.to(q.dtype)).double() * _per_head(gain, q)
            for stored, gain in ((k_cache[at], k_scale), (v_cache[at], v_scale))
        )
        return reference.attention(
            queries, k[None], v[None], sinks, None, 0, len(j), None, left, right, scale, softcap
        )

    out, lse = (x.clone() for x in dense(q, table.new_empty(0), 0))  # as if all were padding
    for b, row, first, stop in _sequences(q, offsets):
        out[row, first:stop], lse[row, :, first:stop] = (
            x[0] for x in dense(q[None, row, first:stop], table[b], int(kv_lens[b]))
        )
    return out, lse


def append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    offsets: Tensor | None,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
    kv_lens: Tensor,
) -> None:
    for x, cache, gain in (k, k_cache, k_scale), (v, v_cache, v_scale):
        stored = x.double() / _per_head(gain, x)
        stored = (stored.clamp(-448, 448) if cache.itemsize == 1 else stored).to(cache.dtype)
        for b, row, first, stop in _sequences(x, offsets):
            length = int(kv_lens[b])
            for j in range(max(length - (stop - first), 0), length):
                page, slot = divmod(j, cache.shape[1])
                cache[int(table[b, page]), slot] = stored[row, stop - (length - j)]


def _sequences(x: Tensor, offsets: Tensor | None) -> Iterator[tuple[int, int, int, int]]:
    """Each sequence that has tokens: its number, and their row and range in x."""
    for b in range(len(x) if offsets is None else len(offsets) - 1):
        if offsets is None:
            yield b, b, 0, x.shape[1]
        elif offsets[b] < offsets[b + 1]:
            yield b, 0, int(offsets[b]), int(offsets[b + 1])


def _per_head(gain: Tensor | float, like: Tensor) -> Tensor:
    return torch.as_tensor(gain, dtype=torch.float64, device=like.device).reshape(-1, 1)
