"""Choosing the tile that holds a head."""

from typing import NamedTuple

from mixkern._device.gpu import chooser, power_of_2


class Tiles(NamedTuple):
    columns: int
    warps: int


@chooser
def choose(dim: int, v_dim: int) -> Tiles:
    """One warp needs no barrier for a head's norm."""
    return Tiles(power_of_2(max(dim, v_dim), 32), 1)
