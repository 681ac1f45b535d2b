"""The projections' definition, in float64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixkern.ops.glu.reference import glu
from mixkern.ops.norm.reference import rms_norm


def linear_step(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
    activation: str | None,
    residual: Tensor | None,
) -> Tensor:
    x = x.double() if norm_weight is None else rms_norm(x, norm_weight, None, eps, offset)[0]
    parts = [
        x @ weight.double().T + (0.0 if bias is None else bias.double())
        for weight, bias in zip(weights, biases, strict=True)
    ]
    out = glu(parts[0], parts[1], activation, None, None) if activation else torch.cat(parts, -1)
    return out if residual is None else out + residual.double()
