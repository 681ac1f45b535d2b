"""The rotation's definition, in float64."""

import torch
from torch import Tensor


def rotary(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    eps: float,
    offset: float,
) -> Tensor:
    x, half = x.double(), cos.shape[-1]
    if weight is not None:
        x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (offset + weight.double())
    cos, sin = (v.detach().double().unsqueeze(-2) for v in (cos, sin))
    pairs = torch.arange(half, device=x.device)
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + half)
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out
