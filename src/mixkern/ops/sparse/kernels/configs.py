"""Tile sizes, as pure functions of the shape, the dtype and the GPU."""

from typing import NamedTuple

import torch

from mixkern._core.gpu import Gpu, power_of_2


class IndexerTiles(NamedTuple):
    tokens: int
    heads: int
    keys: int
    warps: int
    stages: int
    tma: bool = False
    waves: int = 16  # programs per multiprocessor, which splitting the keys aims at


def indexer(heads: int, dim: int, dtype: torch.dtype, gpu: Gpu) -> IndexerTiles:
    wide_rows = dim * dtype.itemsize > 256
    if dtype == torch.float32:
        columns, keys, stages = (32, 32, 2) if dim > 128 else (64, 32, 2)
    elif gpu.capability == 90:
        # Every program reads all of its keys, so wide tiles spare L2.
        columns, keys, stages = (
            (128, 64, 2) if wide_rows else (256, 64, 3 if dtype.itemsize == 1 else 2)
        )
    else:
        columns, keys, stages = 64 if dim > 128 else 128, 64, 2
    heads = min(power_of_2(heads, 16), columns)
    return IndexerTiles(columns // heads, heads, keys, 4, stages, gpu.capability == 90)


class TopkTiles(NamedTuple):
    lanes: int  # also the most candidates that a row may keep
    sample: int  # the first try at a bound reads one score in this many
    warps: int
    registers: int
    programs: int  # per multiprocessor


def topk(count: int) -> TopkTiles:
    if count <= 512:
        return TopkTiles(1024, 4, 2, 64, 16)
    return TopkTiles(4096, 4, 8, 64, 4) if count <= 2048 else TopkTiles(8192, 4, 16, 64, 2)


class AttentionTiles(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int
    ahead: bool = False  # keep the next tile's indices in registers


def attention(heads: int, dim: int, dtype: torch.dtype, gpu: Gpu) -> AttentionTiles:
    if dtype == torch.float32:
        return AttentionTiles(8, 16, 8, 1) if dim > 128 else AttentionTiles(16, 16, 4, 1)
    if gpu.capability == 90 and heads > 16:
        return AttentionTiles(64, 64, 8 if dim > 256 else 4, 3)
    return AttentionTiles(16 if heads <= 16 else 32, 32, 8 if dim > 256 else 4, 3)
