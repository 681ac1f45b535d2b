"""Context-parallel attention: each rank fetches the keys that its queries can see."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import Backend, use_kernels
from mixkern._core.checks import Arguments
from mixkern._core.masks import FAR, check_bias, check_bounds, check_window
from mixkern._versions.torch import untraced
from mixkern.distributed.exchange import exchange
from mixkern.distributed.ranks import Group, Ranks, common
from mixkern.distributed.sharding import Sharding, end_to_end
from mixkern.ops.attention import attention as local_attention


@untraced
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | tuple[int, int] | None = None,
    sinks: Tensor | None = None,
    smooth_softmax: bool = False,
    softcap: float | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
    kv_start: int | Tensor | None = None,
    kv_end: int | Tensor | None = None,
    q_offset: int | Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: Backend = "auto",
    group: Group = None,
) -> Any:
    """`mixkern.attention` on shards of q, k and v. The output and lse are sharded like q.

    `bias`, `kv_start`, `kv_end` and `q_offset` describe the whole sequence, alike on every rank.
    With `dropout`, every piece of the queries gets a mask of its own, however the ranks are seeded.
    """
    options: dict[str, Any] = {
        "causal": causal,
        "window": window,
        "sinks": sinks,
        "smooth_softmax": smooth_softmax,
        "softcap": softcap,
        "scale": scale,
        "dropout": dropout,
        "return_lse": return_lse,
        "deterministic": deterministic,
        "backend": backend,
    }
    placed = {"bias": bias, "kv_start": kv_start, "kv_end": kv_end, "q_offset": q_offset}
    ranks = Ranks.of(group)
    sizes = ranks.agree("attention", 1, {"q": q, "k": k, "v": v}, options | placed)
    queries = Sharding.of(ranks, "q", common(sizes, "q"))
    keys = Sharding.of(ranks, "k", common(sizes, "k", "v"))
    args = Arguments()
    q = args.main("q", q, "B Tq Hq D")
    k = args.main("k", k, "B Tk Hkv D")
    v = args.main("v", v, "B Tk Hkv Dv")
    args.small("bias", bias, None)
    B, Tq, Tk = len(q), queries.total, keys.total
    if bias is not None:
        bias = check_bias(bias, (B, q.shape[2], Tq, Tk))
    start, end, offset = check_bounds(args, Tq, Tk, kv_start, kv_end, q_offset)
    start, end = _clipped(start, 0, Tk), _clipped(end, 0, Tk)
    offset = end - Tq if offset is None else _clipped(offset, -FAR, FAR)
    left, right = check_window(causal, window)
    starts, ends, offsets = (_values(bound) for bound in (start, end, offset))

    def seen(piece: range) -> range:
        first = max(piece.start + min(offsets) - left, min(starts))
        last = min(piece.stop + max(offsets) + right, max(ends))
        return range(first, last) if piece and first < last else range(0)

    if backend == "triton":  # a piece that is too large for the kernels raises on every rank
        for piece in queries.pieces:
            extent = {"B × Tq × Hq": B * len(piece) * q.shape[2], "Tk": len(seen(piece))}
            use_kernels("attention", backend, q, {"D": q.shape[3], "Dv": v.shape[3], **extent})

    wanted = [_joined(*map(seen, queries.held(rank))) for rank in range(ranks.size)]
    k, v = exchange(keys.route(1, wanted), [k, v])

    def pass_over(others: int) -> None:
        """Use up the seeds of other ranks' pieces, since the ranks' generators may be alike."""
        for _ in range(others * len(queries.mine) if dropout else 0):
            local_attention(q[:0], k[:0, :0], v[:0, :0], dropout=dropout, backend=backend)

    results = []
    pass_over(ranks.me)
    for piece, part in zip(queries.mine, queries.split(q, 1), strict=True):
        run = seen(piece)
        shift = next((n for there, n in end_to_end(wanted[ranks.me]) if run.start in there), 0)
        here = slice(run.start + shift, run.stop + shift)
        result = local_attention(
            *(part, k[:, here], v[:, here]),
            bias=None if bias is None else _cut(_cut(bias, 2, piece), 3, run),
            kv_start=None if kv_start is None else start - run.start,
            kv_end=None if kv_end is None else end - run.start,
            q_offset=offset + (piece.start - run.start),
            **options,
        )
        results.append(result)
    pass_over(ranks.size - 1 - ranks.me)
    if not return_lse:
        return torch.cat(results, 1)
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs, 1), torch.cat(lses, 2)


def _clipped(bound: int | Tensor, least: int, most: int) -> int | Tensor:
    return bound.long().clamp(least, most) if isinstance(bound, Tensor) else bound


def _values(bound: int | Tensor) -> list[int]:
    return (bound.tolist() or [0]) if isinstance(bound, Tensor) else [bound]


def _joined(early: range, late: range) -> list[range]:
    """The same keys, with none named twice."""
    return (
        [range(early.start, late.stop)]
        if early and late and late.start <= early.stop
        else [early, late]
    )


def _cut(bias: Tensor, dim: int, run: range) -> Tensor:
    return bias if bias.shape[dim] == 1 else bias.narrow(dim, run.start, len(run))
