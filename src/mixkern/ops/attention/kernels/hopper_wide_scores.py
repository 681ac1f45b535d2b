"""The warpgroup of `hopper_wide` that works out each step's weights, or their logits' gradients."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mixkern._device.arithmetic import LN2, LOG2E
from mixkern._device.hopper import Ring, acquire, mma_layout, per_row, place, release
from mixkern._device.rescaling import raised
from mixkern._device.softmax import LOWEST, finish, tanh
from mixkern._versions.triton import sync_partition
from mixkern.ops.attention.kernels.dropout import drop, logit_gradients, read_seed, word
from mixkern.ops.attention.kernels.hopper_shared import (
    ROWS,
    Work,
    column_words,
    count_waves,
    hide,
    matrix,
    schedule,
)
from mixkern.ops.attention.kernels.hopper_softmax import HIDDEN, partial_sums
from mixkern.ops.attention.kernels.hopper_sums import unknown_zero
from mixkern.ops.attention.kernels.hopper_walks import Tile, find_tile

PIECE = gl.constexpr(128)  # columns
PIECES = gl.constexpr(4)  # of a head


class Shared(NamedTuple):
    """The first three rings carry pieces."""

    held: Ring  # a piece that moves to registers leaves its slot to a later one of its tile
    scored: Ring
    summed: Ring
    weights: Ring  # its barriers also cover `factors`
    factors: gl.shared_memory_descriptor  # by which the forward pass multiplies each row's sums


@gluon.jit
def wide_tile(work: Work, wave: gl.tensor, PASS: gl.constexpr) -> Tile:
    """A group's queries do not fit L2, so the programs that walk them have to keep in step."""
    COLUMNS: gl.constexpr = PASS.columns
    OF_KEYS: gl.constexpr = PASS.gives == "k" or PASS.gives == "v"
    return find_tile(
        work, schedule(work, wave), ROWS, COLUMNS, OF_KEYS, wave & 1 == 1 if OF_KEYS else None
    )


@gluon.jit
def hold(held: Ring, first: gl.tensor, COUNT: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tuple:
    """Wait for COUNT pieces. Returns the first few, for which the ring has no room."""
    MOVED: gl.constexpr = COUNT - held.tiles.shape[0]
    LEFT: gl.constexpr = gl.DotOperandLayout(0, mma_layout(COLUMNS), 2)
    moved: gl.tuple = ()
    for i in gl.static_range(COUNT):
        piece = acquire(held, first + i)
        if i < MOVED:
            moved = moved + (piece.reshape([ROWS, PIECE]).load(LEFT),)
            hopper.fence_async_shared()  # TMA writes the slot next
            release(held, first + i)
    return moved


@gluon.jit
def let_go(held: Ring, first: gl.tensor, COUNT: gl.constexpr) -> None:
    for i in gl.static_range(COUNT - held.tiles.shape[0], COUNT):
        release(held, first + i)


@gluon.jit
def product(
    rows: gl.tuple, FIRST: gl.constexpr, ring: Ring, step: gl.tensor, LAST_USE: gl.constexpr
) -> gl.tensor:
    """The held pieces from FIRST on, times the transpose of the step's pieces."""
    moved, held, first = rows
    COLUMNS: gl.constexpr = ring.tiles.shape[4]
    first += unknown_zero(step)
    acc = gl.zeros([ROWS, COLUMNS], gl.float32, mma_layout(COLUMNS))
    for i in gl.static_range(PIECES):
        if FIRST + i < len(moved):
            x = moved[FIRST + i]
        else:
            x = held.tiles.index(place(held, first + FIRST + i)[0]).reshape([ROWS, PIECE])
        y = matrix(acquire(ring, step * PIECES + i)).permute((1, 0))
        acc = hopper.warpgroup_mma(x, y, acc, use_acc=i > 0, is_async=True)
        if LAST_USE and i > 0:
            acc = hopper.warpgroup_mma_wait(1, deps=(acc,))
            release(ring, step * PIECES + i - 1)
    acc = hopper.warpgroup_mma_wait(0, deps=(acc,))
    if LAST_USE:
        release(ring, step * PIECES + PIECES - 1)
    return acc


@gluon.jit
def send(shared: Shared, message: gl.tensor, weights: gl.tensor, factors: gl.tensor) -> None:
    """Hand either or both to the warpgroups that sum, once they are done with the last ones."""
    mbarrier.wait(shared.weights.drained.index(0), message & 1 ^ 1)
    if weights is not None:
        shared.weights.tiles.index(0).store(weights.to(shared.weights.tiles.dtype))
    if factors is not None:
        shared.factors.store(factors)
    hopper.fence_async_shared()
    sync_partition()
    mbarrier.arrive(shared.weights.filled.index(0))


@gluon.jit
def score_forward(
    shared: Shared, work: Work, Lse: gl.tensor, logits: gl.tuple, PASS: gl.constexpr
) -> None:
    """A tile's last message holds only the factors that normalise its sums."""
    Sinks, tanh_scale, gain, dropping = logits
    KEYS: gl.constexpr = PASS.columns
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(KEYS))
    step = gl.to_tensor(0)
    for wave in range(count_waves(work)):
        tile = wide_tile(work, wave, PASS)
        rows = tile.row + gl.arange(0, ROWS, BY_ROW)
        at = (tile.batch * work.batch_lanes + tile.lane) * work.call.Tq + tile.row_origin + rows
        sink = -float("inf") if Sinks is None else gl.load(Sinks + tile.lane).to(gl.float32)
        if dropping is not None:
            row_seed, key_seed = read_seed(dropping)
            row_words = word(row_seed, at)
        q = hold(shared.held, wave * PIECES, PIECES, KEYS), shared.held, wave * PIECES
        peak = gl.full([ROWS], LOWEST, gl.float32, BY_ROW)
        total = gl.zeros([ROWS, 8], gl.float32, mma_layout(8))

        key = tile.first
        for _i in range(tile.steps):
            scores = product(q, 0, shared.scored, step, True)
            if tanh_scale is not None:
                scores = tanh(scores * tanh_scale, False)
            scores = hide(scores, HIDDEN, key, tile.view, tile.row, 1)
            new_peak = raised(peak, gl.max(scores, 1) * gain)
            weights, decay = gl.exp2(scores * gain - new_peak[:, None]), gl.exp2(peak - new_peak)
            peak, total = new_peak, total * per_row(decay, total) + partial_sums(weights)
            if dropping is not None:
                words = column_words(key_seed, tile.column_origin + key, weights)
                weights = drop(weights, row_words, words, dropping)
            send(shared, step + wave, weights, decay)
            key += tile.stride
            step += 1

        let_go(shared.held, wave * PIECES, PIECES)
        factor, lse = finish(peak * LN2, gl.convert_layout(gl.sum(total, 1), BY_ROW), sink)
        send(shared, step + wave, None, factor)
        gl.store(Lse + at, lse, rows < tile.rows)


