"""Moving runs of rows between ranks, with gradients. All operations send through here."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mixkern._core.checks import FLOATS
from mixkern.distributed.ranks import Ranks

SUMMABLE = (*FLOATS, torch.complex64, torch.complex128)


class Side(NamedTuple):
    rows: int  # along the route's axis
    runs: list[list[range]]  # for each rank, the rows that go to it or come from it


class Route(NamedTuple):
    ranks: Ranks
    dim: int
    source: Side
    target: Side
    one_to_one: bool = False  # else a row goes to any number of places, and the way back sums them
    add: bool = False

    def back(self) -> "Route":
        add = not (self.add or self.one_to_one)
        return self._replace(source=self.target, target=self.source, add=add)


def exchange(route: Route, tensors: Sequence[Tensor], inputs: Iterable[Tensor] = ()) -> Any:
    """The tensors as they arrive.

    If they were computed from `inputs`, name those. Whether the exchange has a backward pass then
    does not depend on what one rank happened to compute, so it runs on all ranks or on none.
    """
    return _Exchange.apply(route, len(tensors), *tensors, *inputs)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        moved = tuple(_move(route, x) for x in tensors[:count])
        ctx.route, ctx.floats = route, [i for i in range(count) if moved[i].dtype in SUMMABLE]
        ctx.mark_non_differentiable(*(x for x in moved if x.dtype not in SUMMABLE))
        return moved

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        moved = exchange(ctx.route.back(), [grads[i] for i in ctx.floats])
        found = {2 + i: grad for i, grad in zip(ctx.floats, moved, strict=True)}
        return tuple(found.get(i) for i in range(len(ctx.needs_input_grad)))


def _move(route: Route, x: Tensor) -> Tensor:
    shape = list(x.shape)
    shape[route.dim] = route.target.rows
    out = (
        x.new_zeros(shape, dtype=torch.promote_types(x.dtype, torch.float32))
        if route.add
        else x.new_empty(shape)
    )
    outgoing, incoming = (
        _runs(whole, route.dim, side) for whole, side in ((x, route.source), (out, route.target))
    )
    sizes = [[sum(run.numel() for run in runs) for runs in way] for way in (outgoing, incoming)]
    sent, received = (x.new_empty(sum(way)) for way in sizes)
    for run, flat in _packed(outgoing, sent):
        flat.copy_(run)
    # As bytes, since gloo knows no FP8.
    sent_bytes, received_bytes = ([n * x.element_size() for n in way] for way in sizes)
    buffers = received.view(torch.uint8), sent.view(torch.uint8)
    dist.all_to_all_single(*buffers, received_bytes, sent_bytes, route.ranks.group)
    for run, flat in _packed(incoming, received):
        run.add_(flat) if route.add else run.copy_(flat)
    return out.to(x.dtype)


def _runs(x: Tensor, dim: int, side: Side) -> list[list[Tensor]]:
    return [[x.narrow(dim, run.start, len(run)) for run in runs] for runs in side.runs]


def _packed(by_rank: list[list[Tensor]], buffer: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each run with its place in a flat buffer."""
    runs = list(chain(*by_rank))
    places = buffer.split([run.numel() for run in runs]) if runs else ()
    return [(run, place.view(run.shape)) for run, place in zip(runs, places, strict=True)]
