"""Sparse attention by gathering a block of rows at a time into a running softmax."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mixkern._core.checks import wide
from mixkern._core.portable import block_elements, runs

_KEYS = 256  # gathered at once for each token


def forward(
    q: Tensor,
    kv: Tensor,
    kv_scale: Tensor | None,
    indices: Tensor | None,
    ranges: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    v_dim: int,
) -> tuple[Tensor, Tensor]:
    dtype = wide(q.dtype)
    out, lse = q.new_empty(*q.shape[:2], v_dim), q.new_empty(q.shape[:2], dtype=dtype)
    for tokens in _token_blocks(q):
        queries = q[tokens].to(dtype)
        peak = queries.new_full((*queries.shape[:2], 1), torch.finfo(dtype).min)
        total, acc = torch.zeros_like(peak), queries.new_zeros(out[tokens].shape)
        for ids in _named_rows(indices, ranges, tokens, len(kv)):
            rows, logits = _gather(queries, kv, kv_scale, ids, scale)
            previous, peak = peak, peak.maximum(logits.amax(-1, keepdim=True))
            p, decay = logits.sub_(peak).exp_(), (previous - peak).exp()
            total = total * decay + p.sum(-1, keepdim=True)
            acc.mul_(decay).baddbmm_(p, rows[..., :v_dim])
        log_total = total.log()
        if sinks is not None:
            # Relative to the peak logit, so that large logits cost no precision.
            log_total = log_total.logaddexp(sinks.to(dtype)[:, None] - peak)
        empty = total == 0
        out[tokens] = acc * (-log_total).exp().masked_fill(empty, 0)
        lse[tokens] = (peak + total.log())[..., 0]
    return out, lse if sinks is None else lse.logaddexp(sinks.to(dtype))


def backward(
    dout: Tensor,
    dlse: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    kv: Tensor,
    kv_scale: Tensor | None,
    indices: Tensor | None,
    ranges: Tensor | None,
    scale: float,
    dkv: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Add kv's gradient to `dkv`, of lse's dtype. Returns dq, and delta = dout·out − dlse."""
    dtype, v_dim = lse.dtype, out.shape[2]
    dq, delta = q.new_empty(q.shape), torch.empty_like(lse)
    for tokens in _token_blocks(q):
        queries, dvalues = q[tokens].to(dtype), dout[tokens].to(dtype)
        delta[tokens] = (dvalues * out[tokens]).sum(-1) - dlse[tokens]
        dqueries = queries.new_zeros(queries.shape)
        for ids in _named_rows(indices, ranges, tokens, len(kv)):
            rows, logits = _gather(queries, kv, kv_scale, ids, scale)
            p = _probabilities(logits, lse[tokens])
            dlogits = (dvalues @ rows[..., :v_dim].mT).sub_(delta[tokens, :, None]).mul_(p)
            dqueries.baddbmm_(dlogits.mul_(scale), rows)
            if dkv is not None:
                drows, skipped = dlogits.mT @ queries, ids == len(kv)
                drows[..., :v_dim] += p.mT @ dvalues
                drows.masked_fill_(skipped[..., None], 0)
                dkv.index_add_(0, ids.masked_fill(skipped, 0).flatten(), drows.flatten(0, 1))
        dq[tokens] = dqueries
    return dq, delta


def target(
    q: Tensor, kv: Tensor, kv_scale: Tensor | None, indices: Tensor, lse: Tensor, scale: float
) -> Tensor:
    """The probabilities of `indices`, summed over heads."""
    out = lse.new_zeros(indices.shape)
    for tokens in _token_blocks(q):
        queries = q[tokens].to(lse.dtype)
        blocks = _named_rows(indices, None, tokens, len(kv))
        for ids, part in zip(blocks, out[tokens].split(_KEYS, 1), strict=False):
            _, logits = _gather(queries, kv, kv_scale, ids, scale)
            part.copy_(_probabilities(logits, lse[tokens]).sum(1))
    return out


def _probabilities(logits: Tensor, lse: Tensor) -> Tensor:
    return logits.sub_(lse.clamp(min=torch.finfo(lse.dtype).min)[..., None]).exp_()


def _token_blocks(q: Tensor) -> Iterator[slice]:
    tokens, heads, dim = q.shape
    return runs(0, tokens, block_elements(q) // ((_KEYS + heads) * (dim + heads)))


def _named_rows(
    indices: Tensor | None, ranges: Tensor | None, tokens: slice, length: int
) -> Iterator[Tensor]:
    """The rows that these tokens attend to, in blocks; `length` stands for none."""
    if length == 0:
        return
    if indices is not None:
        for keys in runs(0, indices.shape[1], _KEYS):
            ids = indices[tokens, keys].long()
            yield ids.where((ids >= 0) & (ids < length), length)
    if ranges is not None:
        for start, end in ranges[tokens].long().clamp(0, length).permute(1, 2, 0)[..., None]:
            for keys in runs(0, int((end - start).max()), _KEYS):
                ids = start + torch.arange(keys.start, keys.stop, device=start.device)
                yield ids.where(ids < end, length)


def _gather(
    queries: Tensor, kv: Tensor, kv_scale: Tensor | None, ids: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The rows (tokens, keys, D) and their logits (tokens, H, keys)."""
    skipped = ids == len(kv)
    ids = ids.masked_fill(skipped, 0)
    rows = kv[ids].to(queries.dtype)
    if kv_scale is not None:
        rows.unflatten(2, (kv_scale.shape[1], -1)).mul_(kv_scale[ids][..., None])
    rows.masked_fill_(skipped[..., None], 0)
    return rows, (queries @ rows.mT).mul_(scale).masked_fill_(skipped[:, None], -torch.inf)
