"""The loss's definition, in float64."""

import torch
from torch import Tensor


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    low: Tensor | None,
    up: Tensor | None,
    labels: Tensor,
    ignore_index: int,
    scale: float,
    softcap: float | None,
    smoothing: float,
    reduction: str,
) -> Tensor:
    counted = labels != ignore_index
    logits = hidden.double().where(counted[:, None], 0) @ weight.double().T
    if low is not None and up is not None:
        logits = logits + low.double().where(counted[:, None], 0) @ up.double().T
    logits = scale * (logits if bias is None else logits + bias.double())
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    surprise = -logits.log_softmax(1)
    inside = labels.long().clamp(0, len(weight) - 1)
    losses = surprise.gather(1, inside[:, None])[:, 0]
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * surprise.mean(1)
    losses = (losses * torch.where(counted & (inside != labels), torch.nan, 1)).where(counted, 0)
    if reduction == "none":
        return losses
    return losses.sum() / (counted.sum().clamp(min=1) if reduction == "mean" else 1)
