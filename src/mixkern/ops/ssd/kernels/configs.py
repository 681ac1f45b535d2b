"""Choosing the scan's kernels and tiles, from the shape, the dtype and the GPU."""

from typing import Literal, NamedTuple, overload

import torch

from mixkern._device.gpu import Gpu, cdiv, chooser, power_of_2

LONGEST_CHUNK = 128
EARLY_STAGES = 4  # of Hopper's scan, with neither z nor earlier outputs to load
HALF_WORK = 2**18  # tokens × heads from which float16 takes Hopper's scan
MIN_SPAN = 2048  # a shorter piece of a row does not repay its summary


class Problem(NamedTuple):
    batch: int
    tokens: int
    heads: int
    P: int
    N: int
    dtype: torch.dtype
    gated: bool
    tma_ready: bool = False  # x, B, C, z and y; only the forward pass asks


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


class Forward(NamedTuple):
    kernel: Literal["triton", "hopper"]
    scan: Tiles
    span: int  # the tokens of a row that one program scans
    summaries: Tiles  # if that is less than the row


class Backward(NamedTuple):
    """The backward kernels. All but `pairs` share their chunk of tokens; all but `states`, rows."""

    states: Tiles
    pairs: Tiles
    projections: Tiles
    inputs: Tiles


@overload
def choose(pass_: Literal["forward"], problem: Problem, gpu: Gpu) -> Forward: ...
@overload
def choose(pass_: Literal["backward"], problem: Problem, gpu: Gpu) -> Backward: ...
@overload
def choose(pass_: Literal["step"], problem: Problem, gpu: Gpu) -> Tiles: ...
@chooser
def choose(pass_: str, problem: Problem, gpu: Gpu) -> Forward | Backward | Tiles:
    if pass_ == "step":
        return Tiles(1, 32, min(power_of_2(problem.N, 32), 256), 4, 1)
    return _forward(problem, gpu) if pass_ == "forward" else _backward(problem, gpu)


def heads_a_program(heads: int, programs: int, gpu: Gpu) -> int:
    """A program reuses C·Bᵀ for its heads: give it many, while the chip gets many programs."""
    return cdiv(heads, min(heads, cdiv(4 * gpu.multiprocessors, programs)))


def _forward(problem: Problem, gpu: Gpu) -> Forward:
    columns, span, summaries = power_of_2(problem.N, 64), _span(problem, gpu), _states(problem, gpu)
    # Float16 first casts B and C, which takes host time, and cannot hold a wide state's partial y.
    large = problem.batch * problem.tokens * problem.heads >= HALF_WORK
    half = problem.dtype == torch.float16 and large and columns <= 128 and problem.N % 8 == 0
    if gpu.hopper and (problem.dtype == torch.bfloat16 or half) and problem.tma_ready:
        tiles = Tiles(64, 64, min(columns, 128), 4, EARLY_STAGES - problem.gated - (columns > 128))
        return Forward("hopper", tiles, span, summaries)
    if problem.dtype == torch.float32:
        tiles = Tiles(32 if columns <= 128 else 16, 32, columns, 4, 1)
    else:
        tiles = Tiles(32, 64, columns, 4, 3 if columns <= 128 else 2)
    return Forward("triton", tiles, span, summaries)


def _span(problem: Problem, gpu: Gpu) -> int:
    """Cut a few long rows into pieces, so that they fill the chip."""
    programs = problem.batch * problem.heads * cdiv(problem.P, 64)
    pieces = min(gpu.multiprocessors // programs, problem.tokens // MIN_SPAN)
    # Two pieces would save no more time than their summaries take.
    return cdiv(problem.tokens, (pieces if pieces > 2 else 1) * LONGEST_CHUNK) * LONGEST_CHUNK


def _backward(problem: Problem, gpu: Gpu) -> Backward:
    states = _states(problem, gpu)
    if problem.dtype == torch.float32:
        return Backward(states, states, states, states)
    pairs, columns = Tiles(64, 64, 64, 4, 3), 64 if problem.N <= 64 else 128
    if not _fits_three_stages(gpu):
        return Backward(states, pairs, Tiles(128, 64, 64, 8, 2), Tiles(128, 64, 64, 8, 1))
    inputs = Tiles(128, 64, columns, 8, 3 if problem.N <= 128 else 1)
    return Backward(states, pairs, Tiles(128, 64, columns, 8, 3), inputs)


def _states(problem: Problem, gpu: Gpu) -> Tiles:
    if problem.dtype == torch.float32:
        return Tiles(64, 32, 32, 4, 1)
    return Tiles(128, 64, 64, 4, 3 if _fits_three_stages(gpu) else 2)


def _fits_three_stages(gpu: Gpu) -> bool:
    return gpu.shared_bytes > 200_000
