"""The choice's definition, in float64, a token at a time."""

import math

import torch
from torch import Tensor


def route(
    logits: Tensor,
    bias: Tensor | None,
    topk: int,
    scoring: str,
    normalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
) -> tuple[Tensor, Tensor]:
    x, size = logits.double(), logits.shape[1] // groups
    scores = x.softmax(1) if scoring == "softmax" else x.sigmoid()
    # Scores rise with the logits, which tell apart even those that round alike.
    merits = x if bias is None and groups == 1 else scores + (0 if bias is None else bias.double())
    ids = torch.zeros(len(x), topk, dtype=torch.int64)
    for token, row in enumerate(merits.tolist()):
        row = [-math.inf if math.isnan(merit) else merit for merit in row]
        sums = [sum(sorted(row[g * size : (g + 1) * size])[-2:]) for g in range(groups)]
        best = sorted(range(groups), key=lambda g: -sums[g])[:top_groups]
        offered = [e for e in range(len(row)) if e // size in best]
        ids[token] = torch.tensor(sorted(offered, key=lambda e: -row[e])[:topk])
    ids = ids.to(x.device)
    weights = scores.gather(1, ids)
    if normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return ids, weights * scale
