"""A router's choice of experts."""

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import (
    FLOATS,
    Arguments,
    check_choice,
    check_flag,
    check_float,
    check_int,
    wide,
)
from mixkern.ops.route import op, reference
from mixkern.ops.route.inputs import Rule


def route(
    logits: Tensor,
    topk: int,
    *,
    scoring: str = "softmax",
    normalize: bool = True,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Each token's `topk` experts and their weights, for `moe_experts`. No gradients.

    The best expert comes first. Among equals the lower id wins, and NaN ranks last.

    Args:
        logits: (T, E).
        scoring: "softmax" or "sigmoid", which turns the logits into scores.
        normalize: divide the chosen scores by their sum. With "softmax", that is a softmax over
            the chosen logits.
        scale: multiplies the weights last.
        bias: (E,). It is added to the scores for the choice, and not for the weights.
        groups, top_groups: cut the experts into `groups` equal runs, and choose only within the
            `top_groups` whose two best experts have the highest sum, as DeepSeek-V3 does.

    Returns:
        `expert_ids`, int64 (T, topk), and `expert_weights`, float32 (T, topk).
    """
    check_backend(backend)
    check_choice("scoring", scoring, ("softmax", "sigmoid"))
    check_flag("normalize", normalize)
    topk, scale = check_int("topk", topk, 1), check_float("scale", scale)
    groups, top_groups = check_int("groups", groups, 1), check_int("top_groups", top_groups, 1)
    args = Arguments()
    args.tensor("logits", logits, "T E", FLOATS)
    args.small("bias", bias, "E")
    E = logits.shape[1]
    if E % groups or (groups > 1 and 2 * groups > E):
        raise ValueError(f"groups is {groups}; it needs to cut E={E} into equal runs of 2 or more")
    if top_groups > groups:
        raise ValueError(f"top_groups is {top_groups}; it needs to be at most groups={groups}")
    if topk > (most := E // groups * top_groups):
        raise ValueError(f"topk is {topk}; it needs to be at most the {most} experts on offer")
    rule = Rule(topk, scoring, normalize, scale, groups, top_groups)
    with torch.no_grad():
        if backend == "reference":
            ids, weights = reference.route(logits, bias, *rule)
            return ids, weights.to(wide(logits.dtype))
        return op.choose_experts(logits, bias, rule, backend)
