"""Choosing the grouped products' kernels and tiles."""

from typing import Literal, NamedTuple

from mixkern._core.checks import GATES
from mixkern._device.gpu import Gpu, cdiv, chooser
from mixkern.ops.quant.operands import Format

FEW_ROWS = 16  # with at most this many a group, on average, reading the weights is all the work
# With fewer multiplications a call is over before the host has built Hopper's descriptors.
HOPPER_WORK = 2**32
MANY_SLOTS = 8192


class Problem(NamedTuple):
    """`rows` rows of K values, in `groups` groups, times each group's weights of (N, K)."""

    rows: int
    groups: int
    N: int
    K: int
    row_element_bytes: int
    out_element_bytes: int
    rows_tma_ready: bool = False
    weights_tma_ready: bool = False  # or, for their gradient, its room
    weights: Format = Format()
    activation: str = ""


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int  # along the sum
    warps: int
    stages: int
    registers: int | None = None  # a thread's, so that several programs fit a multiprocessor


class Choice(NamedTuple):
    kernel: Literal["triton", "hopper", "hopper_packed", "hopper_4bit", "few_tokens", "sorted"]
    tiles: Tiles


# The partitions of the "hopper" kernels are written for this shape. A step is 128 bytes deep.
HOPPER_TILES = Tiles(128, 256, 64, 4, 4, 168)
PACKED_TILES = Tiles(256, 128, 64, 4, 4, 168)
_HOPPER = Choice("hopper", HOPPER_TILES)
_HOPPER_FP8 = Choice("hopper", HOPPER_TILES._replace(depth=128))
_PACKED = Choice("hopper_packed", PACKED_TILES)
_NARROW = Choice("triton", Tiles(16, 32, 128, 4, 6))  # for one small FP8 matrix to fill the chip
_GRADIENT = Choice("triton", Tiles(128, 128, 64, 8, 3))
_GRADIENT_FLOAT32 = Choice("triton", Tiles(32, 32, 32, 4, 2))
# These are the up projection's. A program of the down projection has half as many columns.
_FEW_TOKENS = Choice("few_tokens", Tiles(1, 8, 1024, 1, 1, 80))
_SORTED = Choice("sorted", Tiles(0, 0, 0, 0, 0))  # each of its products then has its own choice


@chooser
def choose(
    pass_: Literal["forward", "input_gradient", "weight_gradient", "mxfp4_layer"],
    problem: Problem,
    gpu: Gpu,
) -> Choice:
    """The input's gradient has a kernel only for quantized weights: else it is a forward pass."""
    if pass_ == "mxfp4_layer":  # sorting pays once slots often share an expert's weights
        return _FEW_TOKENS if 2 * problem.rows <= problem.groups else _SORTED
    element_bytes = problem.row_element_bytes
    if pass_ != "input_gradient" and gpu.hopper and (choice := _for_hopper(problem)):
        return choice
    if pass_ != "forward":
        return _GRADIENT_FLOAT32 if element_bytes == 4 else _GRADIENT
    group_rows = problem.rows // max(problem.groups, 1)
    nibbles = problem.weights.per_byte == 2 and element_bytes == 2
    if gpu.hopper and nibbles and problem.weights_tma_ready:
        return Choice("hopper_4bit", _4bit_tiles(group_rows))
    programs = min(problem.rows, problem.groups) * cdiv(problem.N, 64)
    few = group_rows <= 2 * FEW_ROWS and programs < gpu.multiprocessors
    if few and element_bytes == 2 and problem.weights.element == "e4m3":
        return _NARROW
    return Choice("triton", _product_tiles(group_rows, element_bytes, gpu))


@chooser
def choose_sort(slots: int, experts: int) -> Literal["by_expert", "by_run"]:
    """The first reads all the ids for each expert. The second takes three launches."""
    return "by_run" if slots > MANY_SLOTS and experts <= 1022 else "by_expert"


def _for_hopper(problem: Problem) -> Choice | None:
    rows, groups, N, K, element_bytes, out_bytes, rows_ready, weights_ready, weights, name = problem
    large = rows > FEW_ROWS * groups and rows * N * K >= HOPPER_WORK
    if not (large and N % 16 == K % 16 == 0 and out_bytes == 2 and rows_ready and weights_ready):
        return None
    if not weights.scaling:
        return _HOPPER
    if element_bytes == 2:  # it reads scales of short blocks only for 4-bit codes
        return None if weights.scaling == "mx" and weights.per_byte == 1 else _PACKED
    # Each half of a tile has to lie under one of the weights' scales.
    whole = name not in GATES or N % HOPPER_TILES.columns == 0
    fits = element_bytes == 1 and weights.scaling in ("tensor", "square") and whole
    return _HOPPER_FP8 if fits else None


def _product_tiles(group_rows: int, element_bytes: int, gpu: Gpu) -> Tiles:
    """A step never crosses a block of 128 that shares a scale, and in FP8 it is exactly one."""
    if element_bytes == 4:
        return Tiles(32, 64, 32, 4, 2)
    if group_rows <= FEW_ROWS:
        return Tiles(16, 64, 128, 4, 4)
    if group_rows <= 2 * FEW_ROWS:
        return Tiles(32, 64, 128, 4, 4)
    return Tiles(128, 128, 128 // element_bytes, 8, 4 if gpu.roomy else 3)


def _4bit_tiles(group_rows: int) -> Tiles:
    """A warp has 16 columns."""
    if group_rows > 2 * FEW_ROWS:
        return Tiles(128, 128, 64, 8, 4, 128)
    if group_rows > FEW_ROWS:
        return Tiles(32, 64, 256, 4, 3, 168)
    return Tiles(8, 64, 256, 4, 4, 168) if group_rows <= 4 else Tiles(16, 64, 256, 4, 3, 168)
