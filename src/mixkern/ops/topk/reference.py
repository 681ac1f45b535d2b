"""The selection's definition, in float64."""

import torch
from torch import Tensor

from mixkern._core.reference import in_windows


def select_topk(scores: Tensor, topk: int, start: Tensor | None, end: Tensor | None) -> Tensor:
    length = scores.shape[1]
    scores = scores.double().where(~scores.isnan(), -torch.inf)
    ranked = scores.argsort(dim=1, descending=True, stable=True)
    seen = in_windows(scores, start, end).gather(1, ranked)
    best = ranked.where(seen & (seen.cumsum(1) <= topk), length).sort(dim=1).values
    best = torch.nn.functional.pad(best, (0, topk), value=length)[:, :topk]
    return best.where(best < length, -1).int()
