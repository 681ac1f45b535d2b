"""Moving states in and out of a pool, and zeroing the outputs of padding."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._core.pools import Call, Forward
from mixkern._device.addressing import at, read, strided, write
from mixkern._device.gpu import cdiv
from mixkern._device.pieces import RaggedBatch, sequence_count, value_of
from mixkern._device.plans import launch

BLOCK = 1024
SHARES = 128  # the programs that clear one stretch of padding


@triton.jit
def pool_row(
    indices: tl.tuple, sequence: tl.tensor, size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's row of the pool, and whether the pool has that row."""
    if indices is None:
        return sequence, sequence >= 0
    else:
        row = tl.load(at(indices, (sequence,)))
        return row, (row >= 0) & (row < size)


@triton.jit(do_not_specialize=["size"])
def pool_kernel(
    pool: tl.tuple,
    states: tl.tuple,
    indices: tl.tuple,
    size: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
    PUT: tl.constexpr,
) -> None:
    sequence, entry = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index = (entry // (SHAPE[1] * SHAPE[2]), entry // SHAPE[2] % SHAPE[1], entry % SHAPE[2])
    row, used = pool_row(indices, sequence, size)
    mask = index[0] < SHAPE[0]
    if PUT:
        state = read(states, (sequence,) + index, mask)
        write(pool, (row,) + index, state, mask & used)
        write(states, (sequence,) + index, tl.zeros_like(state), mask & ~used)
    else:
        write(states, (sequence,) + index, read(pool, (row,) + index, mask & used), mask)


@triton.jit(do_not_specialize=["size"])
def clear_kernel(
    y: tl.tensor,
    width: tl.tensor,
    sequences: tl.tuple,
    indices: tl.tuple,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Zero the tokens past the last offset or, given `indices`, the sequences outside the pool."""
    length, sequence = value_of(sequences.sizes[1]).to(tl.int64), tl.program_id(0)
    if indices is None:
        start, stop = tl.load(sequences.offsets + sequence_count(sequences)), length
    elif sequences.offsets is None:
        start, stop = sequence * length, (sequence + 1) * length
    else:
        start = tl.load(sequences.offsets + sequence)
        stop = tl.minimum(tl.maximum(tl.load(sequences.offsets + sequence + 1), 0), length)
    start = tl.minimum(tl.maximum(start, 0), stop)
    if indices is not None:
        _, used = pool_row(indices, sequence, size)
        start = tl.where(used, stop, start)
    first = start * width + tl.program_id(1) * BLOCK
    for block in range(first, stop * width, tl.num_programs(1) * BLOCK):
        entries = block + tl.arange(0, BLOCK)
        tl.store(y + entries, 0.0, entries < stop * width)


def clear_padding(y: Tensor, batch: RaggedBatch) -> None:
    """y is contiguous, and starts with the axes (b, T)."""
    if batch.padded:
        launch(clear_kernel, (1, 4 * SHARES), y, y[0, 0].numel(), batch.sequences, None, 0, BLOCK)


def through_pool(forward: Forward[Call], call: Call, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Run `forward` from the states in `call`'s pool and put the final ones back.

    It runs on copies: the pieces of one sequence would race to read and write its row.
    """
    pool = call.initial
    assert pool is not None
    initial = pool.new_empty(len(indices), *pool.shape[1:])
    _move(pool, initial, indices, put=False)
    y, final = forward(call._replace(initial=initial), True)
    _move(pool, final, indices, put=True)
    sequences = RaggedBatch(y, call.cu_seqlens, None).sequences
    launch(
        clear_kernel,
        (len(indices), SHARES),
        y,
        y[0, 0].numel(),
        sequences,
        strided(indices),
        len(pool),
        BLOCK,
    )
    return y, final


def _move(pool: Tensor, states: Tensor, indices: Tensor, put: bool) -> None:
    if pool.ndim == 3:
        pool, states = pool[:, None], states[:, None]
    if states.numel() > 0:
        launch(
            pool_kernel,
            (len(states), cdiv(states[0].numel(), BLOCK)),
            *map(strided, (pool, states, indices)),
            len(pool),
            tuple(pool.shape[1:]),
            BLOCK,
            put,
        )
