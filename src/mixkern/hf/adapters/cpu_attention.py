"""Attention for one token on the CPU, where `attention`'s checks and blocks outlast its work."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.checks import autocasting, wide
from mixkern.hf.inputs.masks import Mask


def attend_last(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, Any]
) -> Tensor | None:
    """(B, H, T, D) in, (B, 1, H, D) out. None unless one query sees all keys but the padding."""
    (B, H, T, D), (_, heads, keys, Dv) = q.shape, v.shape
    if (T, keys) != mask.lengths or not mask.hides_only_padding or "dropout" in options:
        return None
    # The heads of a group stand as the queries of one head, which reads its keys once.
    q, scale = q.reshape(B, heads, -1, D), options["scale"]
    softcap, sinks = options["softcap"], options["sinks"]
    if softcap is None and sinks is None and Dv == D:
        out = F.scaled_dot_product_attention(q, k, v, mask.real_keys, scale=scale)
        return out.reshape(B, 1, H, D).contiguous()
    if autocasting(q):
        return None
    dtype = wide(q.dtype)
    scores = (q.to(dtype) @ k.to(dtype).mT).mul_(D**-0.5 if scale is None else scale)
    if softcap:
        scores.div_(softcap).tanh_().mul_(softcap)
    if mask.real_keys is not None:
        scores = scores.where(mask.real_keys, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(dtype).view(heads, -1, 1).expand(B, -1, -1, 1)], -1)
    weights = scores.softmax(-1)[..., :keys]
    if sinks is None and mask.real_keys is not None:  # a row may be all padding
        weights = weights.where(mask.real_keys, 0)
    return (weights @ v.to(dtype)).view(B, 1, H, Dv).to(q.dtype)
