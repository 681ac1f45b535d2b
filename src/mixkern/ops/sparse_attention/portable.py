"""Sparse attention by gathering a block of rows at a time into a running softmax."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mixkern._core.checks import wide
from mixkern._core.portable import block_elements, runs, widened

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
    blocks, dtype = [*_token_blocks(q)], wide(q.dtype)
    (sinks,) = widened(dtype, sinks)

    def attend(tokens: slice) -> tuple[Tensor, Tensor]:
        (queries,), lowest = widened(dtype, q[tokens]), torch.finfo(dtype).min
        sums = None
        for ids, skipped in _named_rows(indices, ranges, tokens, kv.shape[0]):
            rows, logits = _gather(queries, kv, kv_scale, ids, skipped, scale)
            peak = logits.amax(-1, keepdim=True).clamp(min=lowest if sums is None else sums[0])
            p = logits.sub_(peak).exp_()
            total, acc = p.sum(-1, keepdim=True), torch.bmm(p, rows.narrow(2, 0, v_dim))
            if sums is not None:
                decay = (sums[0] - peak).exp_()
                total, acc = total.addcmul_(sums[1], decay), acc.addcmul_(sums[2], decay)
            sums = peak, total, acc
        if sums is None:
            total = queries.new_zeros(*queries.shape[:2], 1)
            sums = total + lowest, total, total.repeat(1, 1, v_dim)
        peak, total, acc = sums
        lse = total.log().add_(peak).squeeze(2)
        if sinks is not None:
            # Relative to the peak logit, so that large logits cost no precision.
            total += (sinks.unsqueeze(1) - peak).exp_()
        return acc.div_(total.clamp_(min=1)), lse  # the peak adds 1, if there is any row

    if len(blocks) == 1:
        out, lse = attend(blocks[0])
        out, lse = out.to(q.dtype), lse.clone()  # the caller could not edit a view
    else:
        out, lse = q.new_empty(*q.shape[:2], v_dim), q.new_empty(q.shape[:2], dtype=dtype)
        for tokens in blocks:
            out[tokens], lse[tokens] = attend(tokens)
    return out, lse if sinks is None else lse.logaddexp(sinks)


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
        for ids, skipped in _named_rows(indices, ranges, tokens, len(kv)):
            rows, logits = _gather(queries, kv, kv_scale, ids, skipped, scale)
            p = _probabilities(logits, lse[tokens])
            dlogits = (dvalues @ rows[..., :v_dim].mT).sub_(delta[tokens, :, None]).mul_(p)
            dqueries.baddbmm_(dlogits.mul_(scale), rows)
            if dkv is not None:
                drows = dlogits.mT @ queries
                drows[..., :v_dim] += p.mT @ dvalues
                if skipped is not None:
                    drows.masked_fill_(skipped[..., None], 0)
                dkv.index_add_(0, ids.flatten(), drows.flatten(0, 1))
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
        for named, part in zip(blocks, out[tokens].split(_KEYS, 1), strict=False):
            _, logits = _gather(queries, kv, kv_scale, *named, scale)
            part.copy_(_probabilities(logits, lse[tokens]).sum(1))
    return out


def _probabilities(logits: Tensor, lse: Tensor) -> Tensor:
    return logits.sub_(lse.clamp(min=torch.finfo(lse.dtype).min)[..., None]).exp_()


def _token_blocks(q: Tensor) -> Iterator[slice]:
    tokens, heads, dim = q.shape
    return runs(0, tokens, block_elements(q) // ((_KEYS + heads) * (dim + heads)))


def _named_rows(
    indices: Tensor | None, ranges: Tensor | None, tokens: slice, length: int
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """The rows that these tokens attend to, in blocks, and which of them to skip, if any."""
    if length == 0:
        return
    if indices is not None:
        for keys in runs(0, indices.shape[1], _KEYS):
            named = indices[tokens, keys].long()
            ids = named.clamp(0, length - 1)
            # Only a CPU can look without a stall.
            yield ids, None if ids.is_cpu and ids.equal(named) else ids != named
    if ranges is not None:
        for run in ranges[tokens].long().clamp(0, length).unbind(1):
            start, end = run.chunk(2, 1)
            widths = [last - first for first, last in run.tolist()]
            for keys in runs(0, max(widths), _KEYS):
                ids = start + torch.arange(keys.start, keys.stop, device=start.device)
                if keys.stop <= min(widths):
                    yield ids, None
                else:
                    yield ids.clamp(max=length - 1), ids >= end


def _gather(
    queries: Tensor,
    kv: Tensor,
    kv_scale: Tensor | None,
    ids: Tensor,
    skipped: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The rows (tokens, keys, D) and their logits (tokens, H, keys)."""
    # On a CPU, indexing copies an element at a time.
    (rows,) = widened(queries.dtype, torch.embedding(kv, ids) if kv.is_cpu else kv[ids])
    if kv_scale is not None:
        rows.unflatten(2, (kv_scale.shape[1], -1)).mul_(kv_scale[ids][..., None])
    if skipped is None:
        return rows, torch.bmm(queries, rows.mT).mul_(scale)
    logits = torch.bmm(queries, rows.masked_fill_(skipped.unsqueeze(2), 0).mT).mul_(scale)
    return rows, logits.masked_fill_(skipped.unsqueeze(1), -torch.inf)
