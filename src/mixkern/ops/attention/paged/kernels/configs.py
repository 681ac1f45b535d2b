"""Choosing a decoding kernel, its tiles, and how many programs share a call's keys."""

from typing import NamedTuple

from mixkern._device.gpu import Gpu, cdiv, chooser, power_of_2

FEW_ROWS = 16
MIN_KEYS = 256  # a part with fewer keys costs more to merge than it saves
# With this many tiles per resident program, even ragged lengths keep the chip full unsplit.
AMPLE_WAVES = 8
SHORT_KEYS = 512  # a program reads this many in about the time that a second launch adds
STEP_KEYS = 16  # a warp's block, which lies in one page
FEWEST_STEPS = 2  # of a job that is one of several
LONG_JOB = 1024  # keys; with fewer, a long merge costs more than further programs gain
STEP_SEQUENCES = 128  # the most whose lengths a warp reads at once


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    resident: int  # programs that a multiprocessor holds at once
    heads: int  # KV heads in a program, one to a warp if there are several
    dim: int
    v_dim: int

    @property
    def registers(self) -> int:
        """The most that a thread may use, for that many programs to fit."""
        return min(2**16 // (self.resident * self.warps * 32) // 8 * 8, 255)


class ShortTiles(NamedTuple):
    """For the kernel that needs only one launch."""

    splits: int
    keys: int
    warps: int
    stages: int
    group: int
    dim: int
    v_dim: int


class StepTiles(NamedTuple):
    warps: int
    heads: int  # KV heads in a program
    stages: int
    merged: int  # the parts that the merge reads at once
    group: int
    dim: int
    v_dim: int


class Step(NamedTuple):
    """For Hopper's kernel. Each sequence has `splits` jobs, unless they deal out `parts` shares."""

    tiles: StepTiles
    splits: int
    parts: int


class Problem(NamedTuple):
    sequences: int
    queries: int  # of each sequence or, if they are packed, of all
    packed: bool
    keys: int  # the most that one query sees
    kv_heads: int
    group: int
    dim: int
    v_dim: int
    element_bytes: int  # the larger of the queries' and the cache's
    direct: bool  # whether tiles can be copied from the cache to the MMA as they are
    page: int  # its size, or 0 for a dense cache

    @property
    def single(self) -> bool:
        """Whether each paged sequence has one 16-bit query, in small groups of small heads."""
        small = self.group <= FEW_ROWS and max(self.dim, self.v_dim) <= 256
        one = self.page > 0 and not self.packed and self.queries == 1
        return one and small and self.element_bytes == 2


class Choice(NamedTuple):
    tiles: Tiles
    tile_count: int  # of one KV head; in a packed call, at most
    parts: int
    merge_block: int  # the parts that the merge reads in one step
    merge_warps: int


@chooser
def choose(problem: Problem, gpu: Gpu) -> Choice | ShortTiles | Step:
    if one_launch := hopper_step(problem, gpu) or short_tiles(problem, gpu):
        return one_launch
    B, Tq, packed, keys, Hkv, group, dim, v_dim = problem[:8]
    # In a packed call, one sequence may have all the tokens that are left once each has one.
    rows = group * (max(Tq - B + 1, 1) if packed else Tq)
    tiles = Tiles(*_shape(problem, rows, gpu), power_of_2(dim, 16), power_of_2(v_dim, 16))
    if packed:  # each sequence, and the padding, may end in a short tile
        tile_count, ample = Tq * group // tiles.rows + min(B + 1, Tq), False
    else:
        tile_count = B * cdiv(rows, tiles.rows)
        wave = tiles.resident * gpu.multiprocessors
        ample = tile_count * Hkv // tiles.heads >= AMPLE_WAVES * wave
    count = 0 if ample else parts(tiles, Hkv, keys, gpu)
    merge = (8192 // max(tiles.v_dim, 64), 8) if count >= 9 * B else (8, 1)
    return Choice(tiles, tile_count, count, *merge)


def hopper_step(problem: Problem, gpu: Gpu) -> Step | None:
    B, _, _, keys, Hkv = problem[:5]
    if not (gpu.hopper and problem.single and problem.direct) or problem.page % STEP_KEYS:
        return None
    if B >= 2**16 or B * keys >= 2**33:  # the grid's last axis, and the count of all steps
        return None
    tiles = _step_tiles(problem)
    # This many programs draw all of the memory's bandwidth. More would only add to the merges.
    programs = gpu.multiprocessors // 8 * 8 * (2 if tiles.dim + tiles.v_dim == 128 else 1)
    parts = max(programs * tiles.heads // Hkv, 1)
    if B == 1 or keys <= SHORT_KEYS:
        fewest = FEWEST_STEPS * STEP_KEYS * tiles.warps // tiles.heads
        splits = parts // B
        if splits > 4 * tiles.merged:
            splits = min(max(keys // LONG_JOB, splits // 2), splits)
        return Step(tiles, max(min(splits, keys // fewest), 1), 0)
    if B // parts >= AMPLE_WAVES:
        return Step(tiles, 1, 0)
    return Step(tiles, 1, parts) if B <= STEP_SEQUENCES else None


def _step_tiles(problem: Problem) -> StepTiles:
    group, dim, v_dim = power_of_2(problem.group), *(power_of_2(x, 64) for x in problem[6:8])
    # Rows of 80 or 96 share cache lines with their neighbours, so one program reads four heads.
    heads = 4 if problem.dim % 64 and problem.kv_heads % 4 == 0 and group == 1 else 1
    merged = min(2**14 // (heads * group * v_dim), 16)  # as many as the registers hold
    return StepTiles(4, heads, 2 if dim + v_dim > 256 else 3, merged, group, dim, v_dim)


def short_tiles(problem: Problem, gpu: Gpu) -> ShortTiles | None:
    """None unless a few paged sequences have one 16-bit query each."""
    B, _, _, keys, Hkv, group, dim, v_dim = problem[:8]
    if not problem.single:
        return None
    padded = power_of_2(group), power_of_2(dim, 16), power_of_2(v_dim, 16)
    widest = max(*padded[1:], 128)
    # The merge holds all the partial results in registers.
    most = min(gpu.multiprocessors // (B * Hkv), 2**14 // (padded[0] * padded[2]), 16)
    if most < 2:
        return None
    splits = power_of_2(most + 1) // 2
    # Longer sequences stream faster through the general kernel, which also evens out their lengths.
    if keys > splits * SHORT_KEYS:
        return None
    return ShortTiles(splits, 8192 // widest, 4, 3 if gpu.roomy else 2, *padded)


def _shape(problem: Problem, rows: int, gpu: Gpu) -> tuple[int, int, int, int, int, int]:
    """The first six fields of Tiles, for a sequence with this many rows."""
    widest = power_of_2(max(problem.dim, problem.v_dim), 64)
    stages = 3 if gpu.roomy else 2
    if widest > 256:  # one program fills a multiprocessor's registers, unless it has few rows
        if problem.element_bytes == 4:
            return FEW_ROWS, 16, 8, 1, 1, 1
        if rows > FEW_ROWS:
            tall = problem.direct and gpu.capability == 90 and rows > 32
            return 64 if tall else 32, 32 if gpu.roomy else 16, 8, 2, 1, 1
    if problem.element_bytes == 4:
        return FEW_ROWS, 32 if widest <= 128 else 16, 4, 2, 2, 1
    if rows <= FEW_ROWS:
        if widest > 64:
            return FEW_ROWS, 8192 // widest, 4, stages, 2, 1
        if problem.direct and problem.kv_heads % 4 == 0:
            # Memory serves one head's 128-byte rows more slowly than several heads' together.
            return FEW_ROWS, 32, 4, stages, 2, 4
        return FEW_ROWS, 64, 4, stages, 4, 1
    if not problem.direct:
        # Too few rows for wgmma, for which keys and values would take turns at one shared address:
        # see tests/ptxas_fault.py.
        return 32, 64 if widest == 64 else 32, 4, 2, 2, 1
    keys = 64 if widest <= 128 else 32
    return 64, keys, 4, stages if widest == 64 else 2, 3 if widest == 64 else 2, 1


def parts(tiles: Tiles, Hkv: int, keys: int, gpu: Gpu) -> int:
    """How many parts one KV head's work is cut into, or 0 if no tile's keys are to be split."""
    wanted = tiles.resident * gpu.multiprocessors * tiles.heads // Hkv
    return wanted if wanted > 1 and keys >= 2 * MIN_KEYS else 0
