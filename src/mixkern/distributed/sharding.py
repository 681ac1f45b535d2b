"""Which tokens each rank holds."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixkern._core.checks import check_int
from mixkern._versions.torch import untraced
from mixkern.distributed.exchange import Route, Side, exchange
from mixkern.distributed.ranks import Group, Ranks


@untraced
def shard(x: Tensor, dim: int = 1, *, group: Group = None) -> Tensor:
    """This rank's tokens of x, which is whole on every rank. Nothing is sent.

    With W ranks, axis `dim` is cut into 2W pieces as `tensor_split` cuts it. Rank r gets piece r,
    then piece 2W − 1 − r. An early piece with a late one evens out causal attention's work.
    """
    _check_axis(x, dim)
    sharding = Sharding.even(Ranks.of(group), x.shape[dim])
    with torch.autocast("cpu", enabled=False):  # under it, cat refuses FP8 and the other half type
        return torch.cat([x.narrow(dim, piece.start, len(piece)) for piece in sharding.mine], dim)


@untraced
def unshard(x: Tensor, dim: int = 1, *, group: Group = None) -> Tensor:
    """The whole tensor, on every rank, from the ranks' shards."""
    ranks = Ranks.of(group)
    sizes = ranks.agree("unshard", dim, {"x": x}, {"dim": dim})
    _check_axis(x, dim)
    return Sharding.of(ranks, "x", sizes["x"]).gather([x], dim)[0]


class Sharding(NamedTuple):
    """An axis cut into two pieces for each rank."""

    ranks: Ranks
    cuts: list[int]

    @staticmethod
    def even(ranks: Ranks, total: int) -> "Sharding":
        size, longer = divmod(total, 2 * ranks.size)
        return Sharding(ranks, [i * size + min(i, longer) for i in range(2 * ranks.size + 1)])

    @staticmethod
    def of(ranks: Ranks, name: str, lengths: list[int]) -> "Sharding":
        sharding = Sharding.even(ranks, sum(lengths))
        needed = [sum(map(len, sharding.held(rank))) for rank in range(ranks.size)]
        if lengths != needed:
            raise ValueError(
                f"{name} has {lengths} tokens on the ranks; it needs {needed}, as shard gives"
            )
        return sharding

    @property
    def total(self) -> int:
        return self.cuts[-1]

    @property
    def pieces(self) -> list[range]:
        return [range(start, stop) for start, stop in pairwise(self.cuts)]

    @property
    def mine(self) -> list[range]:
        return self.held(self.ranks.me)

    def numbers(self, rank: int) -> tuple[int, int]:
        return rank, 2 * self.ranks.size - 1 - rank

    def held(self, rank: int) -> list[range]:
        return [range(*self.cuts[i : i + 2]) for i in self.numbers(rank)]

    def split(self, x: Tensor, dim: int) -> Sequence[Tensor]:
        """This rank's shard as its two pieces."""
        return x.split([len(piece) for piece in self.mine], dim)

    def gather(self, tensors: Sequence[Tensor], dim: int, inputs: Iterable[Tensor] = ()) -> Any:
        everything = [[range(self.total)]] * self.ranks.size
        return exchange(self.route(dim, everything), tensors, inputs)

    def route(self, dim: int, wanted: list[list[range]]) -> Route:
        """The route that brings each rank its `wanted` runs of the whole axis, end to end."""
        me, everyone = self.ranks.me, range(self.ranks.size)
        sent = [[run for run, _ in _overlaps(self.mine, wanted[rank])] for rank in everyone]
        received = [[run for _, run in _overlaps(self.held(rank), wanted[me])] for rank in everyone]
        source = Side(sum(map(len, self.mine)), sent)
        return Route(self.ranks, dim, source, Side(sum(map(len, wanted[me])), received))


def end_to_end(runs: Iterable[range]) -> Iterator[tuple[range, int]]:
    """Each run, with what to add to its tokens' numbers when the runs lie end to end."""
    position = 0
    for run in runs:
        yield run, position - run.start
        position += len(run)


def _overlaps(held: list[range], wanted: list[range]) -> Iterator[tuple[range, range]]:
    """Where the tokens that are both held and wanted lie, among the held and among the wanted."""
    for have, here in end_to_end(held):
        for want, there in end_to_end(wanted):
            start, stop = max(have.start, want.start), min(have.stop, want.stop)
            if start < stop:
                yield range(start + here, stop + here), range(start + there, stop + there)


def _check_axis(x: Tensor, dim: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x is of type {type(x).__name__}; it needs to be a tensor")
    if not -x.ndim <= check_int("dim", dim) < x.ndim:
        raise ValueError(f"dim is {dim}; it needs to be an axis of x, which has {x.ndim}")
