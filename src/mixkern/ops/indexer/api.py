"""The indexer: a cheap score for every pair of token and key."""

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import (
    FLOATS,
    FP8,
    INDICES,
    Arguments,
    check_float,
    check_keys,
    check_topk,
    wide,
)
from mixkern._core.replay import replayed
from mixkern.ops.indexer import op, reference
from mixkern.ops.indexer.inputs import Indexer
from mixkern.ops.topk.reference import select_topk as exact_topk


@replayed
def indexer_scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None = None,
    end: Tensor | None = None,
    *,
    scale: float | None = None,
    k_scale: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Score every key for every token: `scale · Σ_h weights[t, h] · relu(q[t, h] · k[s])`.

    Args:
        q: (T, H, D), float or FP8 E4M3. Fold an FP8 q's scale into `weights`.
        k: (S, D), of q's dtype.
        weights: (T, H), of any sign.
        start, end: (T,). Token t sees keys `start[t] <= s < end[t]`, clipped to 0..S.
        scale: defaults to (D · H)^-½.
        k_scale: (S,), the positive scale of each quantized key. It multiplies that key's scores.
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        float32 (T, S), with −inf outside each window. FP8 inputs get no gradient.
    """
    call = _check(q, k, weights, start, end, scale, k_scale, backend)
    if backend == "reference":
        return reference.indexer_scores(*call).to(wide(call.q.dtype))
    return op.score(call.inputs, call, backend, None)


def indexer_loss(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    indices: Tensor,
    target: Tensor,
    *,
    scale: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The mean over tokens of KL(`target` ‖ softmax of the indexer's scores at `indices`).

    Args:
        q, k, weights, scale: as in `indexer_scores`, but not FP8.
        indices: (T, K) keys. Those outside 0..S−1 are skipped.
        target: (T, K), not negative, such as `sparse_attention(return_target=True)` gives. Each row
            is normalised over its valid indices, and one with no mass counts as 0. No gradient.
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        A float32 scalar, which is 0 for no tokens.
    """
    args = Arguments()
    args.tensor("q", q, "T H D", FLOATS)
    args.tensor("indices", indices, "T K", INDICES)
    args.tensor("target", target, "T K", FLOATS)
    call = _check(q, k, weights, None, None, scale, None, backend)
    dtype = wide(call.q.dtype)
    if backend == "reference":
        loss = reference.indexer_loss(call.q, call.k, weights, indices, target.detach(), call.scale)
        return loss.to(dtype)

    target = target.detach().to(dtype).where((indices >= 0) & (indices < k.shape[0]), 0)
    mass = target.sum(1, keepdim=True)
    target = target / mass.where(mass != 0, 1)
    scores = op.score(call.inputs, call, backend, indices)
    log_p = scores.where(mass != 0, 0).log_softmax(1).where(target != 0, 0)
    return (torch.xlogy(target, target) - target * log_p).sum() / max(q.shape[0], 1)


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
    """`select_topk` of `indexer_scores`, without holding all the scores.

    For a `topk` of up to 32,768, it takes at most 512 MiB beyond the result, for any T and S.
    The arguments are those two functions'. Each backend is exact on its own scores, so backends
    may differ on near-ties.

    Returns:
        int32 (T, topk), in ascending order and padded with −1.
    """
    call = _check(q, k, weights, start, end, scale, k_scale, backend)
    topk = check_topk(topk)
    with torch.no_grad():
        if backend == "reference":
            return exact_topk(reference.indexer_scores(*call), topk, start, end)
        return op.score_and_select(call, backend, topk)


def _check(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    scale: float | None,
    k_scale: Tensor | None,
    backend: str,
) -> Indexer:
    check_backend(backend)
    args = Arguments()
    q = args.main("q", q, "T H D", (*FLOATS, FP8))
    k = args.main("k", k, "S D", (*FLOATS, FP8))
    args.tensor("weights", weights, "T H", FLOATS)
    args.index("start", start, "T")
    args.index("end", end, "T")
    args.small("k_scale", k_scale, "S")
    check_keys("k", k.shape[0])
    _, heads, dim = q.shape
    if heads == 0 or dim == 0:
        raise ValueError(f"q has shape {tuple(q.shape)}; it needs H and D of at least 1")
    scale = (heads * dim) ** -0.5 if scale is None else check_float("scale", scale)
    if q.dtype == FP8:
        q, k = q.detach(), k.detach()
    return Indexer(q, k, weights, start, end, scale, k_scale)
