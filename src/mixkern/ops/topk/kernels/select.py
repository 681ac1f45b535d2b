"""Exact top-k, one program to a row.

1. Deal the row into twice `topk` lanes and keep each lane's maximum. A value that `topk` of those
   reach is a lower bound on the threshold, and about 1.5 · `topk` scores reach it. A long row
   first tries a bound from a sample, which step 2 proves or refutes.
2. Mark the scores that reach the bound, a bit each, and list these candidates in order.
3. Find the threshold among the candidates, in registers, and write out the winners.

Heavy ties can leave more candidates than lanes. Step 3 then runs on the row itself, a pass a probe.
A few long rows are cut into segments, whose winners then meet in a second round.
Scores are always compared as floats, so −0 equals 0.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.plans import allocate, launch, planned
from mixkern._device.windows import clip, dense
from mixkern.ops.topk.kernels import configs

_LOWEST = tl.constexpr(-float("inf"))
_SAMPLE = tl.constexpr(4)  # the first try at a bound reads one score in this many


def select(
    scores: Tensor, length: int, start: Tensor | None, end: Tensor | None, out: Tensor
) -> None:
    """Write the best indices among each row's first `length` scores to `out` (T, topk)."""
    rows, count = out.shape
    if rows == 0:
        return
    segments = configs.segments(rows, length, count, gpu_of(scores))
    if segments == 1:
        _select_in_segments(scores, length, start, end, out, 1)
        return
    # Segments are longer than `count` and start at the window's, so all the padding comes last.
    winners = out.new_empty(rows, segments * count)
    _select_in_segments(scores, length, start, end, winners.view(-1, count), segments)
    their_scores = scores.gather(1, winners.clamp(min=0).long())
    _select_in_segments(their_scores, segments * count, None, (winners >= 0).sum(1), out, 1)
    # Where `out` is padding, the last of the winners is too.
    torch.gather(winners, 1, out.long().remainder_(segments * count), out=out)


