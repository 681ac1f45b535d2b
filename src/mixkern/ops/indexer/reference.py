"""The indexer's definitions, in float64."""

import torch
from torch import Tensor

from mixkern._core.reference import in_windows, softmax_with_sink


def indexer_scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    scale: float,
    k_scale: Tensor | None,
) -> Tensor:
    logits = torch.einsum("thd,sd->ths", q.double(), k.double())
    scores = scale * torch.einsum("th,ths->ts", weights.double(), logits.relu())
    if k_scale is not None:
        scores = scores * k_scale.double()
    return scores.where(in_windows(scores, start, end), -torch.inf)


def indexer_loss(
    q: Tensor, k: Tensor, weights: Tensor, indices: Tensor, target: Tensor, scale: float
) -> Tensor:
    valid = (indices >= 0) & (indices < len(k))
    keys = torch.cat([k.double(), k.new_zeros(1, k.shape[1])])[indices.where(valid, len(k))]
    scores = scale * torch.einsum("th,thk->tk", weights.double(), (q.double() @ keys.mT).relu())
    _, lse = softmax_with_sink(scores.where(valid, -torch.inf), scores.new_tensor(-torch.inf))
    target = target.double().where(valid, 0)
    target = (target / target.sum(1, keepdim=True)).where(target != 0, 0)
    terms = target * (target.log() - scores + lse[:, None])
    return terms.where(target != 0, 0).sum() / max(len(q), 1)
