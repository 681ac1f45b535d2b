"""Choosing the selection's tiles."""

import math
from typing import NamedTuple

from mixkern._device.gpu import Gpu, chooser


class Tiles(NamedTuple):
    lanes: int  # also the most candidates that a row may keep
    warps: int
    registers: int
    programs: int


@chooser
def choose(rows: int, count: int, gpu: Gpu) -> Tiles:
    """For one round, which selects `count` from each of `rows` rows or segments."""
    lanes = _lanes(count)
    return Tiles(lanes, lanes // 1024, 128, min(rows, _resident_programs(lanes, gpu)))


def segments(rows: int, length: int, count: int, gpu: Gpu) -> int:
    """Into how many parts to cut each of a few long rows. Choosing among their winners is a second
    round, so the square root balances the two."""
    if length < 1 << 16:
        return 1
    parts = min(_resident_programs(_lanes(count), gpu) // rows, math.isqrt(length // count))
    return parts if parts > 2 else 1


def _lanes(count: int) -> int:
    return 1024 if count <= 512 else 4096 if count <= 2048 else 8192


def _resident_programs(lanes: int, gpu: Gpu) -> int:
    """A warp has 1024 lanes, and a multiprocessor has the registers for 16 warps."""
    return 16 * 1024 // lanes * gpu.multiprocessors
