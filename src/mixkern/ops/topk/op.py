"""The selection's registered op."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import use_kernels
from mixkern._core.ops import define_op
from mixkern.ops.topk import portable


def empty_indices(rows: Tensor, topk: int, *_: Any) -> Tensor:
    return rows.new_empty(rows.shape[0], topk, dtype=torch.int32)


@define_op("select_topk", fake=empty_indices, serves=["select_topk"])
def select(
    scores: Tensor, topk: int, start: Tensor | None, end: Tensor | None, backend: str
) -> Tensor:
    out = empty_indices(scores, topk)
    if use_kernels("select_topk", backend, scores):
        from mixkern.ops.topk.kernels.select import select

        select(scores, scores.shape[1], start, end, out)
    else:
        portable.select(scores, start, end, out)
    return out
