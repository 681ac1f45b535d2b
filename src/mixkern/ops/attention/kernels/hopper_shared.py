"""What attention's Gluon kernels share: the order of their tiles, their masks and descriptors."""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mixkern._device.hopper import describe, per_row
from mixkern.ops.attention.kernels.dropout import word
from mixkern.ops.attention.kernels.masks import View, first_key, key_stop
from mixkern.ops.attention.kernels.sequences import LENGTHS, Call

ROWS = gl.constexpr(64)  # one warpgroup's MMA height
COUNTS = (*LENGTHS, "lanes", "batch_lanes", "section_lanes")


class Work(NamedTuple):
    """A tile is one slot of tokens in one lane. A lane is a batch row's head, or run of heads."""

    call: Call
    slots: gl.tensor
    lanes: gl.tensor
    batch_lanes: gl.tensor
    section_lanes: gl.tensor


@gluon.jit
def tile_index(wave: gl.tensor) -> gl.tensor:
    """Waves run back and forth over the programs, which evens out tiles of falling cost."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    return wave * programs + gl.where(wave & 1 == 0, program, programs - 1 - program)


@gluon.jit
def count_waves(work: Work) -> gl.tensor:
    tiles = work.slots * work.lanes
    whole = tiles // gl.num_programs(0)
    return whole + (tile_index(whole) < tiles).to(gl.int32)


@gluon.jit
def divide(a: gl.tensor, b: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    quotient = (a.to(gl.uint32) // b.to(gl.uint32)).to(gl.int32)
    return quotient, a - quotient * b


@gluon.jit
def schedule(work: Work, wave: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """This program's tile in a wave: its batch row, its lane in that row, and its slot."""
    return scheduled(work, work.slots * work.lanes - 1 - tile_index(wave))


@gluon.jit
def scheduled(work: Work, index: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The tile that has `index` others after it.

    Lanes go in sections whose keys fit L2. Sections take their slots in alternate directions, so
    that a causal tile's cost never jumps, and the last one ends on slot 0.
    """
    section, index = divide(index, work.slots * work.section_lanes)
    first_lane = section * work.section_lanes
    slot, lane = divide(index, gl.minimum(work.section_lanes, work.lanes - first_lane))
    batch, lane = divide(first_lane + lane, work.batch_lanes)
    return batch, lane, gl.where(section & 1 == 0, slot, work.slots - 1 - slot)


@gluon.jit
def matrix(block: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """A block that `from_any_start` describes, without its leading axes."""
    return block.reshape([block.shape[3], block.shape[4]])


@gluon.jit
def hide(
    x: gl.tensor,
    FILL: gl.constexpr,
    key: gl.tensor,
    view: View,
    token: gl.tensor,
    PACK: gl.constexpr,
    live: gl.tuple = None,
) -> gl.tensor:
    """Fill what is hidden. The columns start at `key`, and the rows, PACK a token, at `token`.

    `live` is the first token that sees anything, and one past the last.
    """
    KEYS: gl.constexpr = x.shape[1]
    LAYOUT: gl.constexpr = x.type.layout
    tokens = token + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None] // PACK
    columns = gl.arange(0, KEYS, gl.SliceLayout(0, LAYOUT))[None, :]
    # Only bits 1 and 2 of a column differ between threads. With those moved to the other side,
    # each entry is compared with a constant.
    fixed, origin = columns & ~6, _opaque(key) + (columns & 6)
    if key < first_key(view, token + ROWS // PACK - 1):
        x = gl.where(fixed >= first_key(view, tokens) - origin, x, FILL)
    cut = key + KEYS > key_stop(view, token)
    if live is not None:
        cut |= (token < live[0]) | (token + ROWS // PACK > live[1])
    if cut:
        stop = key_stop(view, tokens) - origin
        if live is not None:
            stop = gl.where((tokens >= live[0]) & (tokens < live[1]), stop, 0)
        x = gl.where(fixed < stop, x, FILL)
    return x


@gluon.jit
def column_words(seed: gl.tensor, first: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Dropout's words for columns whose indices start at `first`. They are split as in `hide`."""
    columns = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    origin = _opaque(seed.to(gl.int32) + first) + (columns & 6)
    return word(origin.to(gl.uint32), columns & ~6)


@gluon.jit
def _opaque(x: gl.tensor) -> gl.tensor:
    """Hide that x counts steps. Triton 3.9 would keep a counter for each row, and spill."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.int32, True, 1)


@gluon.jit
def store_rows(
    Out: gl.tensor,
    rows: gl.tensor,
    x: gl.tensor,
    real: gl.tensor,
    SIZE: gl.constexpr,
    FIRST: gl.constexpr = 0,
) -> None:
    """Write straight from registers to the `real` rows of a contiguous (..., SIZE) tensor.

    x holds the columns from FIRST on.
    """
    columns = gl.arange(FIRST, FIRST + x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    Out += per_row(rows, x).to(gl.int64) * SIZE + columns
    gl.store(Out, x.to(Out.dtype.element_ty), per_row(real, x) & (columns < SIZE))


def from_any_start(x: Tensor, rows: int, dim: int) -> TensorDescriptor:
    """Address tokens as (batch, head, start, token − start, dim).

    TMA gives zeros for a negative coordinate, so nothing before `start` is ever read.
    """
    (B, T, H, D), (batch, token, head, _) = x.shape, x.stride()
    return describe(x, (1, 1, 1, rows, dim), (B, H, T, T, D), (batch, head, token, token, 1))
