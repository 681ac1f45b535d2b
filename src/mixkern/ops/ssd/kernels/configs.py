"""Tile sizes for each kernel, from the shape, the dtype and the GPU."""

from typing import NamedTuple

import torch

from mixkern._core.gpu import Gpu, cdiv, power_of_2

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


class Walk(NamedTuple):
    """A convolution program's channels, tokens, and tokens in flight."""

    channels: int
    span: int
    unroll: int
    warps: int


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


def conv(length: int, channels: int, gpu: Gpu) -> Walk:
    return Walk(128, _conv_span(length, cdiv(channels, 128), 64, gpu), 8, 1)


def conv_backward(length: int, channels: int, gpu: Gpu) -> Walk:
    return Walk(256, _conv_span(length, cdiv(channels, 256), 128, gpu), 4, 2)


def norm(size: int) -> Rows:
    columns = power_of_2(size, 128)
    return Rows(max(2048 // columns, 1), columns, max(columns // 2048, 4))


def norm_backward(size: int, gpu: Gpu) -> Rows:
    rows, columns, *_ = norm(size)
    # The stages hold x, z and dy, which may be float32.
    stages = min(gpu.shared_bytes // (rows * columns * 12 + 1024) + 1, 3)
    return Rows(rows, columns, min(max(columns // 512, 4), 16), stages)


def norm_programs(tiles: Rows, gpu: Gpu) -> int:
    """Each program of the backward writes a partial gradient of the weight, so there are few."""
    return gpu.multiprocessors * 16 // tiles.warps


def _conv_span(length: int, programs: int, longest: int, gpu: Gpu) -> int:
    return min(power_of_2(length * programs // (32 * gpu.multiprocessors), 16), longest)


def _roomy(gpu: Gpu) -> bool:
    return gpu.shared_bytes > 200_000
