"""Choosing the gate's tiles."""

from typing import NamedTuple

from mixkern._device.gpu import chooser, power_of_2


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int


@chooser
def choose(width: int) -> Tiles:
    """A thread takes 8 values of each tensor, which is one load of 16-bit ones."""
    columns = min(power_of_2(width, 64), 1024)
    while columns > 256 and width % columns:  # narrower tiles leave fewer threads idle
        columns //= 2
    return Tiles(1024 // columns, columns, 4)
