"""Keeping something for each state between two chunks of a recurrence."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import strided
from mixkern._device.pieces import RaggedBatch, unspecialized, value_of, window_count, window_of
from mixkern._device.plans import allocate


class Saved(NamedTuple):
    """States between chunks, (slots, ...).

    One inside a sequence has the slot of its window. After those come the states at the
    sequences' edges, if they are not all zero.
    """

    states: Any
    edges: int  # an unspecialized flag


def allocate_slots(
    like: Tensor,
    batch: RaggedBatch,
    chunk: int,
    edges: Tensor | None,
    shape: tuple[int, ...],
    dtype: torch.dtype,
) -> Saved:
    slots = batch.windows(chunk) + (0 if edges is None else len(edges))
    states = allocate(like, slots, *shape, dtype=dtype)
    return Saved(strided(states), unspecialized(edges is not None))


@triton.jit
def slot_at(
    saved: tl.tuple,
    sequences: tl.tuple,
    piece: tl.tuple,
    token: tl.tensor,
    edge: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The slot of the state before `token`, or −1 for zeros. `edge` is its row at an edge."""
    inside = (token > piece.first) & (token < piece.end)
    outer = tl.where(
        (value_of(saved.edges) != 0) & (edge >= 0), window_count(sequences, CHUNK) + edge, -1
    )
    return tl.where(inside, window_of(sequences, piece.row, token, CHUNK), outer)
