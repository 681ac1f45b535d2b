"""Tile sizes for the decode kernel, and how many programs share a call's keys."""

from typing import NamedTuple

from mixkern._device.gpu import Gpu, cdiv, power_of_2

FEW_ROWS = 16
MIN_KEYS = 256  # a part with fewer keys costs more to merge than it saves
DENSE_ROWS = 128  # a dense call with more rows per KV head has better kernels
DENSE_KEYS = 1024  # and one with fewer keys is over before a second launch
# With this many tiles per resident program, even ragged lengths keep the chip full unsplit.
AMPLE_WAVES = 8


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    resident: int  # programs that a multiprocessor holds at once
    heads: int = 1  # KV heads in a program, one to a warp if there are several

    @property
    def registers(self) -> int:
        """The most that a thread may use, for that many programs to fit."""
        return min(2**16 // (self.resident * self.warps * 32) // 8 * 8, 255)


class Problem(NamedTuple):
    rows: int  # a sequence's queries × group
    kv_heads: int
    widest: int  # the larger head size
    element_bytes: int  # the larger of the queries' and the cache's
    direct: bool  # whether tiles can be copied from the cache to the MMA as they are


def tiles(problem: Problem, gpu: Gpu) -> Tiles:
    widest = power_of_2(problem.widest, 64)
    stages = 3 if gpu.roomy else 2
    if problem.element_bytes == 4:
        return Tiles(FEW_ROWS, 32 if widest <= 128 else 16, 4, 2, 2)
    if problem.rows <= FEW_ROWS:
        if widest > 64:
            return Tiles(FEW_ROWS, 8192 // widest, 4, stages, 2)
        if problem.direct and problem.kv_heads % 4 == 0:
            # Memory serves one head's 128-byte rows more slowly than several heads' together.
            return Tiles(FEW_ROWS, 32, 4, stages, 2, heads=4)
        return Tiles(FEW_ROWS, 64, 4, stages, 4)
    if not problem.direct:
        # Too few rows for wgmma, for which keys and values would take turns at one shared address:
        # see tests/ptxas_fault.py.
        return Tiles(32, 64 if widest == 64 else 32, 4, 2, 2)
    keys = 64 if widest <= 128 else 32
    return Tiles(64, keys, 4, stages if widest == 64 else 2, 3 if widest == 64 else 2)


def parts(tiles: Tiles, Hkv: int, keys: int, gpu: Gpu) -> int:
    """How many parts one KV head's work is cut into, or 0 if no tile's keys are to be split."""
    wanted = tiles.resident * gpu.multiprocessors * tiles.heads // Hkv
    return wanted if wanted > 1 and keys >= 2 * MIN_KEYS else 0


def ample(tiles: Tiles, tile_count: int, Hkv: int, gpu: Gpu) -> bool:
    return tile_count * Hkv // tiles.heads >= AMPLE_WAVES * tiles.resident * gpu.multiprocessors


def suits_dense(rows: int, lanes: int, keys: int, gpu: Gpu) -> bool:
    """Whether a dense call with `lanes` = B × Hkv is a decode step, or cannot fill the chip."""
    few = rows <= DENSE_ROWS and lanes * cdiv(rows, 64) <= 2 * gpu.multiprocessors
    return (few or rows <= FEW_ROWS) and keys >= DENSE_KEYS


def merge_tiles(parts_per_tile: int, v_dim: int) -> tuple[int, int]:
    """The parts that the merge reads in one step, and its warps."""
    return (8192 // max(v_dim, 64), 8) if parts_per_tile > 8 else (8, 1)
