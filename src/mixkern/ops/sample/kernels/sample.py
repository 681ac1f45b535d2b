"""A draw without a sort. Each row is cut into parts, and a program takes one part.

1. Find the row's largest logit.
2. Find the last logit that top-k keeps, and then the last that top-p keeps, four bits a launch.
   Of the tokens that match the bits so far, a launch sums the weight for each value of the next
   four: 1 a token for top-k, its odds for top-p. The next launch reads those sums, and takes the
   lowest value that has less than the wanted weight above it.
3. Among the tokens kept, find the highest odds over noise, in each part and then in the row.

No sum uses atomics, so a draw repeats exactly.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.codes import as_bits, as_float, widen
from mixkern._device.gpu import cdiv
from mixkern._device.plans import allocate, launch, planned
from mixkern._device.ranks import rank_of
from mixkern.ops.sample.inputs import Filters
from mixkern.ops.sample.kernels import configs

BITS, BINS = tl.constexpr(4), tl.constexpr(16)
# What a launch leaves for each part: its sums, the search's state, and its largest logit.
PREFIX, WANTED, FLOOR, PEAK = (tl.constexpr(16 + i) for i in range(4))
NOTE = tl.constexpr(32)
LOWEST, HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


class Search(NamedTuple):
    prefix: tl.tensor  # the lowest key that has the bits found so far
    wanted: tl.tensor  # the weight still to be kept, of the tokens that have those bits
    floor: tl.tensor  # the lowest key that top-k keeps
    later: tl.tensor  # the weight of those tokens in the parts after this one
    peak: tl.tensor


@triton.jit
def _setting(setting: tl.tuple, row: tl.tensor) -> tl.tensor:
    if len(setting) == 2:
        return tl.load(setting[0] + row * setting[1]).to(tl.float32)
    else:
        return setting[0]


@triton.jit
def _place(parts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts


@triton.jit
def _logits(
    Row: tl.tensor, stride: tl.tensor, tokens: tl.tensor, V: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The values, and keys that sort as they do. A 16-bit value has only the key's high half."""
    stored = tl.load(Row + tokens.to(tl.int64) * stride, tokens < V, 0.0)
    x = widen(stored)
    x = tl.where((tokens < V) & (x == x), x, -float("inf"))
    if stored.dtype == tl.float16:  # as float32, its fraction would reach into the low half
        return x, rank_of(as_float(x.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32) << 16))
    else:
        return x, rank_of(x)


