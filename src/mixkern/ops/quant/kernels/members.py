"""Device functions that find a program's tile in a table with a record for each member.

A member's values lie at an offset from one base tensor, even if they are in another allocation.
The constants are those of a `Tiling`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mixkern._device.codes import widen

# A record's int64 fields. Offsets and strides count elements.
FIRST_TILE = tl.constexpr(0)
VALUES_AT = tl.constexpr(1)
ROW_STRIDE = tl.constexpr(2)
COLUMN_STRIDE = tl.constexpr(3)
HEIGHT = tl.constexpr(4)
WIDTH = tl.constexpr(5)
DATA_AT = tl.constexpr(6)
SCALES_AT = tl.constexpr(7)
FIELDS = tl.constexpr(8)


class Tile(NamedTuple):
    member: tl.tensor
    record: tl.tensor
    top: tl.tensor
    left: tl.tensor
    width: tl.tensor  # the member's
    rows: tl.tensor  # those of the tile's rows and columns that lie in the member
    columns: tl.tensor


@triton.jit
def find_tile(
    table: tl.tensor,
    count: tl.tensor,
    index: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> Tile:
    member = 0
    while count > 1:
        half = count >> 1
        first = tl.load(table + (member + half) * FIELDS + FIRST_TILE).to(tl.int32)
        member += tl.where(first <= index, half, 0)
        count -= half
    record = table + member * FIELDS
    index -= tl.load(record + FIRST_TILE).to(tl.int32)
    width = _field(record, WIDTH, 16 if ALIGNED else 1)
    down, across = index, index * 0
    if width > COLUMNS:
        tiles_across = tl.cdiv(width, COLUMNS).to(tl.int32)
        down, across = index // tiles_across, index % tiles_across
    top, left = down.to(tl.int64) * ROWS, across.to(tl.int64) * COLUMNS
    rows = tl.minimum(tl.load(record + HEIGHT) - top, ROWS).to(tl.int32)
    columns = tl.minimum(width - left, COLUMNS).to(tl.int32)
    if ALIGNED:
        columns = columns & -16
        columns = tl.multiple_of(columns, 16)
    return Tile(member, record, top, left, width, rows, columns)


@triton.jit
def values_of(
    base: tl.tensor, tile: Tile, ROWS: tl.constexpr, columns: tl.tensor, ALIGNED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers to these columns of a tile's values, and their mask."""
    VECTOR: tl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth if ALIGNED else 1
    row_stride = _field(tile.record, ROW_STRIDE, VECTOR)
    row, column = tl.arange(0, ROWS)[:, None], columns[None, :]
    start = base + (_field(tile.record, VALUES_AT, VECTOR) + tile.top * row_stride)
    if ALIGNED:
        pointers = start + tile.left + column + row * row_stride
    else:
        pointers = start + (tile.left + column) * tl.load(tile.record + COLUMN_STRIDE)
        pointers += row * row_stride
    return pointers, (row < tile.rows) & (column < tile.columns)


@triton.jit
def load_values(
    base: tl.tensor,
    tile: Tile,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    RUNS: tl.constexpr,
) -> tl.tensor:
    """A tile's values in float32, with zeros outside the member. RUNS: each 16 belong together."""
    if TRANSPOSED:
        VECTOR: tl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
        row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        start = base + _field(tile.record, VALUES_AT, VECTOR) + tile.top
        pointers = start + row + (tile.left + column) * _field(tile.record, COLUMN_STRIDE, VECTOR)
        mask = (row < tl.multiple_of(tile.rows & -16, 16)) & (column < tile.columns)
        return widen(tl.load(pointers, mask, 0))
    elif RUNS and ALIGNED and base.dtype.element_ty.primitive_bitwidth == 16:
        # Two loads of 8 leave each run of 16 in one thread, which then scales and packs it alone.
        half = tl.arange(0, COLUMNS // 2)
        pointers, mask = values_of(base, tile, ROWS, half // 8 * 16 + half % 8, ALIGNED)
        x = tl.join(tl.load(pointers, mask, 0), tl.load(pointers + 8, mask, 0))
        x = tl.permute(tl.reshape(x, (ROWS, COLUMNS // 16, 8, 2)), (0, 1, 3, 2))
        return widen(tl.reshape(x, (ROWS, COLUMNS)))
    else:
        pointers, mask = values_of(base, tile, ROWS, tl.arange(0, COLUMNS), ALIGNED)
        return widen(tl.load(pointers, mask, 0))


@triton.jit
def payloads_of(
    data: tl.tensor,
    tile: Tile,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PER_BYTE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers to a tile's bytes of data, and their mask."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS // PER_BYTE)[None, :]
    width, columns = tile.width // PER_BYTE, tile.columns // PER_BYTE
    start = tl.load(tile.record + DATA_AT) + tile.top * width + tile.left // PER_BYTE
    if ALIGNED:
        start = tl.multiple_of(start, 16 // PER_BYTE)
        if PER_BYTE == 2:
            width, columns = tl.multiple_of(width, 8), tl.multiple_of(columns, 8)
    return data + start + column + row * width, (row < tile.rows) & (column < columns)


@triton.jit
def scales_of(
    scale_inv: tl.tensor,
    tile: Tile,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers to the scales of a tile's 1 × BLOCK blocks, and their mask."""
    row, block = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS // BLOCK)[None, :]
    across = tl.cdiv(tile.width, BLOCK)
    start = tl.load(tile.record + SCALES_AT) + tile.top * across + tile.left // BLOCK
    mask = (row < tile.rows) & (block * BLOCK < tile.columns)
    return scale_inv + start + block + row * across, mask


@triton.jit
def square_scale_of(scale_inv: tl.tensor, tile: Tile, BLOCK: tl.constexpr) -> tl.tensor:
    """The pointer to the scale of the BLOCK × BLOCK block that holds the whole tile."""
    block = tile.top // BLOCK * tl.cdiv(tile.width, BLOCK) + tile.left // BLOCK
    return scale_inv + tl.load(tile.record + SCALES_AT) + block


@triton.jit
def _field(record: tl.tensor, FIELD: tl.constexpr, MULTIPLE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(record + FIELD), MULTIPLE)
