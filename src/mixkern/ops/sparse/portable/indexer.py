"""Indexer scores and their gradients, never holding tokens × heads × keys."""

import torch
from torch import Tensor

from mixkern.ops.sparse.portable import block_elements, in_window, runs, span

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
    for rows in runs(0, len(q), _tokens_per_block(q)):
        queries, gains = q[rows].to(dtype), scale * weights[rows, None].to(dtype)
        for keys in runs(*span(start, end, rows, len(k)), _KEYS):
            block = (gains @ (queries @ k[keys].to(dtype).T).relu_())[:, 0]
            if k_scale is not None:
                block *= k_scale[keys].to(dtype)
            seen = in_window(start, end, rows, torch.arange(keys.start, keys.stop, device=q.device))
            out[rows, keys] = block.where(seen, -torch.inf)


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    scale: float,
    k_scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, weights and k_scale, in grad's dtype."""
    dtype = grad.dtype
    dq, dk, dweights, dscale = map(grad.new_zeros, (q.shape, k.shape, weights.shape, (len(k),)))
    for rows in runs(0, len(q), _tokens_per_block(q)):
        queries, gains = q[rows].to(dtype), weights[rows, :, None].to(dtype)
        # A NaN reaches the gradients through `active` alone, so it stays inside its windows.
        finite_queries = _finite(queries).flatten(0, 1)
        for keys in runs(*span(start, end, rows, len(k)), _KEYS):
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
    return dq, dk, dweights, dscale


def _tokens_per_block(q: Tensor) -> int:
    return block_elements(q) // (max(q.shape[1], 1) * max(q.shape[2], _KEYS))


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)
