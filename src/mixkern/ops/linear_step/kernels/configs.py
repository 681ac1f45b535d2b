"""Choosing between the kernels and cuBLAS, and the kernels' tiles."""

from typing import Literal, NamedTuple

from mixkern._device.gpu import Gpu, cdiv, chooser, power_of_2

MOST_ROWS = 32  # with more, each program would read more of x than of the weights


class Problem(NamedTuple):
    rows: int
    N: int  # the result's width
    K: int
    gated: bool
    element_bytes: int
    contiguous: bool  # whether all the weights are; packed ones also need alignment and like dtypes
    packed_bits: int = 0


class Tiles(NamedTuple):
    rows: int
    columns: int  # of the result; with a gate, each has two rows of weights
    depth: int  # how far a warp gets along the sum in a step; the warps' parts lie side by side
    warps: int
    stages: int


class Choice(NamedTuple):
    kernel: Literal["vector", "matrix", "packed", "grouped"]
    tiles: Tiles


_GROUPED = Choice("grouped", Tiles(0, 0, 0, 0, 0))  # the grouped product has its own choice


@chooser
def choose(problem: Problem, gpu: Gpu) -> Choice | None:
    """None leaves the products to cuBLAS, which takes packed weights expanded."""
    if problem.packed_bits:
        if problem.rows == 1 and problem.contiguous and problem.K % 16 == 0:
            return Choice("packed", _packed_tiles(problem))
        return _GROUPED if problem.rows <= MOST_ROWS else None
    if not problem.contiguous or problem.rows > MOST_ROWS:
        return None
    if problem.rows == 1:
        return Choice("vector", _vector_tiles(problem, gpu))
    if problem.element_bytes == 4 or problem.K % 8:  # the tiles could not be copied as they are
        return None
    return Choice("matrix", _matrix_tiles(problem, gpu))


def _vector_tiles(problem: Problem, gpu: Gpu) -> Tiles:
    """A thread loads 8 values of a row at a time, in unrolled steps.

    Short rows get fewer warps, so that adding up the threads' sums stays a small part of the work.
    """
    warps = min(power_of_2(cdiv(problem.K, 1024)), 4 if problem.K <= 2**14 else 16)
    many = warps == 1 and not problem.gated and 128 * gpu.multiprocessors < problem.N
    return Tiles(1, 4 if many else 2, 256, warps, 1)


def _packed_tiles(problem: Problem) -> Tiles:
    """Several rows of weights share the work of loading x, which is larger than each of them."""
    if problem.packed_bits == 8:
        return Tiles(1, 4, 512, min(power_of_2(cdiv(problem.K, 512)), 8), 1)
    warps = min(power_of_2(cdiv(problem.K, 1024)), 4 if problem.K <= 2**14 else 8)
    return Tiles(1, 4 if problem.gated else 8, 512, warps, 1)


def _matrix_tiles(problem: Problem, gpu: Gpu) -> Tiles:
    """Every program reads all of x, so tiles are as wide as leaves most multiprocessors work."""
    rows, matrices, depth = power_of_2(problem.rows, 16), 1 + problem.gated, 64
    columns = 2 * rows // matrices
    while columns > 8 and 3 * cdiv(problem.N, columns) < 2 * gpu.multiprocessors:
        columns //= 2
    # Programs that share a multiprocessor split its memory, and cover each other's first loads.
    resident = min(cdiv(cdiv(problem.N, columns), gpu.multiprocessors), 3)
    warps = 4 if resident == 1 else 2
    step_bytes = 2 * warps * depth * (rows + matrices * columns)
    buffers = (gpu.shared_bytes // resident - 1024) // step_bytes
    return Tiles(rows, columns, depth, warps, min(max(buffers, 1), 6) + 1)
