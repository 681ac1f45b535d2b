"""Building the table of members that lets one launch cover a group: on the host where the shapes
are known there, and by a kernel where they are not."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._core.cache import entry
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.plans import launch, planned
from mixkern._versions.torch import current_stream
from mixkern._versions.triton import INTERPRETED
from mixkern.ops.quant.kernels import configs
from mixkern.ops.quant.kernels.configs import Pass, Tiles
from mixkern.ops.quant.kernels.members import (
    COLUMN_STRIDE,
    DATA_AT,
    FIELDS,
    FIRST_TILE,
    HEIGHT,
    ROW_STRIDE,
    SCALES_AT,
    VALUES_AT,
    WIDTH,
)
from mixkern.ops.quant.recipe import Recipe, Shape, size

# A member's values: bytes from the base, shape and strides.
Place = tuple[int, Sequence[int], Sequence[int]]


class Tiling(NamedTuple):
    table: Tensor
    members: int
    tile_count: int  # or more: a tile past the last does nothing
    tiles: Tiles
    aligned: bool  # rows are whole runs of 16 elements, contiguous and aligned unless `transposed`
    transposed: bool  # the columns of the values are such runs


def tile_tensors(tensors: Sequence[Tensor], recipe: Recipe, compiled: bool) -> Tiling:
    start = tensors[0].data_ptr()
    places = tuple([(x.data_ptr() - start, x.shape, x.stride()) for x in tensors])
    return _tiling(tensors[0], places, recipe, "quantize", compiled)


def tile_output(out: Tensor, shapes: Sequence[Shape], recipe: Recipe, compiled: bool) -> Tiling:
    """For values that lie back to back in `out`."""
    places, offset = [], 0
    for shape in shapes:
        places.append((offset, shape, (shape[1], 1)))
        offset += size(shape) * out.element_size()
    return _tiling(out, tuple(places), recipe, "dequantize", compiled)


def _tiling(
    base: Tensor, places: tuple[Place, ...], recipe: Recipe, pass_: Pass, compiled: bool
) -> Tiling:
    """The table on base's device. Recent ones are kept, which saves building and copying them."""
    key = places, base.element_size(), base.data_ptr() % 16, recipe, pass_
    if not base.is_cuda:
        return _build(*key)
    if INTERPRETED:  # it would copy only the base tensor to the host
        raise ValueError("the tensors are on a GPU; TRITON_INTERPRET=1 needs them on the CPU")
    # A CUDA graph outlives what is kept, so it records a copy of its own. Compiled code may be
    # warming up in a graph's memory pool, where nothing but its results may stay allocated.
    if compiled or torch.cuda.is_current_stream_capturing():
        return _upload(key)
    device = base.get_device()
    # Kept by stream, since only that one is ordered after the copy and before the release.
    kept = entry(_upload, key, device, current_stream(device))
    if kept.value is None:
        kept.value = _upload(key)
    return kept.value


def _upload(key: tuple) -> Tiling:
    kept = entry(_build, key)
    built = kept.value = kept.value or _build(*key)
    return built._replace(table=built.table.pin_memory().cuda(non_blocking=True))


