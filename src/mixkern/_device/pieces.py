"""Cutting a batch into pieces of work, on the device and with no table.

A piece is at most `size` tokens of one sequence, and starts a multiple of `size` after the
sequence does. Think of each row as windows of `size` tokens. At most one piece that is not the
first of its sequence starts in a window, so such a piece takes its window's number. The first
pieces follow, one a sequence. In an unpacked batch the windows are the pieces.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.gpu import cdiv

MAX_PROGRAMS = 65535  # on a grid's second axis; a program takes every such-many-th piece


class Sequences(NamedTuple):
    offsets: Tensor | None  # into the flattened rows
    runs: Tensor | None  # with seq_idx, the number of sequences, which only the device knows
    sizes: tuple[int, int, int]  # rows, tokens a row and sequences, each as `unspecialized`


class Piece(NamedTuple):
    row: Any
    start: Any
    stop: Any
    first: Any  # its sequence's first token
    end: Any  # and the token after its last
    initial: Any  # its sequence's row of the initial states, or −1
    final: Any  # and of the final states


def unspecialized(n: int) -> int:
    """Triton compiles anew for a tuple's ints that are 1 or a multiple of 16. These are neither."""
    return 2 * n + 3


class RaggedBatch:
    """The host's view of a batch's sequences."""

    def __init__(self, x: Tensor, cu_seqlens: Tensor | None, seq_idx: Tensor | None) -> None:
        self.rows, self.length = x.shape[:2]
        self.states, self.padded = self.rows, cu_seqlens is not None
        offsets, runs, self.count = None, None, 0
        if cu_seqlens is not None:
            offsets = cu_seqlens.contiguous()
            self.states = self.count = len(cu_seqlens) - 1
        elif seq_idx is not None:
            starts = F.pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0), value=True)
            numbers = starts.flatten().cumsum(0)
            wanted = torch.arange(1, len(numbers) + 2, device=x.device)
            offsets, runs = torch.searchsorted(numbers, wanted), numbers[-1:].clone()
            self.count = self.rows * cdiv(self.length, 1024)  # a guess, which only sizes grids
        sizes = unspecialized(self.rows), unspecialized(self.length), unspecialized(self.count)
        self.sequences = Sequences(offsets, runs, sizes)

    def windows(self, size: int) -> int:
        return self.rows * cdiv(self.length, size)

    def programs(self, size: int) -> int:
        """The grid's second axis, for pieces of `size` tokens."""
        return min(self.windows(size) + self.count, MAX_PROGRAMS)


@triton.jit
def value_of(n: tl.tensor) -> tl.tensor:
    return (n - 3) >> 1


@triton.jit
def window_count(sequences: tl.tuple, size: tl.tensor) -> tl.tensor:
    return value_of(sequences.sizes[0]) * ((value_of(sequences.sizes[1]) + size - 1) // size)


@triton.jit
def sequence_count(sequences: tl.tuple) -> tl.tensor:
    """0 for an unpacked batch."""
    if sequences.runs is None:
        return value_of(sequences.sizes[2])
    else:
        return tl.load(sequences.runs).to(tl.int32)


@triton.jit
def piece_count(sequences: tl.tuple, size: tl.tensor) -> tl.tensor:
    return window_count(sequences, size) + sequence_count(sequences)


@triton.jit
def sequence_at(
    offsets: tl.tensor, count: tl.tensor, position: tl.tensor, START: tl.constexpr = None
) -> tl.tensor:
    """The last of `count` sequences that starts at or before `position`, or else the first.

    Sequence i starts at `offsets[i]`, or at `START(offsets, i)` if that function is given.
    """
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) >> 1
        reached = (
            tl.load(offsets + middle) if START is None else START(offsets, middle)
        ) <= position
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit
def piece_at(sequences: tl.tuple, index: tl.tensor, size: tl.tensor) -> tl.tuple:
    """A window in which no piece starts gives an empty piece without states."""
    length = value_of(sequences.sizes[1])
    per_row = (length + size - 1) // size
    row, mark = index // per_row, index % per_row * size
    if sequences.offsets is None:
        return Piece(row, mark, tl.minimum(mark + size, length), length * 0, length, row, row)
    else:
        sequence = index - window_count(sequences, size)
        leading = sequence >= 0
        if sequence < 0:
            position = row.to(tl.int64) * length + mark
            sequence = sequence_at(sequences.offsets, sequence_count(sequences), position)
        first = tl.load(sequences.offsets + sequence)
        end = tl.load(sequences.offsets + sequence + 1)
        if sequences.runs is None:
            row, initial, final = sequence * 0, sequence, sequence
        else:
            row = (first // length).to(tl.int32)
            first, end = first % length, end - first + first % length
            initial, final = tl.where(first == 0, row, -1), tl.where(end == length, row, -1)
        # Nobody has checked the offsets that are on a GPU.
        first = tl.minimum(tl.maximum(first, 0), length).to(tl.int32)
        end = tl.minimum(tl.maximum(end, first), length).to(tl.int32)
        start = tl.where(leading, first, first + (mark - first + size - 1) // size * size)
        real = leading | ((first < mark) & (start < end))
        start = tl.where(real, start, first)
        stop = tl.where(real, tl.minimum(start + size, end), first)
        initial, final = tl.where(real, initial, -1), tl.where(real, final, -1)
        return Piece(row, start, stop, first, end, initial, final)


@triton.jit
def window_of(sequences: tl.tuple, row: tl.tensor, token: tl.tensor, size: tl.tensor) -> tl.tensor:
    return row * ((value_of(sequences.sizes[1]) + size - 1) // size) + token // size
