"""Which rows a token names, and reading them.

A token's slots are its indices, then the rows of each of its ranges.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow
from mixkern._device.gpu import Gpu
from mixkern._device.windows import dense

# The kernel arguments that `naming` fills. A new length or offset must not compile anew.
LENGTHS = ["index_stride", "count", "runs", "length"]
POINTERS = ["indices", "ranges"]


def naming(
    indices: Tensor | None, ranges: Tensor | None, length: int
) -> tuple[Tensor | None, int, int, Tensor | None, int, int]:
    """The kernel arguments (indices, index_stride, count, ranges, runs, length)."""
    runs = 0 if ranges is None else ranges.shape[1]
    if indices is None:
        return None, 0, 0, dense(ranges), runs, length
    indices = indices if indices.stride(1) == 1 else indices.contiguous()
    return indices, indices.stride(0), indices.shape[1], dense(ranges), runs, length


def readable(x: Tensor, gpu: Gpu) -> Tensor:
    """x, as bytes if it is FP8 and the GPU has no such type. `decode` takes either."""
    return x.view(torch.uint8) if x.dtype == torch.float8_e4m3fn and not gpu.fp8 else x


def gatherable(x: Tensor) -> bool:
    """Whether Triton can tell that x's rows are made of aligned 16-byte pieces."""
    *outer, inner = x.stride()
    return inner == 1 and x.data_ptr() % 16 == 0 and all(stride % 16 == 0 for stride in outer)


def source(kv: Tensor, kv_scale: Tensor | None, gpu: Gpu) -> tuple[object, ...]:
    """The kernel argument that `load_rows` reads. Triton 3.6 loses constants in nested tuples."""
    scales = (None, 0, 0) if kv_scale is None else (kv_scale, *kv_scale.stride())
    return readable(kv, gpu), *kv.stride(), *scales


def scaled_run(kv: Tensor, kv_scale: Tensor | None) -> int:
    """How many columns share a scale."""
    return 0 if kv_scale is None else kv.shape[1] // kv_scale.shape[1]


@triton.jit
def decode(x: tl.tensor) -> tl.tensor:
    """Turn E4M3's bytes into float16. Anything else passes through."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        bits = tl.where(bits & 0x7F == 0x7F, 0x7E00, (bits & 0x80) << 8 | (bits & 0x7F) << 7)
        return (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256).to(tl.float16)
    else:
        return x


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
def indexed_rows(named: tl.tuple, token: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The token's indices at these slots, as int32. A skipped one is negative."""
    indices, index_stride, count, _, _, length = named
    row = tl.load(indices + token * index_stride + slot, slot < count, -1)
    return tl.where((row >= 0) & (row < length), row, -1).to(tl.int32)


@triton.jit
def named_rows(named: tl.tuple, token: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The rows in these int64 slots, as int32. A skipped one is negative."""
    indices, _, count, ranges, runs, _ = named
    row = (slot * 0 - 1).to(tl.int32) if indices is None else indexed_rows(named, token, slot)
    if ranges is not None:
        slot -= count
        for run in range(runs):
            first, size = run_of(named, token, run)
            row = tl.where((slot >= 0) & (slot < size), first + slot.to(tl.int32), row)
            slot -= size
    return row


@triton.jit
def load_columns(
    rows: tl.tensor, stride: int, valid: tl.tensor, first: int,
    WIDTH: tl.constexpr, END: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """WIDTH columns from `first`, a multiple of WIDTH. Invalid rows and columns past END are 0."""
    column = first + tl.arange(0, WIDTH)[None, :]
    inside = first < END if END % WIDTH == 0 else column < END
    return tl.load(rows[:, None] + column.to(tl.int64) * stride, valid[:, None] & inside, 0.0)


@triton.jit
def store_columns(
    rows: tl.tensor, x: tl.tensor, valid: tl.tensor, first: int, END: tl.constexpr
) -> None:
    column = first + tl.arange(0, x.shape[1])[None, :]
    x = narrow(x, rows.dtype.element_ty)
    tl.store(rows[:, None] + column, x, valid[:, None] & (column < END))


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
        x = decode(x).to(tl.float32)
        if scales is not None:
            GROUP: tl.constexpr = RUN & -RUN if RUN % WIDTH else WIDTH
            column = first + GROUP * tl.arange(0, WIDTH // GROUP)[None, :]
            at = row[:, None] * scale_row_stride + (column // RUN).to(tl.int64) * scale_stride
            factor = tl.load(scales + at, valid[:, None] & (column < D), 0.0).to(tl.float32)
            factor *= gain
            x = (x.reshape(x.shape[0], WIDTH // GROUP, GROUP) * factor[:, :, None]).reshape(x.shape)
        x = narrow(x, dtype)
    return x