@planned
def _select_in_segments(
    scores: Tensor, length: int, start: Tensor | None, end: Tensor | None, out: Tensor, parts: int
) -> None:
    """Cut each window into `parts` segments, each with its own row of `out`."""
    rows, count = out.shape
    tiles, span = configs.choose(rows, count, gpu_of(scores)), cdiv(length, parts)
    words = cdiv(span + 32, tiles.lanes) * tiles.lanes // 32
    scratch = allocate(out, tiles.programs, tiles.lanes + words)
    launch(
        select_kernel, (tiles.programs,),
        scores, scores.stride(), scores.shape[1], dense(start), dense(end),
        scratch, scratch.stride(0), out, rows, length, count, parts, span,
        LANES=tiles.lanes, THREADS=32 * tiles.warps, num_warps=tiles.warps, maxnreg=tiles.registers,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["rows", "length", "count", "parts", "span"],
    do_not_specialize_on_alignment=["start", "end", "out"],
)
def select_kernel(
    scores: tl.tensor, strides: tl.tuple, width: int, start: tl.tensor, end: tl.tensor,
    scratch: tl.tensor, scratch_stride: int, out: tl.tensor, rows: int, length: int, count: int,
    parts: int, span: int, LANES: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    candidates = scratch + tl.program_id(0).to(tl.int64) * scratch_stride
    marks = candidates + LANES
    for turn in range(tl.program_id(0), rows, tl.num_programs(0)):
        job = rows - 1 - turn  # long causal windows first
        row, chosen = tl.cast(job // parts, tl.int64), out + tl.cast(job, tl.int64) * count
        lo = tl.minimum(clip(start, row, 0, length, 0) + job % parts * span, length)
        hi = lo + tl.minimum(clip(end, row, 0, length, length) - lo, span)
        if hi - lo <= count:
            for base in range(0, count, THREADS):
                slot = base + tl.arange(0, THREADS)
                tl.store(chosen + slot, tl.where(slot < hi - lo, lo + slot, -1), slot < count)
        else:
            window = (scores + row * strides[0], strides[1], width, lo, hi)
            step = tl.where((hi - lo >= _SAMPLE * LANES) & (count >= LANES // 4), _SAMPLE, 1)
            bound, found = _order(_LOWEST), 0
            while step > 0:
                if (hi - lo > LANES) & (count <= LANES // 2):
                    bound = _bound(window, count, step, LANES)
                _mark(window, _value(bound), marks, LANES)
                found = _list(window, marks, candidates, LANES, THREADS)
                step = ((step > 1) & ((found < count) | (found > LANES))).to(tl.int32)
            if found <= LANES:
                _finish_on_candidates(window, candidates, found, bound, chosen, count, LANES)
            else:
                _finish_on_row(window, bound, chosen, count, 4 * THREADS)


@triton.jit
def _order(x: tl.tensor) -> tl.tensor:
    """An int32 that sorts as the float does, so that bisection ends within 32 steps."""
    bits = tl.cast(x, tl.float32).to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _value(order: tl.tensor) -> tl.tensor:
    bits = tl.cast(order, tl.int32)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The mean, rounded up, without overflow."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    """Summed as floats, which takes two instructions a flag where integers take four."""
    return tl.sum(tl.where(flags, 1.0, 0.0)).to(tl.int32)


@triton.jit
def _load(window: tl.tuple, key: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The scores at `key`, with −inf from `end` on. Aligned arguments give vector loads."""
    return tl.load(window[0] + key.to(tl.int64) * window[1], key < end, _LOWEST).to(tl.float32)


@triton.jit
def _cover(window: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The window, widened to multiples of 32 as far as the row allows."""
    _, _, width, lo, hi = window
    return lo // 32 * 32, tl.minimum((hi + 31) // 32 * 32, width)


@triton.jit
def _bisect(
    x: tl.tensor, low: tl.tensor, high: tl.tensor, count: tl.tensor, enough: tl.tensor
) -> tl.tensor:
    """The highest order in low..high that `count` of x reach, or one that count..enough do."""
    while low < high:
        probe = _middle(low, high)
        reached = _count(x >= _value(probe))
        low = tl.where(reached >= count, probe, low)
        high = tl.where(reached > enough, high, tl.where(reached >= count, probe, probe - 1))
    return low


@triton.jit
def _bound(window: tl.tuple, count: tl.tensor, step: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """The order of a value that `count` scores reach: surely if `step` is 1, else probably.

    It reads the first 32 of every 32 · `step` scores, and no ragged edge of the window.
    """
    first, last = (window[3] + 31) // 32 * 32, window[4] // 32 * 32
    offset = tl.arange(0, LANES // 32)[:, None] * (32 * step) + tl.arange(0, 32)[None, :]
    peaks = tl.full([LANES // 32, 32], _LOWEST, tl.float32)
    for base in range(first, last, LANES * step):
        x = _load(window, tl.multiple_of(base, 32) + offset, last)
        peaks = tl.where(x > peaks, x, peaks)
    rank = tl.where(step == 1, count, (count + count // 4) // step)
    return _bisect(peaks, _order(tl.min(peaks)), _order(tl.max(peaks)), rank, rank + rank // 8)


@triton.jit
def _mark(window: tl.tuple, bound: tl.tensor, marks: tl.tensor, LANES: tl.constexpr) -> None:
    """Set a bit for each score in the window's cover that reaches `bound`."""
    first, last = _cover(window)
    word, bit = tl.arange(0, LANES // 32), tl.arange(0, 32)[None, :]
    for base in range(first, last, LANES):
        x = _load(window, tl.multiple_of(base, 32) + 32 * word[:, None] + bit, last)
        bits = tl.sum(tl.where(x >= bound, 1 << bit, 0), 1)
        bits = tl.where(bound == _LOWEST, -1, bits)  # NaN ranks as −inf
        tl.store(marks + (base - first) // 32 + word, bits)
    tl.debug_barrier()


@triton.jit
def _list(
    window: tl.tuple, marks: tl.tensor, candidates: tl.tensor,
    LANES: tl.constexpr, WORDS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Count the window's marks, and list their indices while they fit in LANES."""
    _, _, _, lo, hi = window
    first, found = lo // 32 * 32, 0
    for base in range(first, hi, 32 * WORDS):
        key = base + 32 * tl.arange(0, WORDS)
        bits = tl.load(marks + (key - first) // 32, key < hi, 0)
        bits &= _bits_from(lo - key) & ~_bits_from(hi - key)
        ones = _ones(bits)
        slot = found + tl.cumsum(ones) - ones
        found += tl.sum(ones)
        for _ in range(tl.where(found <= LANES, tl.max(ones), 0)):
            lowest = bits & -bits
            exponent = lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF
            tl.store(candidates + slot, key + exponent - 127, bits != 0)
            bits ^= lowest
            slot += 1
    tl.debug_barrier()
    return found


@triton.jit
def _bits_from(n: tl.tensor) -> tl.tensor:
    return tl.where(n < 32, -1 << tl.minimum(tl.maximum(n, 0), 31), 0)


@triton.jit
def _ones(bits: tl.tensor) -> tl.tensor:
    """The number of set bits. The compiler knows this idiom as one instruction."""
    n = bits.to(tl.uint32, bitcast=True)
    n -= n >> 1 & 0x55555555
    n = (n & 0x33333333) + (n >> 2 & 0x33333333)
    return (((n + (n >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def _finish_on_candidates(
    window: tl.tuple, candidates: tl.tensor, found: tl.tensor, low: tl.tensor,
    chosen: tl.tensor, count: tl.tensor, LANES: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.arange(0, LANES)
    key = tl.where(slot < found, tl.load(candidates + slot), window[4])
    x = _load(window, key, window[4])
    x = tl.where(x == x, x, _LOWEST)
    # Spare slots hold −inf and come last, so they lose every tie.
    threshold = _value(_bisect(x, low, _order(tl.max(x)), count, count))
    _emit(chosen, key, x > threshold, x == threshold, count - _count(x > threshold))


@triton.jit
def _finish_on_row(
    window: tl.tuple, low: tl.tensor, chosen: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> None:
    _, _, _, lo, hi = window
    first, last = _cover(window)
    high, above = _order(-_LOWEST), 0  # `above` scores are over `high`
    probe = _order(tl.where(_value(low) == 0, 0.0, _value(low))) + 1  # settles ties at the bound
    while low < high:
        tally = tl.zeros([TILE], tl.int32)
        for base in tl.range(first, last, TILE, loop_unroll_factor=2):
            key = tl.multiple_of(base, 32) + tl.arange(0, TILE)
            x = _load(window, key, last)
            tally += ((key >= lo) & (key < hi) & (x >= _value(probe))).to(tl.int32)
        reached = tl.sum(tally)
        low = tl.where(reached >= count, probe, low)
        high = tl.where(reached >= count, high, probe - 1)
        above = tl.where(reached >= count, above, reached)
        probe = _middle(low, high)
    threshold, ties = _value(low), count - above
    for base in range(first, last, TILE):
        key = tl.multiple_of(base, 32) + tl.arange(0, TILE)
        x = _load(window, key, last)
        x, seen = tl.where(x == x, x, _LOWEST), (key >= lo) & (key < hi)
        wins, draws = _emit(chosen, key, seen & (x > threshold), seen & (x == threshold), ties)
        chosen += wins + draws
        ties -= draws


@triton.jit
def _emit(
    chosen: tl.tensor, key: tl.tensor, above: tl.tensor, tied: tl.tensor, ties: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Store, in order, the keys `above` and the first `ties` of `tied`. Returns both numbers."""
    both = tl.where(above, 1, tl.where(tied, 1 << 16, 0))  # two counts in one scan
    running, total = tl.cumsum(both), tl.sum(both)
    slot = (running & 0xFFFF) + tl.minimum(running >> 16, ties) - 1
    tl.store(chosen + slot, key, above | tied & (running >> 16 <= ties))
    return total & 0xFFFF, tl.minimum(total >> 16, ties)
