"""Context-parallel sparse attention: a token may name any row, so every rank gathers them all."""

from typing import Any

from torch import Tensor

from mixkern._core.backends import Backend
from mixkern._core.checks import FLOATS, FP8, Arguments, autocast
from mixkern._versions.torch import untraced
from mixkern.distributed.ranks import Group, Ranks, common
from mixkern.distributed.sharding import Sharding
from mixkern.ops.sparse_attention import sparse_attention as local_sparse_attention


@untraced
def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None = None,
    *,
    ranges: Tensor | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    v_dim: int | None = None,
    kv_scale: Tensor | None = None,
    return_lse: bool = False,
    return_target: bool = False,
    backend: Backend = "auto",
    group: Group = None,
) -> Tensor | tuple[Tensor, ...]:
    """`mixkern.sparse_attention` for this rank's tokens, on shards of `kv` and `kv_scale`.

    `indices` and `ranges` name rows of the whole `kv`.
    """
    options: dict[str, Any] = {
        "sinks": sinks,
        "scale": scale,
        "v_dim": v_dim,
        "return_lse": return_lse,
        "return_target": return_target,
        "backend": backend,
    }
    split = {"q": q, "kv": kv, "indices": indices, "ranges": ranges, "kv_scale": kv_scale}
    ranks = Ranks.of(group)
    sizes = ranks.agree("sparse_attention", 0, split, options)
    common(sizes, "q", "indices", "ranges")
    rows = common(sizes, "kv", "kv_scale")
    args = Arguments()
    args.main("q", q, "T H D")
    args.tensor("kv", kv, "S D", (*FLOATS, FP8))
    args.small("kv_scale", kv_scale, "S blocks")
    scales = [] if kv_scale is None else [kv_scale.detach()]
    kv, *scales = Sharding.of(ranks, "kv", rows).gather([autocast(kv), *scales], 0)
    kv_scale = scales[0] if scales else None
    return local_sparse_attention(q, kv, indices, ranges=ranges, kv_scale=kv_scale, **options)
