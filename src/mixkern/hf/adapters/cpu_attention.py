"""Attention for a step or a draft on the CPU, where `attention`'s checks outlast its work."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.checks import autocasting, wide
from mixkern._core.portable import widened
from mixkern.hf.inputs.masks import Mask


def attend_last(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, Any]
) -> Tensor | None:
    """(B, H, T, D) in, (B, T, H, D) out. None unless a few queries follow the cached keys."""
    (B, H, T, D), (_, heads, keys, Dv) = q.shape, v.shape
    if (T, keys) != mask.lengths or not mask.is_step or "dropout" in options:
        return None
    scale, softcap, sinks, seen = options["scale"], options["softcap"], options["sinks"], mask.seen
    # The heads of a group stand as the queries of one head, which reads its keys once.
    if softcap is None and sinks is None and Dv == D:
        if T == 1:
            out = F.scaled_dot_product_attention(
                q.reshape(B, heads, -1, D), k, v, seen, scale=scale
            )
            return out.reshape(B, 1, H, D).contiguous()
        out = F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).contiguous()
    if autocasting(q):
        return None
    given, scale = q.dtype, D**-0.5 if scale is None else scale
    q, k, v, sinks = widened(wide(given), q, k, v, sinks)
    scores = torch.bmm(q.reshape(B * heads, -1, D), k.flatten(0, 1).mT).view(B, H, T, keys)
    scores = scores.mul_(scale / softcap).tanh_().mul_(softcap) if softcap else scores.mul_(scale)
    if seen is not None:
        scores = scores.where(seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(H, 1, 1).expand(B, H, T, 1)], -1)
    weights = scores.softmax(-1).narrow(-1, 0, keys)
    if sinks is None and seen is not None:  # a row may be all padding
        weights = weights.where(seen, 0)
    out = torch.bmm(weights.reshape(B * heads, -1, keys), v.flatten(0, 1))
    return out.view(B, H, T, Dv).transpose(1, 2).to(given).contiguous()
