"""Choosing the indexer's kernels and tiles."""

from typing import NamedTuple

import torch

from mixkern._device.gpu import Gpu, cdiv, power_of_2

MIN_INDEXER_KEYS = 512  # of one program; fewer would not pay for loading the queries


class IndexerTiles(NamedTuple):
    tokens: int
    heads: int
    keys: int
    stages: int


def indexer(heads: int, dim: int, dtype: torch.dtype) -> IndexerTiles:
    if dtype == torch.float32:
        columns, keys = 32 if dim > 128 else 64, 32
    else:
        columns, keys = 64 if dim > 128 else 128, 64
    heads = min(power_of_2(heads, 16), columns)
    return IndexerTiles(columns // heads, heads, keys, 3 if dtype.itemsize == 1 else 2)


class HopperIndexerTiles(NamedTuple):
    heads: int  # of one product
    stages: int


def hopper_indexer(
    tokens: int, heads: int, dim: int, dtype: torch.dtype
) -> HopperIndexerTiles | None:
    """None where the Triton kernel is used. With few tokens most of this one's tile is empty."""
    if tokens < 8 or heads not in (32, 64) or dim != 128 or dtype == torch.float32:
        return None
    return HopperIndexerTiles(32, 6 if dtype.itemsize == 1 else 4)


def indexer_split(blocks: int, length: int, gpu: Gpu) -> int:
    """How many keys one program takes, so that each multiprocessor gets about 16 programs."""
    splits = cdiv(16 * gpu.multiprocessors, blocks)
    return cdiv(length, splits * MIN_INDEXER_KEYS) * MIN_INDEXER_KEYS


class IndexerGradientTiles(NamedTuple):
    heads: int
    keys: int
    stages: int


def indexer_gradients(heads: int, dim: int, dtype: torch.dtype) -> IndexerGradientTiles:
    if dtype == torch.float32 or dim > 128:
        return IndexerGradientTiles(16, 16, 1)
    return IndexerGradientTiles(16 if heads <= 16 else 64, 64, 2)
