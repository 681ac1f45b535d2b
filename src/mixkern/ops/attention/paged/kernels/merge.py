"""Merging the partial results of tiles whose keys were split, and adding the sink once."""

from typing import NamedTuple

import triton
import triton.language as tl

from mixkern._device.arithmetic import narrow
from mixkern._device.softmax import merge_splits

NOTE = tl.constexpr(5)  # a split tile's first part, parts, batch row, first row and row count
ROW_LANES = tl.constexpr(8)  # programs that share a tile's rows


class Workspace(NamedTuple):
    outs: tl.tensor  # (parts, Hkv, ROWS, PADDED_DV), each normalised by itself
    lses: tl.tensor  # (parts, Hkv, ROWS), without the sink
    count: tl.tensor  # of split tiles
    notes: tl.tensor


def workspace_floats(parts: int, Hkv: int, rows: int, v_dim: int) -> int:
    return parts * (Hkv * rows * (v_dim + 1) + NOTE.value) + 1


@triton.jit
def carve(
    Space: tl.tensor, parts: tl.tensor, Hkv: tl.tensor, ROWS: tl.constexpr, PADDED_DV: tl.constexpr
) -> Workspace:
    Lses = Space + parts * Hkv * ROWS * PADDED_DV
    Count = (Lses + parts * Hkv * ROWS).to(tl.pointer_type(tl.int32))
    return Workspace(Space, Lses, Count, Count + 1)


@triton.jit(do_not_specialize=["parts", "Tq", "Hkv"])
def merge_kernel(
    Space: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    Sinks: tl.tensor,
    parts: tl.tensor,
    Tq: tl.tensor,
    Hkv: tl.tensor,
    GROUP: tl.constexpr,
    DV: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_DV: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, kv_head, Hq = tl.program_id(0) // Hkv, tl.program_id(0) % Hkv, Hkv * GROUP
    space = carve(Space, parts, Hkv, ROWS, PADDED_DV)
    Note = space.notes + tile * NOTE
    first_part, splits = tl.load(Note), tl.load(Note + 1)
    batch, first_row = tl.load(Note + 2).to(tl.int64), tl.load(Note + 3)
    rows = tl.where(tile < tl.load(space.count), tl.load(Note + 4), 0)
    columns = tl.arange(0, PADDED_DV)

    for row in range(tl.program_id(1), rows, ROW_LANES):
        token, head = (first_row + row) // GROUP, kv_head * GROUP + (first_row + row) % GROUP
        sink = -float("inf") if Sinks is None else tl.load(Sinks + head).to(tl.float32)
        split_rows = (first_part * Hkv + kv_head) * ROWS + row, Hkv * ROWS, splits
        out, lse = merge_splits(space.outs, space.lses, split_rows, sink, columns, PADDED_DV, BLOCK)
        tl.store(Lse + (batch * Hq + head) * Tq + token, lse)
        Row = Out + ((batch * Tq + token) * Hq + head) * DV
        tl.store(Row + columns, narrow(out, Out.dtype.element_ty), columns < DV)
