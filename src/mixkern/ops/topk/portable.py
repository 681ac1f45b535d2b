"""Exact top-k with ties to the smaller index, which torch.topk does not promise."""

import torch
from torch import Tensor

from mixkern._core.portable import block_elements, in_window, runs, span


def select(scores: Tensor, start: Tensor | None, end: Tensor | None, out: Tensor) -> None:
    """Write each row's best indices to `out` (T, topk)."""
    tokens, length = scores.shape
    out.fill_(-1)
    for rows in runs(0, tokens, block_elements(scores) // max(4 * length, 1)):
        first, last, differ = span(start, end, rows, length)
        count, device = min(out.shape[1], last - first), scores.device
        if count <= 0:
            continue
        block = scores[rows, first:last].nan_to_num(-torch.inf, torch.inf, -torch.inf)
        if differ:
            seen = in_window(start, end, rows, torch.arange(first, last, device=device))
            block = block.where(seen, -torch.inf)
        threshold = block.topk(count, sorted=False).values.amin(1, keepdim=True)
        chosen = (block >= threshold) & seen if differ else block >= threshold
        taken = chosen.cumsum(1, dtype=torch.int32)
        # Ties are rare, but only a CPU can look for them without a stall.
        if not scores.is_cpu or int(taken.max()) > count:
            above = block > threshold
            tied, room = chosen ^ above, count - above.sum(1, True, dtype=torch.int32)
            tied &= tied.cumsum(1, dtype=torch.int32) <= room
            taken = (above | tied).cumsum(1, dtype=torch.int32)
        ranks = torch.arange(count, dtype=torch.int32, device=device).expand(len(block), -1)
        found = torch.searchsorted(taken.contiguous(), ranks.contiguous(), right=True)
        found = found.add_(first) if first else found
        out[rows, :count] = found.where(found < last, -1) if differ else found
