"""The scores, the choice and the weights. A program takes one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import Strided, read, strided
from mixkern._device.arithmetic import sigmoid
from mixkern._device.plans import allocate, launch, planned
from mixkern._device.ranks import rank_of
from mixkern.ops.route import inputs
from mixkern.ops.route.kernels import configs

LEAST_SUM = tl.constexpr(inputs.LEAST_SUM)
TAKEN = tl.constexpr(-(2**31))  # below every number's rank
NOBODY = tl.constexpr(2**31 - 1)


@triton.jit
def _best(ranks: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """The lowest id of the highest rank. A warp reduces integers in one instruction."""
    return tl.min(tl.where(ranks == tl.max(ranks), ids, NOBODY))


@triton.jit
def _in_best_groups(merits: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    """`merits` has a row for each group, and −inf where there is no expert."""
    groups, places = tl.arange(0, merits.shape[0]), tl.arange(0, merits.shape[1])[None, :]
    first = tl.max(merits, 1)
    place = tl.min(tl.where(merits == first[:, None], places, NOBODY), 1)
    ranks = rank_of(first + tl.max(tl.where(places == place[:, None], -float("inf"), merits), 1))
    for _ in range(RULE.top_groups):
        ranks = tl.where(groups == _best(ranks, groups), TAKEN, ranks)
    return (ranks == TAKEN)[:, None]


@triton.jit
def route_kernel(
    Ids: tl.tensor,
    Weights: tl.tensor,
    Logits: Strided,
    Bias: Strided,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    RULE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = TILES.groups
    EXPERTS: tl.constexpr = TILES.experts
    token = tl.program_id(0).to(tl.int64)
    groups, places = tl.arange(0, GROUPS)[:, None], tl.arange(0, EXPERTS)[None, :]
    experts, offered = groups * SIZE + places, (groups < RULE.groups) & (places < SIZE)
    logits = tl.where(offered, read(Logits, (token, experts), offered), -float("inf"))
    if RULE.scoring == "softmax":
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    else:
        scores = sigmoid(logits)
    merits = scores if RULE.groups > 1 else logits
    if Bias is not None:
        merits = scores + read(Bias, (experts,), offered)
    if RULE.groups > 1:
        offered &= _in_best_groups(
            tl.where(offered & (merits == merits), merits, -float("inf")), RULE
        )

    ranks, turns = tl.where(offered, rank_of(merits), TAKEN), tl.full(merits.shape, -1, tl.int32)
    for turn in range(RULE.topk):
        wins = offered & (experts == _best(ranks, experts))
        ranks, turns = tl.where(wins, TAKEN, ranks), tl.where(wins, turn, turns)
    if RULE.normalize:
        scores /= tl.sum(tl.where(turns >= 0, scores, 0.0)) + LEAST_SUM
    tl.store(Ids + token * RULE.topk + turns, experts, turns >= 0)
    tl.store(Weights + token * RULE.topk + turns, scores * scale, turns >= 0)


@planned
def forward(logits: Tensor, bias: Tensor | None, rule: inputs.Rule) -> tuple[Tensor, Tensor]:
    T, E = logits.shape
    ids = allocate(logits, T, rule.topk, dtype=torch.int64)
    weights = allocate(logits, T, rule.topk, dtype=torch.float32)
    tiles = configs.choose(E, rule.groups)
    launch(
        route_kernel,
        (T,),
        *(ids, weights, strided(logits), strided(bias), rule.scale, E // rule.groups, rule, tiles),
        num_warps=tiles.warps,
    )
    return ids, weights
