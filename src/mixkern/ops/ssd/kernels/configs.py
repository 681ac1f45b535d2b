"""Tile sizes for each kernel, from the shape, the dtype and the GPU."""

from typing import NamedTuple

import torch

from mixkern._device.gpu import Gpu, cdiv, power_of_2

LONGEST_CHUNK = 128
MIN_SPAN = 2048  # a shorter piece of a row does not repay its summary


class Tiles(NamedTuple):
    tokens: int
    rows: int  # of a state: its P axis
    columns: int  # of a state: its N axis
    warps: int
    stages: int

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """A kernel's last arguments."""
        return self.tokens, self.rows, self.columns, self.stages


class Backward(NamedTuple):
    """The backward kernels. All but `pairs` share their chunk of tokens; all but `states`, rows."""

    states: Tiles
    pairs: Tiles
    projections: Tiles
    inputs: Tiles


class Rows(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1


def scan(N: int, dtype: torch.dtype) -> Tiles:
    columns = power_of_2(N, 64)
    if dtype == torch.float32:
        return Tiles(32 if columns <= 128 else 16, 32, columns, 4, 1)
    return Tiles(32, 64, columns, 4, 3 if columns <= 128 else 2)


def hopper_stages(gated: bool) -> int:
    return 3 if gated else 4


def span(length: int, programs: int, gpu: Gpu) -> int:
    """How many tokens of a row one program scans, so that a few long rows fill the chip."""
    pieces = min(gpu.multiprocessors // programs, length // MIN_SPAN)
    # Two pieces would save no more time than their summaries take.
    return cdiv(length, (pieces if pieces > 2 else 1) * LONGEST_CHUNK) * LONGEST_CHUNK


def backward(N: int, dtype: torch.dtype, gpu: Gpu) -> Backward:
    if dtype == torch.float32:
        tiles = Tiles(64, 32, 32, 4, 1)
        return Backward(tiles, tiles, tiles, tiles)
    columns = 64 if N <= 64 else 128
    return Backward(
        states=Tiles(128, 64, 64, 4, 3 if _roomy(gpu) else 2),
        pairs=Tiles(64, 64, 64, 4, 3),
        projections=Tiles(128, 64, columns, 8, 3) if _roomy(gpu) else Tiles(128, 64, 64, 8, 2),
        inputs=Tiles(128, 64, columns, 8, 3 if N <= 128 else 1)
        if _roomy(gpu)
        else Tiles(128, 64, 64, 8, 1),
    )


def heads_a_program(heads: int, programs: int, gpu: Gpu) -> int:
    """A program reuses C·Bᵀ for its heads: give it many, while the chip gets many programs."""
    return cdiv(heads, min(heads, cdiv(4 * gpu.multiprocessors, programs)))


def step(N: int) -> Rows:
    return Rows(32, min(power_of_2(N, 32), 256), 4)


def _roomy(gpu: Gpu) -> bool:
    return gpu.shared_bytes > 200_000
