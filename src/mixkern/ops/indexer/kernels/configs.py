"""Choosing the indexer's kernels and tiles."""

from typing import Literal, NamedTuple

import torch

from mixkern._device.gpu import Gpu, cdiv, chooser, power_of_2

MIN_SPLIT = 512  # fewer keys would not pay for loading a program's queries


class Tiles(NamedTuple):
    tokens: int
    heads: int  # of one product
    keys: int
    width: int
    stages: int


class Choice(NamedTuple):
    kernel: Literal["triton", "hopper"]
    tiles: Tiles
    split: int  # the keys of one program
    tma_keys: bool  # whether a descriptor loads them


@chooser
def choose(
    pass_: Literal["forward", "indexed", "backward"],
    tokens: int,
    length: int,
    heads: int,
    dim: int,
    dtype: torch.dtype,
    gpu: Gpu,
    q_tma_ready: bool = False,
    k_tma_ready: bool = False,
) -> Choice:
    """The pass "indexed" scores only the keys that each token names."""
    width, exact = power_of_2(dim, 32), dtype == torch.float32
    if pass_ != "forward":
        if exact or dim > 128:
            return Choice("triton", Tiles(1, 16, 16, width, 1), length, False)
        return Choice("triton", Tiles(1, 16 if heads <= 16 else 64, 64, width, 2), length, False)
    # With few tokens most of the Hopper kernel's tile is empty.
    suits_hopper = tokens >= 8 and heads in (32, 64) and dim == 128 and not exact
    if gpu.hopper and suits_hopper and q_tma_ready and k_tma_ready:
        tiles = Tiles(8, 32, 64, width, 6 if dtype.itemsize == 1 else 4)
        return Choice("hopper", tiles, _split(cdiv(tokens, tiles.tokens), length, gpu), True)
    columns, keys = (64, 32) if exact else (128, 64)
    columns //= 2 if dim > 128 else 1
    heads = min(power_of_2(heads, 16), columns)
    tiles = Tiles(columns // heads, heads, keys, width, 3 if dtype.itemsize == 1 else 2)
    split = _split(cdiv(tokens, tiles.tokens), length, gpu)
    return Choice("triton", tiles, split, gpu.capability == 90 and k_tma_ready)


def _split(token_tiles: int, length: int, gpu: Gpu) -> int:
    """Share the keys out so that each multiprocessor gets about 16 programs."""
    splits = cdiv(16 * gpu.multiprocessors, token_tiles)
    return cdiv(length, splits * MIN_SPLIT) * MIN_SPLIT
