"""Attention by its definition, in float64."""

import torch
from torch import Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    kv_start: int | Tensor,
    kv_end: int | Tensor,
    q_offset: int | Tensor | None,
    left: int,
    right: int,
    scale: float,
    softcap: float,
    factors: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp. A query at p sees keys p − left to p + right."""
    (_, Tq, Hq, _), (_, Tk, Hkv, _) = q.shape, k.shape

    def per_batch(x: int | Tensor) -> Tensor:
        return torch.as_tensor(x, device=q.device).long().reshape(-1, 1, 1, 1)

    start, end = per_batch(kv_start).clamp(0, Tk), per_batch(kv_end).clamp(0, Tk)
    offset = end - Tq if q_offset is None else per_batch(q_offset).clamp(-(2**60), 2**60)
    p = offset + torch.arange(Tq, device=q.device)[:, None]
    j = torch.arange(Tk, device=q.device)
    present = (start <= j) & (j < end)
    visible = present & (-left <= j - p) & (j - p <= right)
    if bias is not None:
        visible = visible & ~bias.isneginf()
    asking = visible.any(-1, keepdim=True)

    k, v = (
        x.double().transpose(1, 2).where(present.mT, 0).repeat_interleave(Hq // Hkv, 1)
        for x in (k, v)
    )
    logits = scale * q.double().transpose(1, 2).where(asking, 0) @ k.mT
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if bias is not None:
        logits = logits + bias.double()
    sink = logits.new_full((Hq,), -torch.inf) if sinks is None else sinks.double()
    sink = sink[:, None, None].expand(*logits.shape[:3], 1)
    logits = torch.cat([logits.where(visible, -torch.inf), sink], -1)

    # A softmax is undefined where its largest logit is infinite. If that is the sink, it has all.
    peak = logits.detach().amax(-1, keepdim=True)
    undefined = peak.isinf() & (peak == sink)
    logits = (logits - peak).masked_fill(undefined, 0)
    weights = logits.softmax(-1).masked_fill(undefined, 0)[..., :-1]
    if factors is not None:
        weights = weights * factors
    sink = sink.masked_fill(sink.isneginf(), -torch.inf)  # no sink, no gradient
    lse = torch.where(undefined, sink, peak + logits.logsumexp(-1, keepdim=True))
    return (weights @ v).where(asking, 0).transpose(1, 2).contiguous(), lse[..., 0]


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    cu_q: Tensor,
    cu_k: Tensor,
    hidden: Tensor | None,
    left: int,
    right: int,
    scale: float,
    softcap: float,
    factors: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Each sequence of a batch of one row, alone. The padding is one more, with no keys."""
    q_offsets, k_offsets = cu_q.tolist(), cu_k.tolist()
    q_offsets, k_offsets = [*q_offsets, q.shape[1]], [*k_offsets, k_offsets[-1]]
    bias = q.new_zeros(k.shape[1])
    if hidden is not None:
        masked = torch.isin(torch.arange(k.shape[1], device=k.device), hidden)
        k, v = (x.where(~masked[:, None, None], 0) for x in (k, v))
        bias[masked] = -torch.inf
    outs, lses = [], []
    for i in range(len(cu_q)):
        rows, keys = slice(*q_offsets[i : i + 2]), slice(*k_offsets[i : i + 2])
        inputs = q[:, rows], k[:, keys], v[:, keys], sinks, bias[keys]
        own = None if factors is None else factors[:, :, rows, keys]
        out, lse = attention(*inputs, 0, k.shape[1], None, left, right, scale, softcap, own)
        outs.append(out)
        lses.append(lse)
    return torch.cat(outs, 1), torch.cat(lses, 2)


def dropout_factors(seed: Tensor, rate: float, B: int, Hq: int, Tq: int, Tk: int) -> Tensor:
    """What dropout multiplies the weights by: 0 or 1 / (1 − rate), as (B, Hq, Tq, Tk)."""

    def words(first: Tensor, count: int) -> Tensor:
        x = (first + torch.arange(count, device=seed.device)) % 2**32
        x = x * 0x21F0AAAD % 2**32
        x = (x ^ x // 2**15) * 0x735A2D97 % 2**32
        return (x ^ x // 2**15) | 1

    rows, keys = words(seed[0], B * Hq * Tq).view(B, Hq, Tq, 1), words(seed[1], Tk)
    # A key's word is odd, so this is rows × keys + 2³¹, modulo 2³², and it fits in int64.
    uniform = (rows - 2**31) * keys % 2**32
    return (uniform // 16 >= int(rate * 2**28)).double() / (1 - rate)
