"""Tile sizes for the grouped products."""

from typing import NamedTuple

from mixkern._device.gpu import Gpu

FEW_ROWS = 16  # with at most this many a group, on average, reading the weights is all the work
# With fewer multiplications a call is over before the host has built Hopper's descriptors.
HOPPER_WORK = 2**32


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int  # along the sum
    warps: int
    stages: int
    registers: int | None = None  # a thread's, so that several programs fit a multiprocessor


def product_tiles(group_rows: int, element_bytes: int, gpu: Gpu) -> Tiles:
    """A step never crosses a block of 128 that shares a scale, and in FP8 it is exactly one."""
    roomy = gpu.shared_bytes >= 160 * 1024
    few = group_rows <= FEW_ROWS
    if element_bytes == 1:
        return Tiles(16, 64, 128, 4, 4) if few else Tiles(128, 128, 128, 8, 4 if roomy else 3)
    if element_bytes == 4:
        return Tiles(32, 64, 32, 4, 2)
    if few:
        return Tiles(16, 64, 128, 4, 4)
    return Tiles(128, 128, 64, 8, 4 if roomy else 3)


def fp4_tiles(group_rows: int) -> Tiles:
    """For Hopper. A warp has 16 columns."""
    if group_rows > FEW_ROWS:
        return Tiles(128, 128, 64, 8, 4, 128)
    return Tiles(8, 64, 256, 4, 4, 168) if group_rows <= 4 else Tiles(16, 64, 256, 4, 3, 168)


def gradient_tiles(element_bytes: int) -> Tiles:
    return Tiles(32, 32, 32, 4, 2) if element_bytes == 4 else Tiles(128, 128, 64, 8, 3)


def suits_hopper(rows: int, groups: int, N: int, K: int, gpu: Gpu) -> bool:
    large = rows > FEW_ROWS * groups and rows * N * K >= HOPPER_WORK
    return gpu.hopper and large and N % 16 == 0 and K % 16 == 0
