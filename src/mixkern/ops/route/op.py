"""The router's registered op."""

import torch
from torch import Tensor

from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.ops import define_op
from mixkern.ops.route import portable
from mixkern.ops.route.inputs import Rule

MAX_EXPERTS = 4096  # a program holds a token's scores


def _blank(logits: Tensor, bias: Tensor | None, rule: Rule, backend: str) -> tuple[Tensor, Tensor]:
    ids = logits.new_empty(logits.shape[0], rule.topk, dtype=torch.int64)
    return ids, logits.new_empty(ids.shape, dtype=wide(logits.dtype))


@define_op("route", fake=_blank, serves=["route"], limits={"E": MAX_EXPERTS})
def choose_experts(
    logits: Tensor, bias: Tensor | None, rule: Rule, backend: str
) -> tuple[Tensor, Tensor]:
    if use_kernels("route", backend, logits, {"E": logits.shape[1]}) and len(logits):
        from mixkern.ops.route.kernels import route

        return route.forward(logits, bias, rule)
    return portable.forward(logits, bias, rule)
