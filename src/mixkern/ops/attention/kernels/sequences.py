"""Device functions that find a tile's sequence, in a dense batch or in a packed row.

Each lane of work is cut into slots of SIZE rows, and a token is PER_TOKEN rows. In a packed row,
sequence s starts at slot `first row // SIZE + s`, so the host can count the slots without reading
the offsets. At most one slot a sequence stays empty.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mixkern._device.gpu import cdiv
from mixkern._device.pieces import sequence_at
from mixkern.ops.attention.inputs import Packing, Rule
from mixkern.ops.attention.kernels.masks import View, dense_view

# The kernels' arguments that change with the lengths, and so must not cause a new build. They
# cannot travel in a tuple, inside which Triton ignores `do_not_specialize`.
LENGTHS = ("kv_start", "kv_end", "q_offset", "left", "right", "count", "Tq", "Tk", "slots")


class Call(NamedTuple):
    bounds: tl.tuple  # the first five fields of a Rule
    CuQ: tl.tensor  # None in a dense batch
    CuK: tl.tensor
    count: tl.tensor  # of packed sequences, without the padding
    Tq: tl.tensor
    Tk: tl.tensor


class Sequence(NamedTuple):
    """Where a sequence's tokens lie in their batch row. `view` counts from those firsts."""

    q_first: tl.tensor
    Tq: tl.tensor
    k_first: tl.tensor
    Tk: tl.tensor
    view: View


def call_arguments(rule: Rule, packing: Packing | None, Tq: int, Tk: int) -> tuple[object, ...]:
    """What a kernel makes its Call from."""
    if packing is None:
        return *rule[:5], (None, None), None, Tq, Tk
    return *rule[:5], (packing.cu_q, packing.cu_k), len(packing.cu_q) - 1, Tq, Tk


def count_slots(rows: int, size: int, packing: Packing | None) -> int:
    return cdiv(rows, size) if packing is None else rows // size + len(packing.cu_q)


@triton.jit
def locate(
    call: Call,
    batch: tl.tensor,
    slot: tl.tensor,
    SIZE: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    OF_KEYS: tl.constexpr,
) -> tuple[Sequence, tl.tensor]:
    """The sequence of a slot of queries or keys, and the slot's first row within it."""
    if call.CuQ is None:
        view = dense_view(call.bounds, batch, call.Tq, call.Tk)
        return Sequence(call.Tq * 0, call.Tq, call.Tk * 0, call.Tk, view), slot * SIZE
    else:
        Offsets = call.CuK if OF_KEYS else call.CuQ
        total = call.Tk if OF_KEYS else call.Tq
        candidates = tl.minimum(call.count, slot) + 1  # sequence s starts at slot s or later
        index = sequence_at((Offsets, total, PER_TOKEN, SIZE), candidates, slot, _first_slot)
        q_first, Tq = _run(call.CuQ, index, call.count, call.Tq)
        k_first, Tk = _run(call.CuK, index, call.count, call.Tk)
        bounds = Tk * 0, tl.where(index < call.count, Tk, 0), None, call.bounds[3], call.bounds[4]
        first_slot = (k_first if OF_KEYS else q_first) * PER_TOKEN // SIZE + index
        # Invalid offsets can put a slot before its sequence, or far past it.
        rows = (Tk if OF_KEYS else Tq) * PER_TOKEN
        row = tl.minimum(tl.maximum(slot - first_slot, 0), tl.cdiv(rows, SIZE)) * SIZE
        return Sequence(q_first, Tq, k_first, Tk, dense_view(bounds, batch, Tq, Tk)), row


@triton.jit
def _first_slot(lane: tl.tuple, index: tl.tensor) -> tl.tensor:
    Offsets, total, PER_TOKEN, SIZE = lane
    return _offset(Offsets, index, total) * PER_TOKEN // SIZE + index


@triton.jit
def _offset(Offsets: tl.tensor, index: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(Offsets + index), 0), total).to(tl.int32)


@triton.jit
def _run(
    Offsets: tl.tensor, index: tl.tensor, count: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    first = _offset(Offsets, index, total)
    stop = tl.where(index < count, _offset(Offsets, tl.minimum(index + 1, count), total), total)
    return first, tl.maximum(stop - first, 0)


@triton.jit
def turned(sequence: Sequence) -> View:
    """The same mask with the roles swapped: which queries see a key of `start..end`.

    Its own `start..end` leaves out the queries that see no key, since they may hold NaN.
    """
    view = sequence.view
    start = tl.minimum(tl.maximum(view.start + 1 - view.high, 0), sequence.Tq)
    end = tl.minimum(tl.maximum(view.end - view.low, 0), sequence.Tq)
    return View(start, tl.where(view.start < view.end, end, 0), 1 - view.high, 1 - view.low)


@triton.jit
def reach(view: View, first: tl.tensor, stop: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first key that queries first..stop see, and how many keys they span from there."""
    bottom, top = (
        tl.maximum(first + view.low, view.start),
        tl.minimum(stop - 1 + view.high, view.end),
    )
    return bottom, tl.where(first < stop, tl.maximum(top - bottom, 0), 0)
