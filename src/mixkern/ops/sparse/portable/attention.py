"""Sparse attention by gathering a block of rows at a time into a running softmax."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mixkern._core.checks import wide
from mixkern.ops.sparse.portable import block_elements, runs

_KEYS = 256  # gathered at once for each token


def forward(
    q: Tensor,
    kv: Tensor,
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
        top = queries.new_full((*queries.shape[:2], 1), torch.finfo(dtype).min)
        total, acc = torch.zeros_like(top), queries.new_zeros(out[tokens].shape)
        for ids in _named_rows(indices, ranges, tokens, len(kv)):
            rows, logits = _gather(queries, kv, ids, scale)
            previous, top = top, top.maximum(logits.amax(-1, keepdim=True))
            p, fade = logits.sub_(top).exp_(), (previous - top).exp()
            total = total * fade + p.sum(-1, keepdim=True)
            acc.mul_(fade).baddbmm_(p, rows[..., :v_dim])
        log_total = total.log()
        if sinks is not None:
            # Relative to the top logit, so that large logits cost no precision.
            log_total = log_total.logaddexp(sinks.to(dtype)[:, None] - top)
        empty = total == 0
        out[tokens] = acc * (-log_total).exp().masked_fill(empty, 0)
        lse[tokens] = (top + total.log())[..., 0]
    return out, lse if sinks is None else lse.logaddexp(sinks.to(dtype))


def backward(
    dout: Tensor,
    dlse: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None,
    ranges: Tensor | None,
    sinks: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, kv and (in lse's dtype) the sinks."""
    dtype, v_dim = lse.dtype, out.shape[2]
    dq, dsinks = q.new_empty(q.shape), lse.new_zeros(q.shape[1])
    dkv = lse.new_zeros(len(kv) + 1, kv.shape[1])  # the last row takes the skipped indices
    for tokens in _token_blocks(q):
        queries, dvalues = q[tokens].to(dtype), dout[tokens].to(dtype)
        shift = lse[tokens].clamp(min=torch.finfo(dtype).min)
        delta = (dvalues * out[tokens]).sum(-1) - dlse[tokens]
        dqueries = queries.new_zeros(queries.shape)
        for ids in _named_rows(indices, ranges, tokens, len(kv)):
            rows, logits = _gather(queries, kv, ids, scale)
            p = logits.sub_(shift[..., None]).exp_()
            dlogits = (dvalues @ rows[..., :v_dim].mT).sub_(delta[..., None]).mul_(p).mul_(scale)
            dqueries.baddbmm_(dlogits, rows)
            drows = dlogits.mT @ queries
            drows[..., :v_dim] += p.mT @ dvalues
            dkv.index_add_(0, ids.flatten(), drows.flatten(0, 1))
        dq[tokens] = dqueries
        if sinks is not None:
            share = (sinks.to(dtype) - shift).exp().masked_fill(sinks == torch.inf, 1)
            dsinks -= (share * delta).sum(0)
    return dq, dkv[:-1].to(kv.dtype), dsinks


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


def _gather(queries: Tensor, kv: Tensor, ids: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The rows (tokens, keys, D) and their logits (tokens, H, keys)."""
    skipped = ids == len(kv)
    rows = kv[ids.masked_fill(skipped, 0)].masked_fill_(skipped[..., None], 0).to(queries.dtype)
    return rows, (queries @ rows.mT).mul_(scale).masked_fill_(skipped[:, None], -torch.inf)
