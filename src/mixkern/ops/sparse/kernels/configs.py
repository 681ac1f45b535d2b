"""Tile sizes, as pure functions of the shape, the dtype and the GPU."""

import math
from typing import NamedTuple

import torch

from mixkern._core.gpu import Gpu, cdiv, power_of_2

MAX_SPLITS = 32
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


class AttentionTiles(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int


def attention(heads: int, dim: int, dtype: torch.dtype, fp8_rows: bool, gpu: Gpu) -> AttentionTiles:
    if dtype == torch.float32:
        return AttentionTiles(8, 16, 8, 1) if dim > 128 else AttentionTiles(16, 16, 4, 1)
    warps = 8 if dim > 256 else 4
    if gpu.capability == 90 and heads > 16:
        return AttentionTiles(64, 64, warps, 2)
    # FP8 rows sit in shared memory twice, as loaded and as decoded.
    return AttentionTiles(16 if heads <= 16 or fp8_rows else 32, 32, warps, 2)


def attention_splits(programs: int, slots: int, gpu: Gpu) -> int:
    """How many programs share a token's rows, of which there are at most `slots`."""
    return max(min(gpu.multiprocessors // programs, slots // 128, MAX_SPLITS), 1)


class GradientTiles(NamedTuple):
    """For the kernels that walk D in chunks."""

    heads: int
    keys: int  # of a tile of logits
    depth: int  # columns that one step adds to those logits
    rows: int  # of a tile of kv's gradient
    columns: int  # of that tile
    warps: int
    stages: int
    resident: int  # per multiprocessor


def gradients(heads: int, dtype: torch.dtype, fp8_rows: bool, gpu: Gpu) -> GradientTiles:
    # Triton 3.6 cannot pipeline Blackwell's 64-row products with decoded rows.
    if dtype == torch.float32 or heads <= 16 or (fp8_rows and gpu.capability >= 100):
        return GradientTiles(16, 64, 32, 32, 64, 4, 2, 2)
    if gpu.capability == 90:
        return GradientTiles(64, 128, 64, 128, 128, 8, 4, 1)
    return GradientTiles(64, 64, 64, 32, 128, 4, 2, 2)


class ScatterTiles(NamedTuple):
    columns: int
    warps: int
    stages: int


def scatter() -> ScatterTiles:
    return ScatterTiles(128, 4, 2)


class IndexerGradientTiles(NamedTuple):
    heads: int
    keys: int
    stages: int


def indexer_gradients(heads: int, dim: int, dtype: torch.dtype) -> IndexerGradientTiles:
    if dtype == torch.float32 or dim > 128:
        return IndexerGradientTiles(16, 16, 1)
    return IndexerGradientTiles(16 if heads <= 16 else 64, 64, 2)
