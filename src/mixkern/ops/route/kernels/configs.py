"""Choosing the tile that holds a token's scores."""

from typing import NamedTuple

from mixkern._device.gpu import cdiv, chooser, power_of_2


class Tiles(NamedTuple):
    groups: int
    experts: int  # of a group
    warps: int


@chooser
def choose(experts: int, groups: int) -> Tiles:
    """One warp, while its registers suffice, since it needs no barrier to find a maximum."""
    rows, columns = power_of_2(groups), power_of_2(experts // groups, 2)
    return Tiles(rows, columns, min(cdiv(rows * columns, 1024), 8))
