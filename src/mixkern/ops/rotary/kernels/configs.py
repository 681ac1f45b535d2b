"""Choosing the rotation's tiles."""

import math
from typing import NamedTuple

from mixkern._device.gpu import Gpu, chooser, power_of_2

TILE = 2048  # values


class Tile(NamedTuple):
    """For q or k: (tokens, heads, D). Its heads share one read of the angles."""

    tokens: int
    heads: int
    across: int  # how many tiles hold all the heads


class Tiles(NamedTuple):
    q: Tile
    k: Tile
    pairs: int
    warps: int
    # For the norms' backward pass, where each program writes partial gradients of the weights.
    stages: int
    programs: int


@chooser
def choose(q_heads: int, k_heads: int, D: int, gpu: Gpu) -> Tiles:
    width = power_of_2(D, 16)
    rows = max(TILE // width, 1)
    q, k = _tile(q_heads, rows), _tile(k_heads, rows)
    return Tiles(q, k, width // 2, 4, 3, 4 * gpu.multiprocessors)


def _tile(H: int, rows: int) -> Tile:
    heads = math.gcd(H, rows)
    return Tile(rows // heads, heads, H // heads)
