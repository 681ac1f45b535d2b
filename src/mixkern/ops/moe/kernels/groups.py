"""How a program finds its group and its tile from the sizes alone.

Sizes are cut down to what fits in M rows, whatever they are. The rows past their sum count as one
more group, numbered E. `groups` is 0, 1, 2, ... up to `group_lanes`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mixkern._device.gpu import cdiv, power_of_2

BAND = tl.constexpr(16)  # row tiles that take the columns together, and so share weights in L2


class Tile(NamedTuple):
    group: tl.tensor
    start: tl.tensor  # the group's first row
    stop: tl.tensor
    row: tl.tensor  # the tile's first; at or past `stop` if the program is one too many
    column_tile: tl.tensor


def group_lanes(groups: int) -> int:
    """The length of the vector that holds the sizes."""
    return power_of_2(groups + 1, 64)


def most_row_tiles(rows: int, groups: int, tile_rows: int) -> int:
    return min(cdiv(rows, tile_rows) + groups, rows)


@triton.jit
def _bounds(
    Sizes: tl.tensor, E: tl.tensor, M: tl.tensor, groups: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    sizes = tl.minimum(tl.maximum(tl.load(Sizes + groups, groups < E).to(tl.int64), 0), M)
    sizes = tl.where(groups < E, sizes, M)
    sums = tl.cumsum(sizes, 0)
    return tl.minimum(sums - sizes, M).to(tl.int32), tl.minimum(sums, M).to(tl.int32)


@triton.jit
def _entry(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit
def group_rows(
    Sizes: tl.tensor, group: tl.tensor, E: tl.tensor, M: tl.tensor, groups: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    starts, stops = _bounds(Sizes, E, M, groups)
    return _entry(starts, groups == group), _entry(stops, groups == group)


@triton.jit
def blocks_before(
    Sizes: tl.tensor, group: tl.tensor, E: tl.tensor, M: tl.tensor, groups: tl.tensor
) -> tl.tensor:
    """How many blocks of 128 rows the earlier groups take."""
    starts, stops = _bounds(Sizes, E, M, groups)
    return tl.sum(tl.where(groups < group, tl.cdiv(stops - starts, 128), 0))


@triton.jit
def in_bands(
    index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The row tile and the column tile that come `index`th."""
    top = index // (BAND * column_tiles) * BAND
    height, within = tl.maximum(tl.minimum(row_tiles - top, BAND), 1), index - top * column_tiles
    return top + within % height, within // height


@triton.jit
def find_tile(
    Sizes: tl.tensor,
    E: tl.tensor,
    M: tl.tensor,
    column_tiles: tl.tensor,
    ROWS: tl.constexpr,
    groups: tl.tensor,
) -> Tile:
    starts, stops = _bounds(Sizes, E, M, groups)
    tiles = tl.cdiv(stops - starts, ROWS) * column_tiles
    passed = tl.cumsum(tiles, 0) <= tl.program_id(0)
    group = tl.sum(passed.to(tl.int32))
    start, stop = _entry(starts, groups == group), _entry(stops, groups == group)
    index = tl.program_id(0) - tl.sum(tl.where(passed, tiles, 0))
    row_tile, column_tile = in_bands(index, tl.cdiv(stop - start, ROWS), column_tiles)
    return Tile(group, start, stop, start + row_tile * ROWS, column_tile)
