"""Training the indexer to imitate attention."""

import torch
from torch import Tensor

from mixkern._core.backends import Backend
from mixkern._core.checks import FLOATS, INDICES, Arguments, wide
from mixkern.ops.indexer import reference
from mixkern.ops.indexer.api import check_indexer, score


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
    q, k, scale = check_indexer(q, k, weights, None, None, scale, None, backend)
    dtype = wide(q.dtype)
    if backend == "reference":
        return reference.indexer_loss(q, k, weights, indices, target.detach(), scale).to(dtype)

    target = target.detach().to(dtype).where((indices >= 0) & (indices < k.shape[0]), 0)
    mass = target.sum(1, keepdim=True)
    target = target / mass.where(mass != 0, 1)
    scores = score(q, k, weights, None, None, indices, scale, None, backend)
    log_p = scores.where(mass != 0, 0).log_softmax(1).where(target != 0, 0)
    return (torch.xlogy(target, target) - target * log_p).sum() / max(q.shape[0], 1)
