"""The norm's definition, in float64."""

import torch.nn.functional as F
from torch import Tensor


def rms_norm(
    x: Tensor, weight: Tensor | None, residual: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    total = x.double() if residual is None else x.double() + residual.double()
    normed = total / (total.square().mean(-1, keepdim=True) + eps).sqrt()
    return normed if weight is None else normed * (offset + weight.double()), total


def gated_rms_norm(
    x: Tensor,
    weight: Tensor,
    z: Tensor | None,
    eps: float,
    size: int,
    norm_before_gate: bool,
    sigmoid: bool,
) -> Tensor:
    gate = 1.0 if z is None else (F.sigmoid if sigmoid else F.silu)(z.double())
    before, after = (1.0, gate) if norm_before_gate else (gate, 1.0)
    groups = (x.double() * before).unflatten(-1, (x.shape[-1] // size, size))
    normed = groups / (groups.square().mean(-1, keepdim=True) + eps).sqrt()
    return normed.flatten(-2) * weight.double() * after
