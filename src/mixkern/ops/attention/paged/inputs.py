"""A paged cache with its sequences, in the form that every backend takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from mixkern._core.checks import check_offsets


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    table: Tensor | None = None  # None in a dense call, where page b is the whole of sequence b
    offsets: Tensor | None = None  # of packed tokens, which come as a batch of one
    k_scale: Tensor | float = 1.0
    v_scale: Tensor | float = 1.0


def check_contents(cache: Cache, kv_lens: Tensor, T: int, left: int) -> None:
    """Check a CPU call's lengths, and the ids of the pages from `left` before its first tokens."""
    assert cache.table is not None
    (pages, page_size), max_pages = cache.k.shape[:2], cache.table.shape[1]
    if cache.offsets is not None:
        check_offsets("cu_seqlens_q", cache.offsets, T)
    lengths = kv_lens.long()[:, None]
    if ((lengths < 0) | (lengths > max_pages * page_size)).any():
        raise ValueError(
            f"kv_lens is {kv_lens}; each needs to be from 0 to {max_pages * page_size}, "
            f"which is what {max_pages} pages of {page_size} hold"
        )
    counts = T if cache.offsets is None else cache.offsets.diff()[:, None]
    first = (lengths - counts - left).clamp(min=0)
    starts = torch.arange(max_pages) * page_size
    used = (starts + page_size > first) & (starts < lengths) & (counts > 0)
    wrong = (used & ((cache.table < 0) | (cache.table >= pages))).nonzero()
    if len(wrong):
        b, i = wrong[0].tolist()
        raise ValueError(
            f"page_table[{b}, {i}] is {int(cache.table[b, i])}; "
            f"it needs to name one of the cache's {pages} pages"
        )
