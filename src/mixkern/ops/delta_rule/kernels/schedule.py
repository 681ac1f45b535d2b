"""The order in which programs take whole sequences: the longest first, so that none ends last."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.gpu import cdiv
from mixkern._device.pieces import (
    MAX_PROGRAMS,
    RaggedBatch,
    piece_at,
    sequence_count,
    value_of,
    window_count,
)
from mixkern._device.plans import allocate, launch

NEIGHBOURS = 128  # sequences that are sorted among themselves; with more, order matters little


class Schedule(NamedTuple):
    order: Tensor | None  # None for an unpacked batch
    sequences: Any


@triton.jit
def order_kernel(order: tl.tensor, sequences: tl.tuple, NEIGHBOURS: tl.constexpr) -> None:
    count, place = sequence_count(sequences), tl.arange(0, NEIGHBOURS)
    for first in range(tl.program_id(0) * NEIGHBOURS, count, tl.num_programs(0) * NEIGHBOURS):
        real, offsets = first + place < count, sequences.offsets + first + place
        sizes = tl.maximum(tl.load(offsets + 1, real, 0) - tl.load(offsets, real, 0), 0)
        keys = sizes.to(tl.int64) * NEIGHBOURS - place
        ranks = tl.sum((keys[None, :] > keys[:, None]).to(tl.int32), 1)
        tl.store(order + first + ranks, first + place, real)


@triton.jit
def whole_count(schedule: tl.tuple) -> tl.tensor:
    if schedule.order is None:
        return value_of(schedule.sequences.sizes[0])
    else:
        return sequence_count(schedule.sequences)


@triton.jit
def whole_at(schedule: tl.tuple, rank: tl.tensor) -> tl.tuple:
    """A piece that is a whole sequence."""
    length = value_of(schedule.sequences.sizes[1])
    if schedule.order is not None:
        rank = window_count(schedule.sequences, length) + tl.load(schedule.order + rank)
    return piece_at(schedule.sequences, rank, length)


def wholes(batch: RaggedBatch) -> int:
    """The grid's second axis, for whole sequences."""
    return min(batch.count or batch.rows, MAX_PROGRAMS)


def schedule_of(batch: RaggedBatch) -> Schedule:
    offsets = batch.sequences.offsets
    if offsets is None:
        return Schedule(None, batch.sequences)
    order = allocate(offsets, len(offsets), dtype=torch.int32)
    launch(order_kernel, (cdiv(batch.count, NEIGHBOURS),), order, batch.sequences, NEIGHBOURS)
    return Schedule(order, batch.sequences)
