"""Exact top-k with ties to the smaller index, which torch.topk does not promise."""

import torch
from torch import Tensor

from mixkern._core.portable import block_elements, in_window, runs, span


def select(scores: Tensor, start: Tensor | None, end: Tensor | None, out: Tensor) -> None:
    """Write each row's best indices to `out` (T, topk)."""
    tokens, length = scores.shape
    out.fill_(-1)
    for rows in runs(0, tokens, block_elements(scores) // max(4 * length, 1)):
        first, last = span(start, end, rows, length)
        count = min(out.shape[1], last - first)
        if count <= 0:
            continue
        keys = torch.arange(first, last, dtype=torch.int32, device=scores.device)
        seen = in_window(start, end, rows, keys)
        block = scores[rows, first:last]
        block = block.where(seen & ~block.isnan(), -torch.inf)
        threshold = block.topk(count, sorted=False).values.amin(1, keepdim=True)
        above, tied = block > threshold, seen & (block == threshold)
        tied &= tied.cumsum(1, dtype=torch.int32) <= count - above.sum(1, True, dtype=torch.int32)
        taken = (above | tied).cumsum(1, dtype=torch.int32).contiguous()
        ranks = (keys[:count] - first + 1).repeat(len(block), 1)
        found = first + torch.searchsorted(taken, ranks, out_int32=True)
        out[rows, :count] = found.where(found < last, -1)
