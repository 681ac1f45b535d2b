"""Tile sizes for attention's kernels."""

import functools
import math
from typing import NamedTuple

from mixkern._core.gpu import Gpu, power_of_2

NARROW = 512  # a window of at most this many keys is mostly edges
# With fewer logits a call is over before the host has built the Hopper kernel's descriptors.
HOPPER_LOGITS = 2**24
HOPPER_ROWS = 64  # with fewer, the Hopper kernel's tiles would be mostly empty
L2_BYTES = 2**25  # how much of Hopper's L2 cache the keys and values in use may fill


class Problem(NamedTuple):
    rows: int  # of one KV head: queries × group
    group: int
    keys: int  # the most that one query sees
    windowed: bool
    dim: int
    v_dim: int
    element_bytes: int
    biased: bool


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    split: bool  # whether steps that need no mask get a loop of their own
    dim: int
    v_dim: int


class HopperTiles(NamedTuple):
    warpgroups: int
    keys: int
    stages: int
    q_stages: int
    take_turns: bool
    pack: int  # heads in a tile
    dim: int
    v_dim: int
    section_heads: int  # KV heads that are worked on together
    programs: int


@functools.lru_cache(256)
def tiles(problem: Problem, gpu: Gpu) -> Tiles:
    dim, v_dim = power_of_2(problem.dim, 16), power_of_2(problem.v_dim, 16)
    widest = max(dim, v_dim)
    roomy = gpu.shared_bytes >= 160 * 1024
    narrow = problem.windowed and problem.keys <= NARROW
    if problem.element_bytes == 4:
        shape = (64, 32, 4, 2) if widest <= 64 else (4096 // widest, 4096 // widest, 4, 1)
    elif problem.rows <= 16:
        shape = (16, 64 if widest <= 128 else 32, 4, 3 if roomy else 2)
    elif widest > 128:
        shape = (64, 32, 4, 2) if roomy else (32, 32, 4, 2)
    elif narrow or problem.biased:
        shape = (64, 32, 4, 3)
    elif widest <= 64:
        shape = (64, 64, 4, 3)
    else:
        shape = (128, 64, 8, 3 if roomy else 2)
    split = not (narrow or problem.biased or problem.element_bytes == 4)
    return Tiles(*shape, split, dim, v_dim)


@functools.lru_cache(256)
def hopper_tiles(problem: Problem, gpu: Gpu) -> HopperTiles:
    v_dim = power_of_2(problem.v_dim, 64)
    dim = power_of_2(problem.dim, v_dim)  # the queries' tile also stages the output
    if dim == 256:
        shape = (2, 64, 2, 1, False)
    elif dim == 128:
        shape = (2, 128, 2, 2, True)
    elif problem.windowed and problem.keys <= NARROW:
        shape = (3, 64, 6, 3, False)
    else:
        shape = (3, 128, 3, 2, True)
    section_heads = max(L2_BYTES // (problem.keys * (problem.dim + problem.v_dim) * 2), 1)
    pack = math.gcd(problem.group, 8)
    return HopperTiles(*shape, pack, dim, v_dim, section_heads, gpu.multiprocessors)
