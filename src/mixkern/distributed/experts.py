"""Expert parallelism: each token visits the ranks that hold its experts."""

from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mixkern._core.backends import Backend, use_kernels
from mixkern._core.checks import FLOATS, INDICES, Arguments, check_rows, wide
from mixkern._versions.torch import untraced
from mixkern.distributed.exchange import Route, Side, exchange
from mixkern.distributed.ranks import Group, Ranks, common
from mixkern.ops.moe import moe_experts as local_moe_experts
from mixkern.ops.quant import Float8Cache, GroupedTensor, PackedWeight


@untraced
def moe_experts(
    hidden: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_up: Tensor | GroupedTensor | PackedWeight,
    w_down: Tensor | GroupedTensor | PackedWeight,
    *,
    activation: str = "swiglu",
    limit: float | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    fp8: bool = False,
    cache: Float8Cache | None = None,
    backend: Backend = "auto",
    group: Group = None,
) -> Tensor:
    """`mixkern.moe_experts` for this rank's tokens, of which there may be any number.

    The weights and biases are this rank's experts, one or more. `expert_ids` counts through all
    the ranks' experts, rank 0's first.
    """
    options: dict[str, Any] = {
        "activation": activation,
        "limit": limit,
        "fp8": fp8,
        "backend": backend,
    }
    routing = {"hidden": hidden, "expert_ids": expert_ids, "expert_weights": expert_weights}
    weights: dict[str, Any] = {"w_up": w_up, "w_down": w_down, "b_up": b_up, "b_down": b_down}
    ranks = Ranks.of(group)
    sizes = ranks.agree("moe_experts", 0, routing | weights, options)
    common(sizes, *routing)
    experts = common(sizes, *weights)
    if 0 in experts:
        raise ValueError(f"w_up has {experts} experts on the ranks; it needs some on each")
    args = Arguments()
    hidden = args.main("hidden", hidden, "T D")
    args.tensor("expert_ids", expert_ids, "T k", INDICES)
    args.tensor("expert_weights", expert_weights, "T k", FLOATS)
    if backend == "triton":
        use_kernels("moe_experts", backend, hidden, {"E": max(experts)})

    # A token goes to a rank once, however many of its experts are there.
    firsts = list(accumulate(experts, initial=0))
    visits = torch.stack(
        [((a <= expert_ids) & (expert_ids < b)).any(1) for a, b in pairwise(firsts)]
    )
    tokens, sent = visits.nonzero()[:, 1], visits.sum(1)
    # Every rank learns all the counts, so that too many arrivals at one raise on all.
    table = sent.new_empty(ranks.size, ranks.size)
    dist.all_to_all_single(table, sent.repeat(ranks.size, 1), group=ranks.group)
    table = table.cpu()
    check_rows("expert_ids, on the busiest rank,", int(table.sum(0).max()) * args.sizes["k"])
    counts, arriving = table[ranks.me].tolist(), table[:, ranks.me].tolist()
    route = Route(ranks, 0, _in_rank_order(counts), _in_rank_order(arriving), one_to_one=True)

    rows = [x.index_select(0, tokens) for x in (hidden, expert_ids, expert_weights)]
    guests, ids, gains = exchange(route, rows)
    ids = ids - firsts[ranks.me]  # another rank's expert is now out of range
    results = local_moe_experts(guests, ids, gains, **weights, **options, cache=cache)
    (results,) = exchange(route.back(), [results])
    out = hidden.new_zeros(hidden.shape, dtype=wide(hidden.dtype))
    # Rank by rank: a GPU sums repeated indices in any order, and a checkpoint's second pass
    # could then route the next layer's tokens differently.
    for places, part in zip(tokens.split(counts), results.split(counts), strict=True):
        out.index_add_(0, places, part.to(out.dtype))
    return out.to(hidden.dtype)


def _in_rank_order(counts: list[int]) -> Side:
    cuts = list(accumulate(counts, initial=0))
    return Side(cuts[-1], [[range(start, stop)] for start, stop in pairwise(cuts)])
