"""Tile sizes, as pure functions of the shape, the dtype and the GPU."""

from typing import NamedTuple

import torch

from mixkern._device.gpu import Gpu

MAX_SPLITS = 32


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
