"""Indexer scores and their gradients, never holding tokens × heads × keys."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.checks import wide
from mixkern._core.portable import block_elements, in_window, runs, span, widened

_KEYS = 1024  # in a block


def scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    scale: float,
    k_scale: Tensor | None,
    out: Tensor,
) -> None:
    dtype = out.dtype
    out.fill_(-torch.inf)
    for rows in runs(0, q.shape[0], _tokens_per_block(q)):
        queries, gains = widened(dtype, q[rows], weights[rows, None])
        gains, (first, last, differ) = scale * gains, span(start, end, rows, k.shape[0])
        for keys in runs(first, last, _KEYS):
            block = torch.bmm(gains, F.linear(queries, k[keys].to(dtype)).relu_()).squeeze(1)
            if k_scale is not None:
                block *= k_scale[keys].to(dtype)
            if differ:
                places = torch.arange(keys.start, keys.stop, device=q.device)
                block = block.where(in_window(start, end, rows, places), -torch.inf)
            out[rows, keys] = block


def scores_at(q: Tensor, k: Tensor, weights: Tensor, indices: Tensor, scale: float) -> Tensor:
    dtype = wide(q.dtype)
    out = torch.full(indices.shape, -torch.inf, dtype=dtype, device=q.device)
    for rows, slots, _, keys, valid in _chosen_keys(q, k, indices):
        active = (q[rows].to(dtype) @ keys.mT).relu_()
        block = (weights[rows, None].to(dtype) @ active)[:, 0]
        out[rows, slots] = (scale * block).where(valid, -torch.inf)
    return out


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    indices: Tensor | None,
    scale: float,
    k_scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q (in its dtype), k, weights and k_scale. FP8 gets empty ones."""
    dq, dk, dweights, dscale = map(grad.new_zeros, (q.shape, k.shape, weights.shape, (len(k),)))
    if indices is None:
        _add_windows((dq, dk, dweights, dscale), grad, q, k, weights, start, end, scale, k_scale)
    else:
        _add_chosen((dq, dk, dweights), grad, q, k, weights, indices, scale)
    if q.dtype == torch.float8_e4m3fn:
        return q.new_empty(0), grad.new_empty(0), dweights, dscale
    return dq.to(q.dtype), dk, dweights, dscale


def _add_chosen(
    sums: tuple[Tensor, ...],
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    indices: Tensor,
    scale: float,
) -> None:
    dq, dk, dweights = sums
    for rows, slots, ids, keys, valid in _chosen_keys(q, k, indices):
        queries, gains = q[rows].to(grad.dtype), weights[rows, :, None].to(grad.dtype)
        active = (queries @ keys.mT).relu_().masked_fill_(~valid[:, None], 0)
        dscores = (scale * grad[rows, slots]).where(valid, 0)[:, None]
        dweights[rows] += (active @ dscores.mT)[..., 0]
        dlogits = torch.where(active > 0, gains * dscores, active)
        dq[rows] += dlogits @ keys
        dk.index_add_(0, ids.flatten(), (dlogits.mT @ _finite(queries)).flatten(0, 1))


def _chosen_keys(
    q: Tensor, k: Tensor, indices: Tensor
) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor]]:
    """Blocks of `indices`: tokens, slots, safe indices, keys (zeros if skipped) and validity."""
    if len(k) == 0:
        return
    for rows in runs(0, len(q), block_elements(q) // (_KEYS * (q.shape[1] + q.shape[2]))):
        for slots in runs(0, indices.shape[1], _KEYS):
            valid = (indices[rows, slots] >= 0) & (indices[rows, slots] < len(k))
            ids = indices[rows, slots].where(valid, 0)
            yield rows, slots, ids, k[ids].to(wide(q.dtype)).where(valid[..., None], 0), valid


def _add_windows(
    sums: tuple[Tensor, ...],
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    scale: float,
    k_scale: Tensor | None,
) -> None:
    (dq, dk, dweights, dscale), dtype = sums, grad.dtype
    for rows in runs(0, len(q), _tokens_per_block(q)):
        queries, gains = q[rows].to(dtype), weights[rows, :, None].to(dtype)
        # A NaN reaches the gradients through `active` alone, so it stays inside its windows.
        finite_queries = _finite(queries).flatten(0, 1)
        for keys in runs(*span(start, end, rows, len(k))[:2], _KEYS):
            block = k[keys].to(dtype)
            seen = in_window(start, end, rows, torch.arange(keys.start, keys.stop, device=q.device))
            hidden = ~seen[:, None]
            active = (queries @ block.T).relu_().masked_fill_(hidden, 0)
            dscores = scale * grad[rows, None, keys]
            if k_scale is not None:
                dscale[keys] += (dscores * (gains.mT @ active)).masked_fill_(hidden, 0).sum((0, 1))
                dscores *= k_scale[keys].to(dtype)
            dweights[rows] += (active @ dscores.masked_fill_(hidden, 0).mT)[..., 0]
            dlogits = torch.where(active > 0, gains * dscores, active)
            dq[rows] += dlogits @ _finite(block)
            dk[keys] += dlogits.flatten(0, 1).T @ finite_queries


def _tokens_per_block(q: Tensor) -> int:
    return block_elements(q) // (max(q.shape[1], 1) * max(q.shape[2], _KEYS))


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)
