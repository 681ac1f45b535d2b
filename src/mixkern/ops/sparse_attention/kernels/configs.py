"""Which kernel runs a pass of sparse attention, and with which tiles."""

from typing import Any, Literal, NamedTuple

import torch

from mixkern._device.gpu import Gpu, cdiv, chooser, power_of_2

MAX_SPLITS = 32


class Problem(NamedTuple):
    tokens: int
    heads: int
    dim: int
    v_dim: int
    indexed: int  # a token's indices
    ranged: int  # the most rows that its ranges can hold
    dtype: torch.dtype  # of the queries
    fp8_rows: bool
    aligned: bool  # whether the pass's tensors can be copied in 16-byte pieces


class ForwardTiles(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int
    main: int  # columns: a power of two,
    tail: int  # and another for the rest, or 0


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


class ScatterTiles(NamedTuple):
    columns: int
    warps: int
    stages: int


SCATTER = ScatterTiles(128, 4, 2)  # follows the Hopper backward kernel


class Choice(NamedTuple):
    kernel: Literal["triton", "hopper"]
    tiles: Any  # the Triton kernel's. It takes the ranges that the Hopper backward kernel leaves
    splits: int = 1  # programs that share a token's rows


@chooser
def choose(problem: Problem, gpu: Gpu, step: Literal["forward", "backward", "target"]) -> Choice:
    hopper = (
        problem.aligned
        and gpu.hopper
        and problem.v_dim == 512
        and problem.dtype.itemsize == 2
        and not problem.fp8_rows
    )
    if step == "forward":
        tiles = _forward_tiles(problem, gpu)
        programs = problem.tokens * cdiv(problem.heads, tiles.heads)
        splits = attention_splits(programs, problem.indexed + problem.ranged, gpu)
        if hopper and splits == 1 and problem.dim in (512, 576):
            return Choice("hopper", None)
        return Choice("triton", tiles, splits)
    hopper = hopper and problem.heads % 64 == 0 and problem.dim == 512 and problem.indexed > 0
    return Choice(
        "hopper" if hopper and step == "backward" else "triton", _gradient_tiles(problem, gpu)
    )


def _forward_tiles(problem: Problem, gpu: Gpu) -> ForwardTiles:
    heads, dim = problem.heads, problem.dim
    warps = 8 if dim > 256 else 4
    if problem.dtype == torch.float32:
        shape = (8, 16, 8, 1) if dim > 128 else (16, 16, 4, 1)
    elif gpu.capability == 90 and heads > 16:
        shape = (64, 64, warps, 2)
    else:  # FP8 rows sit in shared memory twice, as loaded and as decoded
        shape = (16 if heads <= 16 or problem.fp8_rows else 32, 32, warps, 2)
    main = power_of_2(dim // 2 + 1, 16)
    return ForwardTiles(*shape, main, power_of_2(dim - main, 16) if dim > main else 0)


def attention_splits(programs: int, slots: int, gpu: Gpu) -> int:
    """How many programs share a token's rows, of which there are at most `slots`."""
    return max(min(gpu.multiprocessors // programs, slots // 128, MAX_SPLITS), 1)


def _gradient_tiles(problem: Problem, gpu: Gpu) -> GradientTiles:
    # Triton 3.6 cannot pipeline Blackwell's 64-row products with decoded rows.
    unpipelined = problem.fp8_rows and gpu.capability >= 100
    if problem.dtype == torch.float32 or problem.heads <= 16 or unpipelined:
        return GradientTiles(16, 64, 32, 32, 64, 4, 2, 2)
    if gpu.capability == 90:
        return GradientTiles(64, 128, 64, 128, 128, 8, 4, 1)
    return GradientTiles(64, 64, 64, 32, 128, 4, 2, 2)
