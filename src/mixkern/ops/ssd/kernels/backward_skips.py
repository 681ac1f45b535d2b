"""The gradients of what bypasses the state: the gate z, and a D for each channel."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import read, strided, write
from mixkern._device.arithmetic import silu, silu_slope
from mixkern._device.gpu import cdiv
from mixkern._device.partials import add_up, partials_for
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import allocate, launch
from mixkern._device.pools import clear_padding
from mixkern.ops.ssd.inputs import Scan
from mixkern.ops.ssd.kernels.forward import forward
from mixkern.ops.ssd.kernels.products import operand_dtype

TOKENS, COLUMNS = 16, 256
MAX_PARTIALS = 128


@triton.jit
def _place(
    piece: tl.tuple, column: tl.tensor, WIDTH: tl.constexpr, P: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    tokens = piece.start + tl.arange(0, TOKENS)[:, None]
    return (piece.row, tokens, column // P, column % P), (tokens < piece.stop) & (column < WIDTH)


@triton.jit
def gate_kernel(
    y: tl.tuple,
    z: tl.tuple,
    dy: tl.tuple,
    dz: tl.tuple,
    sequences: tl.tuple,
    WIDTH: tl.constexpr,
    P: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write z's gradient, and turn y before its gate into its own gradient."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    for index in range(tl.program_id(1), piece_count(sequences, TOKENS), tl.num_programs(1)):
        where, mask = _place(piece_at(sequences, index, TOKENS), column, WIDTH, P, TOKENS)
        gate, gradient, out = read(z, where, mask), read(dy, where, mask), read(y, where, mask)
        write(y, where, gradient * silu(gate), mask)
        write(dz, where, gradient * out * silu_slope(gate), mask)


@triton.jit
def skip_kernel(
    x: tl.tuple,
    dy: tl.tuple,
    partials: tl.tuple,
    sequences: tl.tuple,
    WIDTH: tl.constexpr,
    P: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    summed = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for index in range(tl.program_id(1), piece_count(sequences, TOKENS), tl.num_programs(1)):
        where, mask = _place(piece_at(sequences, index, TOKENS), column, WIDTH, P, TOKENS)
        summed += read(x, where, mask) * read(dy, where, mask)
    write(partials, (tl.program_id(1), column), tl.sum(summed, 0, keep_dims=True), column < WIDTH)


def through_gate(call: Scan, dy: Tensor, batch: RaggedBatch) -> tuple[Tensor, Tensor]:
    """The gradients of y before its gate and of z."""
    (H, P), dtype = dy.shape[2:], operand_dtype(dy.dtype)
    y, dz = forward(call._replace(z=None), False, dtype)[0], allocate(dy, *dy.shape)
    args = *map(strided, (y, call.z, dy, dz)), batch.sequences, H * P, P
    launch(gate_kernel, (cdiv(H * P, COLUMNS), batch.programs(TOKENS)), *args, TOKENS, COLUMNS)
    clear_padding(dz, batch)
    return y, dz


def channel_gradient(x: Tensor, dy: Tensor, dD: Tensor, batch: RaggedBatch) -> None:
    (H, P), programs = x.shape[2:], min(batch.programs(TOKENS), MAX_PARTIALS)
    partials = partials_for(x, programs, 1, H * P)
    args = *map(strided, (x, dy, partials[:, 0])), batch.sequences, H * P, P
    launch(skip_kernel, (cdiv(H * P, COLUMNS), programs), *args, TOKENS, COLUMNS)
    add_up(partials, [dD.view(-1)])
