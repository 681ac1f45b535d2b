"""The tile of a Gluon program that holds rows of one side, and walks over the other's tokens."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixkern.ops.attention.kernels.hopper_shared import Work
from mixkern.ops.attention.kernels.masks import View
from mixkern.ops.attention.kernels.sequences import locate, reach, turned


class Tile(NamedTuple):
    """Rows and columns count from their sequence's first, which lies at `*_origin`."""

    batch: gl.tensor
    lane: gl.tensor
    row: gl.tensor
    row_origin: gl.tensor
    rows: gl.tensor  # in the sequence
    row_start: gl.tensor  # rows outside row_start..row_end see nothing
    row_end: gl.tensor
    column_origin: gl.tensor
    view: View
    first: gl.tensor  # the columns are `steps` whole steps, which start here
    stride: gl.tensor
    steps: gl.tensor


@gluon.jit
def find_tile(
    work: Work,
    place: gl.tuple,
    HEIGHT: gl.constexpr,
    COLUMNS: gl.constexpr,
    OF_KEYS: gl.constexpr,
    upwards: gl.tensor = None,
) -> Tile:
    batch, lane, slot = place
    if OF_KEYS:  # under a causal mask it is the last keys that cost least
        sequence, row = locate(work.call, batch, work.slots - 1 - slot, HEIGHT, 1, True)
        origin, rows, column_origin = sequence.k_first, sequence.Tk, sequence.q_first
        start, end, view = sequence.view.start, sequence.view.end, turned(sequence)
    else:
        sequence, row = locate(work.call, batch, slot, HEIGHT, 1, False)
        origin, rows, column_origin = sequence.q_first, sequence.Tq, sequence.k_first
        asking = turned(sequence)
        start, end, view = asking.start, asking.end, sequence.view
    bottom, span = reach(view, gl.maximum(row, start), gl.minimum(row + HEIGHT, end))
    steps = (span + COLUMNS - 1) // COLUMNS
    top = gl.minimum(bottom + steps * COLUMNS, view.end)
    first, stride = top - COLUMNS, -COLUMNS
    if upwards is not None:
        first = gl.where(upwards, top - steps * COLUMNS, first)
        stride = gl.where(upwards, COLUMNS, stride)
    walk = first, stride, steps
    return Tile(batch, lane, row, origin, rows, start, end, column_origin, view, *walk)
