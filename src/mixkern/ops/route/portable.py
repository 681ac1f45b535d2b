"""The choice in plain PyTorch."""

import torch
from torch import Tensor

from mixkern._core.checks import wide
from mixkern.ops.route.inputs import LEAST_SUM, Rule


def forward(logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, Tensor]:
    x = logits.to(wide(logits.dtype))
    scores = x.softmax(1) if rule.scoring == "softmax" else x.sigmoid()
    merits = scores if rule.groups > 1 else x
    if bias is not None:
        merits = scores + bias.to(x.dtype)
    merits = merits.nan_to_num(torch.finfo(x.dtype).min)  # so that −inf marks the other groups
    if rule.groups > 1:
        runs = merits.unflatten(1, (rule.groups, x.shape[1] // rule.groups))
        others = _ranked(runs.topk(2).values.sum(2))[:, rule.top_groups :]
        merits = runs.scatter(1, others[..., None].expand(-1, -1, runs.shape[2]), -torch.inf)
    ids = _ranked(merits.flatten(1))[:, : rule.topk].clone(memory_format=torch.contiguous_format)
    weights = scores.gather(1, ids)
    if rule.normalize:
        weights /= weights.sum(1, keepdim=True) + LEAST_SUM
    return ids, weights * rule.scale


def _ranked(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)
