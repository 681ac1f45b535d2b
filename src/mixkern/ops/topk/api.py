"""Picking each token's best keys."""

from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import (
    FLOATS,
    Arguments,
    check_keys,
    check_topk,
)
from mixkern.ops.topk import op, reference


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
    topk = check_topk(topk)
    if backend == "reference":
        return reference.select_topk(scores, topk, start, end)
    return op.select(scores.detach(), topk, start, end, backend)
