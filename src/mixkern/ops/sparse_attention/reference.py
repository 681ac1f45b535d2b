"""The definitions, in float64."""

import torch
from torch import Tensor

from mixkern._core.reference import softmax_with_sink


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    kv_scale: Tensor | None,
    indices: Tensor | None,
    ranges: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    v_dim: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the lse, and the probabilities of `indices` summed over heads."""
    tokens, length = len(q), len(kv)
    q, kv = q.double(), kv.double()
    if kv_scale is not None:
        kv = kv * kv_scale.double().repeat_interleave(kv.shape[1] // kv_scale.shape[1], 1)
    kv = torch.cat([kv, kv.new_zeros(1, kv.shape[1])])
    named = torch.zeros(tokens, 0, dtype=torch.int64, device=q.device)
    if indices is not None:
        named = torch.cat([named, indices], 1)
    if ranges is not None and tokens:
        for start, end in ranges.long().clamp(0, length).permute(1, 2, 0)[..., None]:
            run = start + torch.arange(max(int((end - start).max()), 0), device=q.device)
            named = torch.cat([named, run.where(run < end, -1)], 1)
    valid = (named >= 0) & (named < length)
    rows = kv[named.where(valid, length)]
    logits = (scale * q @ rows.mT).where(valid[:, None], -torch.inf)
    p, lse = softmax_with_sink(logits, q.new_tensor(-torch.inf) if sinks is None else sinks)
    return p @ rows[..., :v_dim], lse, p.sum(1)[:, : 0 if indices is None else indices.shape[1]]


def grouped_output_lora(o: Tensor, wo_a: Tensor, wo_b: Tensor) -> Tensor:
    groups = o.double().reshape(*o.shape[:-2], len(wo_a), wo_a.shape[2])
    return torch.einsum("...gc,grc->...gr", groups, wo_a.double()).flatten(-2) @ wo_b.double().T
