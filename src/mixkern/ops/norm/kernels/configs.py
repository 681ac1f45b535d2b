"""Choosing the norm's tiles."""

from typing import NamedTuple

from mixkern._device.gpu import Gpu, power_of_2


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1


def norm(size: int) -> Tiles:
    columns = power_of_2(size, 128)
    return Tiles(max(2048 // columns, 1), columns, max(columns // 2048, 4))


def norm_backward(size: int, gpu: Gpu) -> Tiles:
    rows, columns, *_ = norm(size)
    # The stages hold x, z and dy, which may be float32.
    stages = min(gpu.shared_bytes // (rows * columns * 12 + 1024) + 1, 3)
    return Tiles(rows, columns, min(max(columns // 512, 4), 16), stages)


def norm_programs(tiles: Tiles, gpu: Gpu) -> int:
    """Each program of the backward writes a partial gradient of the weight, so there are few."""
    return gpu.multiprocessors * 16 // tiles.warps
