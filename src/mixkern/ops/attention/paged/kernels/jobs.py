"""Device functions that deal a call's work out to the decode kernel's programs.

A job is one tile of a sequence's rows, over all of its keys or over one part of them. The lengths
are on the device, so every program derives the same plan from them: the work is cut into about
`parts` equal shares, and a tile whose keys span n whole shares becomes n jobs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mixkern.ops.attention.kernels.masks import View, dense_view, first_key, key_stop
from mixkern.ops.attention.paged.kernels import configs

MIN_KEYS = tl.constexpr(configs.MIN_KEYS)
BLOCK = tl.constexpr(128)  # sequences read at once


class Job(NamedTuple):
    sequence: tl.tensor
    tile: tl.tensor  # counted from the sequence's last, which has the most keys
    split: tl.tensor
    splits: tl.tensor
    first_part: tl.tensor  # where the tile's partial results start, if it has several jobs
    note: tl.tensor  # how many such tiles come before this one


@triton.jit
def read_sequence(call: tl.tuple, b: tl.tensor) -> tuple[tl.tensor, tl.tensor, View]:
    """Sequence b's first token, its count of queries and its mask.

    In a packed call the padding is sequence B, which has no keys. Later ones have no queries.
    """
    Offsets, bounds, B, Tq, Tk = call
    if Offsets is None:
        first, count = 0, tl.where(b < B, Tq, 0)
    else:
        first = _offset(Offsets, b, B, Tq)
        count = tl.maximum(_offset(Offsets, b + 1, B, Tq) - first, 0)
    return first, count, dense_view(bounds, tl.minimum(b, B - 1), count, tl.where(b < B, Tk, 0))


@triton.jit
def _offset(Offsets: tl.tensor, b: tl.tensor, B: tl.tensor, T: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(Offsets + b, b <= B, T), 0), T).to(tl.int32)


@triton.jit
def _work(
    call: tl.tuple, b: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Sequence b's tiles, and the keys that its last one spans."""
    _, count, view = read_sequence(call, b)
    tiles = tl.cdiv(count * GROUP, ROWS)
    keys = key_stop(view, count - 1) - first_key(view, (tiles - 1) * ROWS // GROUP)
    return tiles, tl.maximum(keys, 0)


@triton.jit
def find_job(
    call: tl.tuple, job: tl.tensor, parts: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> Job:
    """`parts` is None if keys are not split. A job past the last has no queries."""
    sequences = call[2] + (call[0] is not None)
    block = tl.arange(0, BLOCK)
    if parts is None:
        share = 2**30
    else:
        work = tl.zeros([BLOCK], tl.int64)
        for start in range(0, sequences, BLOCK):
            tiles, keys = _work(call, start + block, GROUP, ROWS)
            work += tiles.to(tl.int64) * keys
        # Rounding up keeps the split tiles' jobs within `parts`.
        share = tl.minimum(tl.maximum(tl.cdiv(tl.sum(work), parts), MIN_KEYS), 2**30).to(tl.int32)

    passed = tl.zeros([], tl.int64)
    sequence, first_job, first_part, note = 0, 0, 0, 0
    for start in range(0, sequences, BLOCK):
        tiles, keys = _work(call, start + block, GROUP, ROWS)
        splits = tl.maximum(keys // share, 1)
        jobs = tiles * splits
        earlier = passed + tl.cumsum(jobs.to(tl.int64)) <= job
        passed += tl.sum(jobs.to(tl.int64))
        sequence += tl.sum(earlier.to(tl.int32))
        first_job += tl.sum(tl.where(earlier, jobs, 0))
        first_part += tl.sum(tl.where(earlier & (splits > 1), jobs, 0))
        note += tl.sum(tl.where(earlier & (splits > 1), tiles, 0))

    _, span = _work(call, sequence, GROUP, ROWS)
    ways = tl.maximum(span // share, 1)
    tile, split = (job - first_job) // ways, (job - first_job) % ways
    return Job(sequence, tile, split, ways, first_part + tile * ways, note + tile * (ways > 1))