@triton.jit
def _odds(x: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Probabilities, over that of the most likely token."""
    return tl.where(x == peak, 1.0, tl.exp((x - peak) / tl.maximum(temperature, 1e-37)))


@triton.jit
def _narrowed(
    Notes: tl.tensor,
    limits: tl.tuple,
    shift: tl.tensor,
    by_mass: tl.tensor,
    parts: tl.tensor,
    PARTS: tl.constexpr,
) -> Search:
    """The search after the launch that wrote these notes, which summed for the bits at `shift`.

    Before the first search, `shift` is 32.
    """
    row, part = _place(parts)
    Notes += row * parts * NOTE
    each, bins = tl.arange(0, PARTS)[:, None], tl.arange(0, BINS)
    peak = tl.max(tl.load(Notes + each * NOTE + PEAK, each < parts, -float("inf")))
    sums = tl.load(Notes + each * NOTE + bins[None, :], each < parts, 0.0)
    prefix, floor = as_bits(tl.load(Notes + PREFIX)), as_bits(tl.load(Notes + FLOOR))
    wanted, weights = tl.load(Notes + WANTED), tl.sum(sums, 0)
    if shift == 32 - BITS:
        top_k, top_p = _setting(limits[0], row), _setting(limits[1], row)
        mass = tl.where(top_p < 1, tl.maximum(top_p * tl.sum(weights), 1e-30), float("inf"))
        wanted = tl.where(by_mass != 0, mass, tl.where(top_k > 0, top_k, float("inf")))
    above = tl.sum(tl.where(bins[None, :] > bins[:, None], weights[None, :], 0.0), 1)
    # An empty bin is never taken, however the sums were rounded.
    digit = tl.min(tl.where((weights > 0) & (above < wanted), bins, BINS)) % BINS
    wanted -= tl.sum(tl.where(bins == digit, above, 0.0))
    later = tl.sum(tl.where((each > part) & (bins[None, :] == digit), sums, 0.0))
    return Search(prefix ^ (digit << (shift % 32)), wanted, floor, later, peak)


@triton.jit
def _note(Note: tl.tensor, sums: tl.tensor, search: Search) -> None:
    tl.store(Note + tl.arange(0, BINS), sums)
    tl.store(Note + PREFIX, as_float(search.prefix))
    tl.store(Note + WANTED, search.wanted)
    tl.store(Note + FLOOR, as_float(search.floor))
    tl.store(Note + PEAK, search.peak)


@triton.jit(do_not_specialize=["parts"])
def peak_kernel(
    Logits: tl.tensor,
    Notes: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    V: tl.tensor,
    parts: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    TOKENS: tl.constexpr = TILES.tokens
    row, part = _place(parts)
    peaks = tl.full([TOKENS], -float("inf"), tl.float32)
    for step in range(TILES.steps):
        tokens = (part * TILES.steps + step) * TOKENS + tl.arange(0, TOKENS)
        peaks = tl.maximum(peaks, _logits(Logits + row * row_stride, stride, tokens, V)[0])
    lowest = tl.full([], LOWEST, tl.int32)
    search = Search(lowest, float("inf"), lowest, 0.0, tl.max(peaks))
    _note(Notes + (row * parts + part) * NOTE, tl.zeros([BINS], tl.float32), search)


@triton.jit(do_not_specialize=["parts", "last_shift", "last_by_mass", "shift", "by_mass"])
def search_kernel(
    Logits: tl.tensor,
    Notes: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    V: tl.tensor,
    parts: tl.tensor,
    last_shift: tl.tensor,
    last_by_mass: tl.tensor,
    shift: tl.tensor,
    by_mass: tl.tensor,
    NewNotes: tl.tensor,
    temperature: tl.tuple,
    top_k: tl.tuple,
    top_p: tl.tuple,
    TILES: tl.constexpr,
) -> None:
    TOKENS: tl.constexpr = TILES.tokens
    row, part = _place(parts)
    search = _narrowed(Notes, (top_k, top_p), last_shift, last_by_mass, parts, TILES.parts)
    begins = shift == 32 - BITS
    floor, prefix = (
        tl.where(begins, search.prefix, search.floor),
        tl.where(begins, LOWEST, search.prefix),
    )
    sums, bins = tl.zeros([BINS], tl.float32), tl.arange(0, BINS)[:, None]
    for step in range(TILES.steps):
        tokens = (part * TILES.steps + step) * TOKENS + tl.arange(0, TOKENS)[None, :]
        x, keys = _logits(Logits + row * row_stride, stride, tokens, V)
        # A token whose higher bits differ falls past the last bin.
        digits = (keys ^ prefix).to(tl.uint32, bitcast=True) >> shift.to(tl.uint32)
        digits = tl.where((tokens < V) & (keys >= floor), digits, BINS)
        if tl.min(digits) < BINS:
            weights = tl.where(by_mass != 0, _odds(x, search.peak, _setting(temperature, row)), 1.0)
            sums += tl.sum(tl.where(digits == bins.to(tl.uint32), weights, 0.0), 1)
    search = Search(prefix, search.wanted, floor, 0.0, search.peak)
    _note(NewNotes + (row * parts + part) * NOTE, sums, search)


@triton.jit(do_not_specialize=["parts", "last_shift", "last_by_mass"])
def race_kernel(
    Logits: tl.tensor,
    Notes: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    V: tl.tensor,
    parts: tl.tensor,
    last_shift: tl.tensor,
    last_by_mass: tl.tensor,
    Noise: tl.tensor,
    Winners: tl.tensor,
    temperature: tl.tuple,
    top_k: tl.tuple,
    top_p: tl.tuple,
    min_p: tl.tuple,
    TILES: tl.constexpr,
) -> None:
    """A winner has its score's rank in the high half, and its token, inverted, in the low one."""
    TOKENS: tl.constexpr = TILES.tokens
    row, part = _place(parts)
    search = _narrowed(Notes, (top_k, top_p), last_shift, last_by_mass, parts, TILES.parts)
    heat, least = _setting(temperature, row), tl.minimum(_setting(min_p, row), 1.0)
    later, best = search.later, tl.full([], -(2**63), tl.int64)
    for step in range(TILES.steps):
        tokens = ((part + 1) * TILES.steps - 1 - step) * TOKENS + tl.arange(0, TOKENS)
        x, keys = _logits(Logits + row * row_stride, stride, tokens, V)
        noise = tl.load(Noise + row * V + tokens, tokens < V, 1.0).to(tl.float32)
        odds, ties = _odds(x, search.peak, heat), (keys == search.prefix) & (tokens < V)
        # Top-k keeps all that tie with its last token. Top-p keeps the last, as a stable sort does.
        tied = tl.where(ties, odds, 0.0)
        after = later + (tl.sum(ties.to(tl.int32)) - tl.cumsum(ties.to(tl.int32))) * tied
        kept = (keys > search.prefix) | (ties & ((last_by_mass == 0) | (after < search.wanted)))
        later += tl.sum(tied)
        scores = tl.where(kept & (odds >= least) & (odds > 0), odds / noise, -1.0)
        ranks = tl.where(tokens < V, rank_of(tl.where(heat > 0, scores, x)), LOWEST)
        best = tl.maximum(best, tl.max((ranks.to(tl.int64) << 32) + (HIGHEST - tokens)))
    tl.store(Winners + tl.program_id(0), best)


@triton.jit(do_not_specialize=["parts"])
def winner_kernel(
    Winners: tl.tensor, Tokens: tl.tensor, parts: tl.tensor, PARTS: tl.constexpr
) -> None:
    row, each = tl.program_id(0).to(tl.int64), tl.minimum(tl.arange(0, PARTS), parts - 1)
    tl.store(Tokens + row, ~tl.max(tl.load(Winners + row * parts + each)) & HIGHEST)


@planned
def forward(logits: Tensor, noise: Tensor, filters: Filters) -> Tensor:
    """The noise is contiguous."""
    (B, V), settings = logits.shape, [*map(_argument, filters)]
    tiles = configs.choose(B, V)
    parts = cdiv(V, tiles.tokens * tiles.steps)
    notes, new_notes = (allocate(logits, B, parts, NOTE.value, dtype=torch.float32) for _ in "ab")
    winners = allocate(logits, B, parts, dtype=torch.int64)
    tokens = allocate(winners, B)

    def run(kernel: Any, *args: Any) -> None:
        rows = logits, notes, *logits.stride(), V, parts
        launch(kernel, (B * parts,), *rows, *args, tiles, num_warps=tiles.warps)

    run(peak_kernel)
    last = 32, 0
    for by_mass in [0] * filters.by_count + [1] * filters.by_mass:
        for shift in range(32 - BITS.value, 31 - 8 * logits.element_size(), -BITS.value):
            run(search_kernel, *last, shift, by_mass, new_notes, *settings[:3])
            last, notes, new_notes = (shift, by_mass), new_notes, notes
    run(race_kernel, *last, noise, winners, *settings)
    launch(winner_kernel, (B,), winners, tokens, parts, tiles.parts, num_warps=1)
    return tokens


def _argument(setting: Tensor | float) -> tuple[Any, ...]:
    """A pointer and its stride, or a number."""
    if isinstance(setting, Tensor):
        return setting, setting.stride(0) if setting.ndim else 0
    return (float(setting),)
