"""Choosing the selection's tiles."""

import math
from typing import NamedTuple

from mixkern._device.gpu import Gpu


class TopkTiles(NamedTuple):
    lanes: int  # also the most candidates that a row may keep
    warps: int
    registers: int
    resident: int  # per multiprocessor


def topk(count: int) -> TopkTiles:
    lanes = 1024 if count <= 512 else 4096 if count <= 2048 else 8192
    warps = lanes // 1024
    return TopkTiles(lanes, warps, 128, 16 // warps)


def topk_segments(rows: int, length: int, count: int, gpu: Gpu) -> int:
    """Into how many parts to cut each of a few long rows. Choosing among their winners is a second
    round, so the square root balances the two."""
    if length < 1 << 16:
        return 1
    segments = min(topk(count).resident * gpu.multiprocessors // rows, math.isqrt(length // count))
    return segments if segments > 2 else 1
