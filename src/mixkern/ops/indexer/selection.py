"""Scoring and selecting together, a block of tokens at a time."""

import torch
from torch import Tensor

from mixkern._core.checks import MAX_KEYS, wide
from mixkern._core.portable import runs
from mixkern.ops.indexer import portable
from mixkern.ops.indexer.inputs import Indexer
from mixkern.ops.topk import portable as portable_topk
from mixkern.ops.topk.op import select

# Of indexer_topk's 512 MiB, the part that holds scores. Temporaries take the rest.
SCORE_BYTES = 1 << 28
BLOCK_KEYS = 1 << 23  # scored at once: one row's scores and temporaries must fit


def choose_keys(call: Indexer, out: Tensor, on_kernels: bool) -> None:
    q, k, weights, start, end, scale, k_scale = call
    # Padded rows let the selection kernel load vectors, whatever the number of keys.
    dtype, width = wide(q.dtype), min(max(len(k) + -len(k) % 32, 32), BLOCK_KEYS)
    step = min(len(q), SCORE_BYTES // (width * dtype.itemsize))
    workspace = q.new_empty(step, width, dtype=dtype)
    choose = _choose if len(k) <= BLOCK_KEYS else _choose_by_blocks
    for rows in runs(0, len(q), step):
        first, last = (None if edge is None else edge[rows] for edge in (start, end))
        inputs = Indexer(q[rows], k, weights[rows], first, last, scale, k_scale)
        choose(inputs, workspace[: rows.stop - rows.start], out[rows], on_kernels)


def _choose(inputs: Indexer, scores: Tensor, out: Tensor, on_kernels: bool) -> None:
    """Score into the first S columns of `scores`, and write the best indices to `out`."""
    _, k, _, start, end, _, _ = inputs
    if on_kernels:
        from mixkern.ops.indexer.kernels import forward
        from mixkern.ops.topk.kernels import select as topk_kernels

        forward.scores(*inputs, scores, False)  # no −inf fill
        topk_kernels.select(scores, len(k), start, end, out)
    else:
        portable.scores(*inputs, scores[:, : len(k)])
        portable_topk.select(scores[:, : len(k)], start, end, out)


def _choose_by_blocks(inputs: Indexer, scores: Tensor, out: Tensor, on_kernels: bool) -> None:
    """`_choose` for more keys than `scores` holds. Each block's winners meet the best so far."""
    q, k, weights, start, end, scale, k_scale = inputs
    topk, backend = out.shape[1], "triton" if on_kernels else "torch"
    # As MAX_KEYS, padding sorts last.
    best, best_scores = torch.full_like(out, MAX_KEYS), scores.new_zeros(out.shape)
    for keys in runs(0, len(k), BLOCK_KEYS):
        first, last = (
            None if edge is None else edge.clamp(keys.start, keys.stop) - keys.start
            for edge in (start, end)
        )
        factors = None if k_scale is None else k_scale[keys]
        block = Indexer(q, k[keys], weights, first, last, scale, factors)
        _choose(block, scores, out, on_kernels)
        rivals, order = torch.cat([best, (out + keys.start).where(out >= 0, MAX_KEYS)], 1).sort(1)
        their_scores = torch.cat([best_scores, scores.gather(1, out.clamp(min=0).long())], 1)
        their_scores = their_scores.gather(1, order)
        kept = select(their_scores, topk, None, (rivals < MAX_KEYS).sum(1), backend)
        kept = kept.long().remainder_(2 * topk)  # where it is padding, the last rival is too
        best, best_scores = rivals.gather(1, kept), their_scores.gather(1, kept)
    out.copy_(best.where(best < MAX_KEYS, -1))
