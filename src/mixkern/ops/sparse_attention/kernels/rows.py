"""Which rows of kv a token attends to, and reading them.

A token's slots are its indices, then the rows of each of its ranges.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow
from mixkern._device.codes import decode_bytes, readable
from mixkern._device.gather import checked_rows, load_columns, load_indices
from mixkern._device.gpu import Gpu


def gatherable(x: Tensor) -> bool:
    """Whether Triton can tell that x's rows are made of aligned 16-byte pieces."""
    *outer, inner = x.stride()
    return inner == 1 and math.gcd(x.data_ptr(), *outer) % 16 == 0


def source(kv: Tensor, kv_scale: Tensor | None, gpu: Gpu) -> tuple[object, ...]:
    """The kernel argument that `load_rows` reads. Triton 3.6 loses constants in nested tuples."""
    scales = (None, 0, 0) if kv_scale is None else (kv_scale, *kv_scale.stride())
    return readable(kv, gpu), *kv.stride(), *scales


def scaled_run(kv: Tensor, kv_scale: Tensor | None) -> int:
    """How many columns share a scale."""
    return 0 if kv_scale is None else kv.shape[1] // kv_scale.shape[1]


@triton.jit
def run_of(named: tl.tuple, token: tl.tensor, run: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first row and the size of one of the token's ranges."""
    _, _, _, ranges, runs, length = named
    ranges += 2 * (token * runs + run)
    first = tl.minimum(tl.maximum(tl.load(ranges), 0), length)
    last = tl.minimum(tl.maximum(tl.load(ranges + 1), first), length)
    return first.to(tl.int32), (last - first).to(tl.int32)


@triton.jit
def count_slots(named: tl.tuple, token: tl.tensor) -> tl.tensor:
    _, _, count, ranges, runs, _ = named
    slots = tl.cast(count, tl.int64)
    if ranges is not None:
        for run in range(runs):
            slots += run_of(named, token, run)[1]
    return slots


@triton.jit
def named_rows(named: tl.tuple, token: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The rows in these int64 slots, as int32. A skipped one is negative."""
    return rows_from(load_indices(named, token, slot), named, token, slot)


@triton.jit
def rows_from(indices: tl.tensor, named: tl.tuple, token: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """`named_rows`, for indices that are already loaded."""
    _, _, count, ranges, runs, _ = named
    row = checked_rows(indices, named)
    if ranges is not None:
        slot -= count
        for run in range(runs):
            first, size = run_of(named, token, run)
            row = tl.where((slot >= 0) & (slot < size), first + slot.to(tl.int32), row)
            slot -= size
    return row


@triton.jit
def load_rows(
    kv: tl.tuple, row: tl.tensor, first: int,
    WIDTH: tl.constexpr, D: tl.constexpr, RUN: tl.constexpr, dtype: tl.constexpr,
    gain: tl.tensor = 1.0,
) -> tl.tensor:  # fmt: skip
    """Columns of kv's rows in `dtype`, zeros for a negative row.

    RUN columns share a scale, which is first multiplied by `gain`.
    """
    data, row_stride, stride, scales, scale_row_stride, scale_stride = kv
    valid, row = row >= 0, row.to(tl.int64)
    x = load_columns(data + row * row_stride, stride, valid, first, WIDTH, D)
    if x.dtype != dtype:
        x = decode_bytes(x).to(tl.float32)
        if scales is not None:
            GROUP: tl.constexpr = RUN & -RUN if RUN % WIDTH else WIDTH
            column = first + GROUP * tl.arange(0, WIDTH // GROUP)[None, :]
            at = row[:, None] * scale_row_stride + (column // RUN).to(tl.int64) * scale_stride
            factor = tl.load(scales + at, valid[:, None] & (column < D), 0.0).to(tl.float32)
            factor *= gain
            x = (x.reshape(x.shape[0], WIDTH // GROUP, GROUP) * factor[:, :, None]).reshape(x.shape)
        x = narrow(x, dtype)
    return x