def _build(
    places: tuple[Place, ...], itemsize: int, misalignment: int, recipe: Recipe, pass_: Pass
) -> Tiling:
    filled = [place for place in places if size(place[1])]
    transposed = bool(filled) and all(
        _in_runs(at | misalignment, shape[::-1], strides[::-1], itemsize)
        for at, shape, strides in filled
    )
    run = configs.choose(pass_, recipe, True, False).columns
    members, aligned, data_at, scales_at = [], True, 0, 0
    for at, given, given_strides in places:
        shape, strides = given, given_strides
        if size(given) == 0:
            at, shape, strides = 0, (0, 0), (0, 1)
        elif transposed:
            aligned &= shape[1] % 16 == 0
        else:
            if _can_recut(shape, strides, recipe) and size(shape) % run == 0:
                shape, strides = (size(shape) // run, run), (run, 1)
            aligned &= _in_runs(at | misalignment, shape, strides, itemsize)
        members.append((at // itemsize, *strides, *shape, data_at, scales_at))
        data_at += size(recipe.data_shape(given))
        scales_at += size(recipe.scale_shape(given))

    tiles, tile_count = configs.choose(pass_, recipe, aligned, transposed), 0
    records: list[int] = []
    for member in members:
        records += (tile_count, *member)
        height, width = member[3:5]
        # An empty member gets a tile too, which writes its scale.
        tile_count += max(cdiv(height, tiles.rows) * cdiv(width, tiles.columns), 1)
    table = torch.tensor(records, dtype=torch.int64, device="cpu")
    return Tiling(table, len(members), tile_count, tiles, aligned, transposed)


def _in_runs(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    return strides[1] == 1 and (address | strides[0] * itemsize | shape[1]) % 16 == 0


def _can_recut(shape: Sequence[int], strides: Sequence[int], recipe: Recipe) -> bool:
    """Whether rows a tile wide would hold the same blocks. Each tile is then one run of memory."""
    contiguous = (strides[0], strides[1]) == (shape[1], 1)
    return contiguous and not recipe.square and shape[1] % recipe.block[1] == 0


def tile_runs(
    x: Tensor,
    group_sizes: Tensor,
    transposed: bool,
    recipe: Recipe,
    data: Tensor,
    scale_inv: Tensor,
    row_offsets: Tensor,
) -> Tiling:
    """For runs of x's rows, or their transposes. Also writes `row_offsets`, and zeroes what the
    members leave of the buffers."""
    (height, width), strides, members = x.shape, x.stride(), len(group_sizes)
    in_runs = _in_runs(x.data_ptr(), x.shape, strides, x.element_size())
    aligned, in_columns = in_runs and not transposed, in_runs and transposed
    tiles, fold = configs.choose("quantize", recipe, aligned, in_columns), 1
    if aligned and _can_recut(x.shape, strides, recipe) and width and width % tiles.columns == 0:
        fold, width, strides = width // tiles.columns, tiles.columns, (tiles.columns, 1)
    down, across = (tiles.columns, tiles.rows) if transposed else (tiles.rows, tiles.columns)
    tile_count = (height * fold // down + members) * max(cdiv(width, across), 1)
    table = row_offsets.new_empty(members * FIELDS.value)
    block = (0, 0) if recipe.per_tensor else recipe.stored_block
    per_byte = 2 if recipe.element == "e2m1" else 1
    numbers = height, fold, width, *strides, int(transposed), *tiles[:2], *block, per_byte
    scale_bytes, scale_size = scale_inv.view(torch.uint8), scale_inv.element_size()
    _fill(table, row_offsets, group_sizes, numbers, data, scale_bytes, scale_size)
    return Tiling(table, members, tile_count, tiles, aligned, in_columns)


@planned
def _fill(
    table: Tensor,
    row_offsets: Tensor,
    sizes: Tensor,
    numbers: tuple[int, ...],
    data: Tensor,
    scale_bytes: Tensor,
    scale_size: int,
) -> None:
    members = sizes, sizes.stride(0), len(sizes)
    buffers = data, len(data), scale_bytes, len(scale_bytes), scale_size
    grid = (gpu_of(table).multiprocessors,)
    launch(rows_kernel, grid, table, row_offsets, *members, *numbers, *buffers, num_warps=8)


# None of the numbers is specialised, so that one build serves every format.
@triton.jit(do_not_specialize=[*range(2, 16), 17, 19, 20])
def rows_kernel(
    table: tl.tensor,
    row_offsets: tl.tensor,
    sizes: tl.tensor,
    size_stride: tl.int64,
    count: tl.int64,
    x_rows: tl.int64,
    fold: tl.int64,  # each of x's rows counts as this many, of x_width
    x_width: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    transposed: tl.int32,
    tile_rows: tl.int64,
    tile_columns: tl.int64,
    block_rows: tl.int64,  # 0 where a member has one scale
    block_columns: tl.int64,
    per_byte: tl.int64,
    data: tl.tensor,
    data_count: tl.int64,
    scale_bytes: tl.tensor,
    scale_byte_count: tl.int64,
    scale_size: tl.int64,
) -> None:
    STEP: tl.constexpr = 256
    zero = tl.full((), 0, tl.int64)
    done, rows_done, tiles_done, data_done, scales_done = zero, zero, zero, zero, zero
    flip = transposed != 0
    # Every program needs the totals; the first one writes the table.
    while done < count:
        member = done + tl.arange(0, STEP)
        real = member < count
        asked = tl.load(sizes + member * size_stride, real, 0).to(tl.int64)
        asked = tl.minimum(tl.maximum(asked, 0), x_rows)
        end = rows_done + tl.cumsum(asked, 0)
        start, end = tl.minimum(end - asked, x_rows), tl.minimum(end, x_rows)
        rows = (end - start) * fold
        height, width = tl.where(flip, x_width, rows), tl.where(flip, rows, x_width)
        tiles = tl.maximum(_blocks(height, width, tile_rows, tile_columns), 1)
        payloads = height * (width // per_byte)
        scales = _blocks(height, width, tl.maximum(block_rows, 1), tl.maximum(block_columns, 1))
        scales = tl.where(block_rows == 0, real.to(tl.int64), scales)

        record, mine = table + member * FIELDS, member < tl.where(tl.program_id(0) == 0, count, 0)
        tl.store(record + FIRST_TILE, tiles_done + tl.cumsum(tiles, 0) - tiles, mine)
        tl.store(record + VALUES_AT, start * fold * row_stride, mine)
        tl.store(record + ROW_STRIDE, tl.where(flip, column_stride, row_stride), mine)
        tl.store(record + COLUMN_STRIDE, tl.where(flip, row_stride, column_stride), mine)
        tl.store(record + HEIGHT, height, mine)
        tl.store(record + WIDTH, width, mine)
        tl.store(record + DATA_AT, data_done + tl.cumsum(payloads, 0) - payloads, mine)
        tl.store(record + SCALES_AT, scales_done + tl.cumsum(scales, 0) - scales, mine)
        tl.store(row_offsets + member + 1, end, mine)
        done += STEP
        rows_done = tl.max(end, 0)
        tiles_done += tl.sum(tiles, 0)
        data_done += tl.sum(payloads, 0)
        scales_done += tl.sum(scales, 0)
    tl.store(row_offsets, 0, tl.program_id(0) == 0)
    _clear(data, data_done, data_count)
    _clear(scale_bytes, scales_done * scale_size, scale_byte_count)


@triton.jit
def _blocks(height: tl.tensor, width: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return tl.cdiv(height, rows) * tl.cdiv(width, columns)


@triton.jit
def _clear(buffer: tl.tensor, start: tl.tensor, end: tl.tensor) -> None:
    """All programs together zero these bytes."""
    STEP: tl.constexpr = 4096
    at = (start // STEP + tl.program_id(0)) * STEP
    while at < end:
        index = tl.multiple_of(at, STEP) + tl.arange(0, STEP)
        if (at >= start) & (at + STEP <= end):  # a mask would split the stores into bytes
            tl.store(buffer + index, 0)
        else:
            tl.store(buffer + index, 0, (index >= start) & (index < end))
        at += tl.num_programs(0) * STEP
