"""Picking each token's best keys."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend, use_kernels
from mixkern._core.checks import FLOATS, MAX_KEYS, Arguments, check_int, check_keys, wide
from mixkern._core.ops import register
from mixkern._core.portable import runs
from mixkern.ops.indexer import portable as portable_indexer
from mixkern.ops.indexer import reference as indexer_reference
from mixkern.ops.indexer.api import check_indexer, kernel_limit
from mixkern.ops.topk import portable as portable_topk
from mixkern.ops.topk import reference

# Of indexer_topk's 512 MiB, the part that holds scores. Temporaries take the rest.
_SCORE_BYTES = 1 << 28
_BLOCK_KEYS = 1 << 23  # scored at once: one row's scores and temporaries must fit

# q, k, weights, start, end, scale and k_scale
_IndexerInputs = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, float, Tensor | None]


def select_topk(
    scores: Tensor,
    topk: int,
    start: Tensor | None = None,
    end: Tensor | None = None,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """The indices of each row's `topk` largest scores. Exact and deterministic.

    Ties go to the smaller index, −0 equals 0 and NaN ranks as −inf. A window of at most `topk`
    keys gives all of them, whatever their scores.

    Args:
        scores: (T, S). Autocast leaves them alone.
        topk: at least 1.
        start, end: (T,). Row t chooses among `start[t] <= s < end[t]`, clipped to 0..S.
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        int32 (T, topk), in ascending order and padded with −1.
    """
    check_backend(backend)
    args = Arguments()
    args.tensor("scores", scores, "T S", FLOATS)
    args.index("start", start, "T")
    args.index("end", end, "T")
    check_keys("scores", scores.shape[1])
    topk = _check_topk(topk)
    if backend == "reference":
        return reference.select_topk(scores, topk, start, end)
    return _select(scores.detach(), topk, start, end, backend)


def indexer_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    start: Tensor | None = None,
    end: Tensor | None = None,
    *,
    scale: float | None = None,
    k_scale: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """`select_topk` of `indexer_scores`, in at most 512 MiB beyond the result, for any T and S.

    The arguments are those two functions'. Each backend is exact on its own scores, so backends
    may differ on near-ties.

    Returns:
        int32 (T, topk), in ascending order and padded with −1.
    """
    q, k, scale = check_indexer(q, k, weights, start, end, scale, k_scale, backend)
    topk = _check_topk(topk)
    with torch.no_grad():
        if backend == "reference":
            scores = indexer_reference.indexer_scores(q, k, weights, start, end, scale, k_scale)
            return reference.select_topk(scores, topk, start, end)
        return _score_and_select(q, topk, k, weights, start, end, scale, k_scale, backend)


def _check_topk(topk: int) -> int:
    topk = check_int("topk", topk, least=1)
    if topk > MAX_KEYS:
        raise ValueError(f"topk is {topk}; it needs to be at most {MAX_KEYS}")
    return topk


def _empty_indices(rows: Tensor, topk: int, *_: Any) -> Tensor:
    return rows.new_empty(rows.shape[0], topk, dtype=torch.int32)


@register("select_topk", fake=_empty_indices)
def _select(
    scores: Tensor, topk: int, start: Tensor | None, end: Tensor | None, backend: str
) -> Tensor:
    out = _empty_indices(scores, topk)
    if use_kernels("select_topk", backend, scores):
        from mixkern.ops.topk.kernels import select as kernels

        kernels.select(scores, scores.shape[1], start, end, out)
    else:
        portable_topk.select(scores, start, end, out)
    return out


@register("indexer_topk", fake=_empty_indices)
def _score_and_select(
    q: Tensor,
    topk: int,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    scale: float,
    k_scale: Tensor | None,
    backend: str,
) -> Tensor:
    on_kernels = use_kernels("indexer_topk", backend, q, kernel_limit(q))
    out = _empty_indices(q, topk)
    # Padded rows let the selection kernel load vectors, whatever the number of keys.
    dtype, width = wide(q.dtype), min(max(len(k) + -len(k) % 32, 32), _BLOCK_KEYS)
    step = min(len(q), _SCORE_BYTES // (width * dtype.itemsize))
    workspace = q.new_empty(step, width, dtype=dtype)
    choose = _choose if len(k) <= _BLOCK_KEYS else _choose_by_blocks
    for rows in runs(0, len(q), step):
        first, last = (None if edge is None else edge[rows] for edge in (start, end))
        inputs = (q[rows], k, weights[rows], first, last, scale, k_scale)
        choose(inputs, workspace[: rows.stop - rows.start], out[rows], on_kernels)
    return out


def _choose(inputs: _IndexerInputs, scores: Tensor, out: Tensor, on_kernels: bool) -> None:
    """Score into the first S columns of `scores`, and write the best indices to `out`."""
    _, k, _, start, end, _, _ = inputs
    if on_kernels:
        from mixkern.ops.indexer.kernels import forward as indexer_kernels
        from mixkern.ops.topk.kernels import select as topk_kernels

        indexer_kernels.scores(*inputs, scores, False)  # no −inf fill
        topk_kernels.select(scores, len(k), start, end, out)
    else:
        portable_indexer.scores(*inputs, scores[:, : len(k)])
        portable_topk.select(scores[:, : len(k)], start, end, out)


def _choose_by_blocks(
    inputs: _IndexerInputs, scores: Tensor, out: Tensor, on_kernels: bool
) -> None:
    """`_choose` for more keys than `scores` holds. Each block's winners meet the best so far."""
    q, k, weights, start, end, scale, k_scale = inputs
    topk, backend = out.shape[1], "triton" if on_kernels else "torch"
    # As MAX_KEYS, padding sorts last.
    best, best_scores = torch.full_like(out, MAX_KEYS), scores.new_zeros(out.shape)
    for keys in runs(0, len(k), _BLOCK_KEYS):
        first, last = (
            None if edge is None else edge.clamp(keys.start, keys.stop) - keys.start
            for edge in (start, end)
        )
        factors = None if k_scale is None else k_scale[keys]
        _choose((q, k[keys], weights, first, last, scale, factors), scores, out, on_kernels)
        rivals, order = torch.cat([best, (out + keys.start).where(out >= 0, MAX_KEYS)], 1).sort(1)
        their_scores = torch.cat([best_scores, scores.gather(1, out.clamp(min=0).long())], 1)
        their_scores = their_scores.gather(1, order)
        kept = _select(their_scores, topk, None, (rivals < MAX_KEYS).sum(1), backend)
        kept = kept.long().remainder_(2 * topk)  # where it is padding, the last rival is too
        best, best_scores = rivals.gather(1, kept), their_scores.gather(1, kept)
    out.copy_(best.where(best < MAX_KEYS, -1))
