"""Choosing a hyper-connection's tiles."""

from typing import NamedTuple

import torch

from mixkern._device.gpu import Gpu, cdiv, chooser, power_of_2


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1
    parts: int = 1  # the programs that share one sum


class Choice(NamedTuple):
    project: Tiles
    project_backward: Tiles
    gates: Tiles
    weigh: Tiles  # the forward passes over the streams
    weigh_backward: Tiles


@chooser
def choose(tokens: int, N: int, D: int, dtype: torch.dtype, gpu: Gpu) -> Choice:
    # Other dtypes are multiplied as float32, whose tiles take twice the room.
    depth = 64 if dtype == torch.bfloat16 else 32
    # The projection has few results, so it fills the GPU only if its long sums are split.
    across = min(8 * gpu.multiprocessors // (cdiv(tokens, 128) * N), D // 256)
    down = min(4 * gpu.multiprocessors // (cdiv(D, 64) * N), tokens // 64)
    columns = min(power_of_2(D, 64), 1024)
    run = min(columns, 256)  # one warp's, so that a token's sums pass through no shared memory
    return Choice(
        Tiles(128, depth, 8, 3, max(across, 1)),
        Tiles(depth, 64, 4, 3, max(down, 1)),
        Tiles(16, 0, 4),
        Tiles(1024 // columns, columns, 4),
        Tiles(1024 // run, run, 4),
    )
