"""A layer of experts as separate steps on its routed tokens, with any activation, and with LoRA.

No step reads a value on the host. With frozen weights, the one wide tensor kept for the backward
pass is the up projection's result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mixkern._core.autograd import Needs, Tensors, differentiable
from mixkern._core.checks import autocast
from mixkern.ops.glu import glu
from mixkern.ops.moe import grouped_matmul

GPT_OSS_SLOPE = 1.702


class Update(NamedTuple):
    """Expert e's weight gains scale · b[e] · a[e]."""

    a: Tensor  # (E, rank, K)
    b: Tensor  # (E, N, rank)
    scale: float


class Projection(NamedTuple):
    weight: Any  # (E, N, K), plain or packed
    bias: Tensor | None
    updates: Sequence[Update]


class _Routes(NamedTuple):
    """Rows are the slots (token, choice), sorted by expert."""

    sizes: Tensor  # (E,)
    owners: Tensor  # each row's expert
    tokens: Tensor  # each row's token
    rows: Tensor  # (T, k)


def run(
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    activation: Callable[[Tensor], Tensor],
    norm: Callable[[Tensor, Tensor], Tensor] | None,
) -> Tensor:
    """`norm` takes the down projection's rows and their experts."""
    hidden, count = autocast(hidden), up.weight.shape[0]
    held = (ids >= 0) & (ids < count)  # expert parallelism marks other ranks' slots so
    owners, slots = ids.where(held, count).flatten().sort(stable=True)
    sizes = torch.searchsorted(owners, torch.arange(count + 1, device=ids.device)).diff()
    rows = slots.argsort().view(ids.shape)
    routes = _Routes(sizes, owners.clamp(max=count - 1), slots // ids.shape[1], rows)
    weights = weights.where(held, 0)
    by_row = weights.flatten().gather(0, slots)[:, None]

    wide = _project(up, routes, lambda x: _gather((x,), routes.rows, routes.tokens, x), hidden)
    if norm is not None:
        y = norm(_project(down, routes, activation, wide), routes.owners) * by_row
        return _combine((y,), routes.tokens, routes.rows, y)

    def weighted(x: Tensor, by_row: Tensor) -> Tensor:
        return (activation(x) * by_row).to(x.dtype)

    # The routing weights come before this product, so that their gradient needs no result of it.
    y = _project(down._replace(bias=None), routes, weighted, wide, by_row)
    out = _combine((y,), routes.tokens, routes.rows, y)
    if down.bias is None:
        return out
    shares = weights.new_zeros(len(ids), count).scatter_add(1, ids.where(held, 0).long(), weights)
    return torch.addmm(out, shares.to(out.dtype), down.bias.to(out.dtype))


def activate(name: str, limit: float | None, x: Tensor) -> Tensor:
    """One of `moe_experts`' gated activations, in fewer passes over x than a model's own code.

    Slices and clamps would each take several more for their gradients.
    """
    gate, up = x.unflatten(1, (-1, 2)).unbind(2) if name == "gpt_oss" else x.chunk(2, 1)
    if limit is not None:
        gate, up = F.hardtanh(gate, -math.inf, limit), F.hardtanh(up, -limit, limit)
    if name != "gpt_oss":
        return glu(gate, up, activation=name)
    share = 1 / GPT_OSS_SLOPE
    return glu(gate * GPT_OSS_SLOPE, torch.rsub(up, share, alpha=-share))  # (up + 1) · share


def _project(p: Projection, routes: _Routes, make: Callable[..., Tensor], *args: Tensor) -> Tensor:
    """The product with `make(*args)`. The adapters' backward pass makes those rows again."""

    def narrowed(*args: Tensor) -> list[Tensor]:
        x = make(*args)
        return [x, *(_low_rank(x, a, routes) * scale for a, _, scale in p.updates)]

    if p.updates and torch.is_grad_enabled():
        x, *lows = checkpoint(narrowed, *args, use_reentrant=False, preserve_rng_state=False)
    else:
        x, *lows = narrowed(*args)
    y = grouped_matmul(x, p.weight, routes.sizes, bias=p.bias)
    for low, update in zip(lows, p.updates, strict=True):
        y = y + _low_rank(low, update.b, routes)
    return y


def _low_rank(x: Tensor, w: Tensor, routes: _Routes) -> Tensor:
    if len(x) < len(w) and not torch.is_grad_enabled():  # a step casts only what it uses
        return torch.bmm(w[routes.owners].to(x.dtype), x[..., None])[..., 0]
    w = w.to(x.dtype, memory_format=torch.contiguous_format).contiguous()
    return grouped_matmul(x, w, routes.sizes)


# Each is the other's transpose. PyTorch's own gradients would add with atomics, in 16 bits.
def _summed(rows: Tensor, needs: Needs, y: Tensor) -> list[Tensor]:
    return [y.index_select(0, rows.flatten()).view(*rows.shape, y.shape[1]).sum(1, dtype=y.dtype)]


def _repeated(tokens: Tensor, needs: Needs, x: Tensor) -> list[Tensor]:
    return [x.index_select(0, tokens)]


@differentiable(_summed)
def _gather(rows: Tensor, tokens: Tensor, x: Tensor) -> tuple[Tensor, Tensors]:
    return _repeated(tokens, (), x)[0], ()


@differentiable(_repeated)
def _combine(tokens: Tensor, rows: Tensor, y: Tensor) -> tuple[Tensor, Tensors]:
    return _summed(rows, (), y)[0], ()
