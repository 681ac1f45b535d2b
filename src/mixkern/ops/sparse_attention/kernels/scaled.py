"""Scaled FP8 rows under bfloat16 queries.

A softmax magnifies the rounding of stored × scale, and bfloat16's 8 bits are too few. So such rows
are rounded to float16's 11, and powers of two move the queries and the rows into its range.
"""

import triton
import triton.language as tl

from mixkern._device.arithmetic import dot, narrow
from mixkern._device.gather import indexed_rows, load_columns, store_columns
from mixkern.ops.sparse_attention.kernels.rows import (
    load_rows,
    run_of,
)

_SCALES = tl.constexpr(8192)


@triton.jit
def power_of(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _exponent_of(size: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum((size.to(tl.int32, bitcast=True) >> 23 & 255) - 127, -MOST), MOST)


@triton.jit
def halve_queries(
    q: tl.tensor, stride: int, halves: tl.tensor, real: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """Write the queries to `halves` in float16. Returns each head's factor that restores them.

    They go through memory because Triton keeps a computed operand in registers, which overflow.
    Programs that share a token write the same bytes.
    """
    STEP: tl.constexpr = 64
    largest = tl.zeros([real.shape[0], STEP], tl.float32)
    for first in tl.static_range(0, D, STEP):
        x = load_columns(q, stride, real, first, STEP, D).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(x))
    exponent = _exponent_of(tl.max(largest, 1), 112)[:, None] - 14
    for first in tl.static_range(0, D, STEP):
        x = load_columns(q, stride, real, first, STEP, D).to(tl.float32)
        store_columns(halves, x * power_of(-exponent), real, first, D)
    tl.debug_barrier()
    return power_of(exponent)


@triton.jit
def row_exponent(
    kv: tl.tuple, named: tl.tuple, token: tl.tensor, KEYS: tl.constexpr, BLOCKS: tl.constexpr
) -> tl.tensor:
    """An e such that the values of this program's tiles of KEYS rows, over 2^e, fill float16."""
    indices, _index_stride, count, ranges, runs, _length = named
    WIDTH: tl.constexpr = triton.next_power_of_2(BLOCKS)
    TILES: tl.constexpr = max(_SCALES // (WIDTH * KEYS), 1)  # many at once, to hide the latency
    begin, step, lane = (
        tl.program_id(1) * KEYS,
        tl.num_programs(1) * KEYS,
        tl.arange(0, TILES * KEYS),
    )
    slot, largest = lane // KEYS * step + lane % KEYS, tl.zeros([TILES * KEYS, WIDTH], tl.float32)
    if indices is not None:
        for base in range(begin, count, step * TILES):
            largest = _raise(largest, kv, indexed_rows(named, token, base + slot), WIDTH, BLOCKS)
    if ranges is not None:
        for run in range(runs):
            first, size = run_of(named, token, run)
            for base in range(begin, size, step * TILES):
                row = tl.where(base + slot < size, first + base + slot, -1)
                largest = _raise(largest, kv, row, WIDTH, BLOCKS)
    return _exponent_of(tl.max(largest), 112) - 6  # E4M3 is under 2⁹, and float16 under 2¹⁶


@triton.jit
def _raise(
    largest: tl.tensor, kv: tl.tuple, row: tl.tensor, WIDTH: tl.constexpr, BLOCKS: tl.constexpr
) -> tl.tensor:
    _, _, _, scales, row_stride, stride = kv
    block = tl.arange(0, WIDTH)[None, :]
    at = scales + row.to(tl.int64)[:, None] * row_stride + block.to(tl.int64) * stride
    x = tl.load(at, (row >= 0)[:, None] & (block < BLOCKS), 0.0)
    return tl.maximum(largest, tl.abs(x.to(tl.float32)))


@triton.jit
def add_logits(
    logits: tl.tensor, query: tl.tensor, kv: tl.tuple, row: tl.tensor, first: int,
    WIDTH: tl.constexpr, D: tl.constexpr, RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Add the products with the rows' columns from `first`, which are also returned, in bfloat16.

    To match the forward pass's lse they keep the same 11 bits, as the sum of two bfloat16 parts.
    """
    x = load_rows(kv, row, first, WIDTH, D, RUN, tl.float32)
    bits = x.to(tl.int32, bitcast=True)
    rounded = ((bits + 0xFFF + (bits >> 13 & 1)) & -0x2000).to(tl.float32, bitcast=True)
    keys = narrow(x, tl.bfloat16)
    logits = dot(query, narrow(rounded - keys.to(tl.float32), tl.bfloat16).T, logits)
    return dot(query, keys.T, logits), keys
