"""The definitions, in float64."""

import torch
from torch import Tensor


def _window(scores: Tensor, start: Tensor | None, end: Tensor | None) -> Tensor:
    keys = torch.arange(scores.shape[1], device=scores.device).expand(scores.shape)
    after = keys >= (0 if start is None else start[:, None])
    return after if end is None else after & (keys < end[:, None])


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
    return scores.where(_window(scores, start, end), -torch.inf)


def select_topk(scores: Tensor, topk: int, start: Tensor | None, end: Tensor | None) -> Tensor:
    length = scores.shape[1]
    scores = scores.double().where(~scores.isnan(), -torch.inf)
    ranked = scores.argsort(dim=1, descending=True, stable=True)
    seen = _window(scores, start, end).gather(1, ranked)
    best = ranked.where(seen & (seen.cumsum(1) <= topk), length).sort(dim=1).values
    best = torch.nn.functional.pad(best, (0, topk), value=length)[:, :topk]
    return best.where(best < length, -1).int()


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


def softmax_with_sink(scores: Tensor, sink: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities and the log of their denominator."""
    sink = sink.double().expand(scores.shape[:-1])[..., None]
    logits = torch.cat([scores.double(), sink], -1)
    only_sink = (sink == torch.inf) | (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(only_sink, 0)
    lse = torch.where(
        only_sink, sink.where(sink != -torch.inf, -torch.inf), logits.logsumexp(-1, True)
    )
    return logits.softmax(-1)[..., :-1].masked_fill(only_sink, 0), lse[..., 0]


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