@gluon.jit
def score_backward(
    shared: Shared,
    work: Work,
    numbers: gl.tuple,
    logits: gl.tuple,
    lane_heads: gl.tensor,
    PASS: gl.constexpr,
) -> None:
    Lse, Delta = numbers
    _, tanh_scale, gain, dropping = logits
    COLUMNS: gl.constexpr = PASS.columns
    OF_KEYS: gl.constexpr = PASS.gives != "q"
    OF_VALUES: gl.constexpr = PASS.gives == "v"
    HELD: gl.constexpr = PIECES if OF_VALUES else 2 * PIECES
    SCORES: gl.constexpr = mma_layout(COLUMNS)
    step = gl.to_tensor(0)
    for wave in range(count_waves(work)):
        tile = wide_tile(work, wave, PASS)
        rows = tile.row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
        first_head = (tile.batch * work.batch_lanes + tile.lane) * lane_heads
        if not OF_KEYS:
            at = first_head * work.call.Tq + tile.row_origin + rows
            lse = gl.load(Lse + at, rows < tile.rows, 0.0)[:, None]
            delta = gl.load(Delta + at, rows < tile.rows, 0.0)[:, None]
        if dropping is not None:
            row_seed, key_seed = read_seed(dropping)
            held_words = word(key_seed, tile.row_origin + rows) if OF_KEYS else word(row_seed, at)
        held = hold(shared.held, wave * HELD, HELD, COLUMNS), shared.held, wave * HELD

        column, head = tile.first, 0
        for _i in range(tile.steps * lane_heads):
            walked = tile.column_origin + column
            if OF_KEYS:  # the products hide these loads
                walked += (first_head + head) * work.call.Tq
                columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, SCORES))
                asking = columns >= tile.view.start - column
                lse = gl.load(Lse + walked + columns, asking, 0.0)[None, :]
                if not OF_VALUES:
                    delta = gl.load(Delta + walked + columns, asking, 0.0)[None, :]
            if OF_VALUES:
                scores = product(held, 0, shared.scored, step, True)
            else:
                d_weights = product(held, 0, shared.scored, step, True)
                scores = product(held, PIECES, shared.summed, step, False)
            if tanh_scale is not None:
                scores = tanh(scores * tanh_scale, False)
            weights = gl.exp2(scores * gain - lse * LOG2E)
            weights = hide(weights, 0.0, column, tile.view, tile.row, 1)
            kept = weights
            if dropping is not None:
                words = column_words(row_seed if OF_KEYS else key_seed, walked, weights)
                kept = drop(weights, held_words, words, dropping)
            if OF_VALUES:
                send(shared, step, kept, None)
            else:
                if dropping is None:
                    d_scores = weights * (d_weights - delta)
                else:
                    d_scores = logit_gradients(weights, kept, d_weights, delta, dropping)
                if tanh_scale is not None:
                    d_scores *= 1 - scores * scores
                send(shared, step, d_scores, None)
            step += 1
            head = gl.where(head + 1 == lane_heads, 0, head + 1)
            column += gl.where(head == 0, tile.stride, 0)
        let_go(shared.held, wave * HELD, HELD)


@gluon.jit
def score(
    shared: Shared,
    work: Work,
    numbers: gl.tuple,
    logits: gl.tuple,
    lane_heads: gl.tensor,
    PASS: gl.constexpr,
) -> None:
    if PASS.gives == "out":
        score_forward(shared, work, numbers[0], logits, PASS)
    else:
        score_backward(shared, work, numbers, logits, lane_heads, PASS)
