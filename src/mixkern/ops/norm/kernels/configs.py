"""Choosing the norm's tiles."""

from typing import Literal, NamedTuple

from mixkern._device.gpu import Gpu, cdiv, chooser, power_of_2


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    programs: int  # for each group of columns


@chooser
def choose(
    pass_: Literal["forward", "backward"], rows: int, groups: int, group_size: int, gpu: Gpu
) -> Tiles:
    columns = power_of_2(group_size, 32)
    height = max(2048 // columns, 1)
    row_tiles = cdiv(rows, height)
    if pass_ == "forward":
        return Tiles(height, columns, max(columns // 2048, 4), 1, row_tiles)
    warps = min(max(columns // 512, 4), 16)
    # The stages hold x, dy, and z or the sum's gradient, which may be float32.
    stages = min(gpu.shared_bytes // (height * columns * 12 + 1024) + 1, 3)
    # Each program writes a partial gradient of the weight, so there are few.
    programs = min(row_tiles, cdiv(gpu.multiprocessors * 16 // warps, groups))
    return Tiles(height, columns, warps, stages, programs)
