"""The scan for Hopper, in Gluon: `forward.scan_kernel`, as a pipeline of five partitions.

Only the state makes one chunk wait for the last, so one warpgroup does nothing but carry it. Ahead
of it, some warps work out the decays and one fetches the tiles. Behind it, two warpgroups take
turns to make a chunk's outputs from a copy of its state.

A launch takes up to 128 columns of the state. The next one adds its outputs to those of the last.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from mixkern._device.addressing import at, load, read, strided, write
from mixkern._device.arithmetic import silu
from mixkern._device.gpu import cdiv
from mixkern._device.hopper import describe, make_barriers, mma_layout
from mixkern._device.pieces import piece_at, piece_count
from mixkern._device.plans import launch
from mixkern._versions.triton import reinterpret, sync_partition, tma_load, tma_store
from mixkern.ops.ssd.kernels.configs import EARLY_STAGES, Tiles
from mixkern.ops.ssd.kernels.decay import steps
from mixkern.ops.ssd.kernels.products import quarantine
from mixkern.ops.ssd.kernels.states import entering

SIDE = gl.constexpr(64)  # a chunk's tokens, and the rows of a state: one warpgroup's MMA height
BATCH = gl.constexpr(4)  # chunks whose decays are worked out together, to hide dt's latency
EMITTERS = gl.constexpr(2)
SQUARE = gl.constexpr(mma_layout(64))
DOWN = gl.constexpr(gl.SliceLayout(1, SQUARE.value))
ACROSS = gl.constexpr(gl.SliceLayout(0, SQUARE.value))
ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Stages(NamedTuple):
    """A slot of each for every chunk in flight."""

    x: Any
    B: Any
    C: Any
    z: Any
    partial: Any  # the outputs of the state's earlier columns
    loaded: Any
    drained: Any


class Copies(NamedTuple):
    """A slot of each for every warpgroup that makes outputs."""

    state: Any
    written: Any  # by then the chunk's x is in the carrying warpgroup's registers, too
    used: Any


class Vectors(NamedTuple):
    """A row of each for every chunk. They hold one batch more than can be in flight."""

    delta: Any
    logs: Any
    intake: Any  # δ · the decay to the chunk's end
    offered: Any  # a batch is written
    taken: Any  # its first chunk is in flight, so the next batch's rows are free


class Job(NamedTuple):
    sequences: Any
    span: Any
    head: Any
    channel: Any  # the first of this program's SIDE


@gluon.jit
def _tile(tiles: gl.shared_memory_descriptor, slot: gl.tensor) -> gl.shared_memory_descriptor:
    return tiles.index(slot).reshape([SIDE, tiles.shape[4]])


@gluon.jit
def _slot(stages: gl.tuple, step: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The step's slot, and the phase of its barriers."""
    return step % stages.x.shape[0], step // stages.x.shape[0] & 1


@gluon.jit
def _vector(rows: gl.shared_memory_descriptor, row: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    return rows.index(row % rows.shape[0]).load(layout)


@gluon.jit
def _put(rows: gl.shared_memory_descriptor, batch: gl.tensor, values: gl.tensor) -> None:
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    batches = reinterpret(rows, gl.float32, [rows.shape[0] // BATCH, BATCH, SIDE], PLAIN)
    batches.index(batch % batches.shape[0]).store(values)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _tabulate(rates: gl.tuple, job: gl.tuple, vectors: gl.tuple) -> None:
    WARPS: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [2, 1], [1, 0])
    within = gl.arange(0, SIDE, gl.SliceLayout(0, WARPS))[None, :]
    offsets = gl.arange(0, BATCH, gl.SliceLayout(1, WARPS))[:, None] * SIDE + within
    batch = 0
    for index in range(gl.program_id(1), piece_count(job.sequences, job.span), gl.num_programs(1)):
        piece = piece_at(job.sequences, index, job.span)
        tokens = piece.start + offsets
        dt = load(rates.dt, (piece.row, tokens, job.head), tokens < piece.stop)
        for _ in range(piece.start, piece.stop, BATCH * SIDE):
            ahead = tokens + BATCH * SIDE
            dt_ahead = load(rates.dt, (piece.row, ahead, job.head), ahead < piece.stop)
            delta, log = steps(rates, dt, job.head, tokens < piece.stop, gl.bfloat16)
            logs = gl.associative_scan(log, 1, _add)
            whole = gl.sum(gl.where(within == SIDE - 1, logs, 0.0), 1)[:, None]
            mbarrier.wait(vectors.taken, (batch & 1) ^ 1)
            _put(vectors.delta, batch, delta)
            _put(vectors.logs, batch, logs)
            _put(vectors.intake, batch, delta * gl.exp2(whole - logs))
            sync_partition()
            mbarrier.arrive(vectors.offered)
            tokens, dt, batch = ahead, dt_ahead, batch + 1


@gluon.jit
def _load(
    sources: gl.tuple,
    group: gl.tensor,
    job: gl.tuple,
    stages: gl.tuple,
    vectors: gl.tuple,
    FIRST: gl.constexpr,
) -> None:
    x, B, C, z, y = sources
    like_x: gl.constexpr = (1 if z is None else 2) + (0 if FIRST == 0 else 1)
    size: gl.constexpr = x.block_type.nbytes * like_x + B.block_type.nbytes * 2
    step, batch = 0, 0
    for index in range(gl.program_id(1), piece_count(job.sequences, job.span), gl.num_programs(1)):
        piece = piece_at(job.sequences, index, job.span)
        for start in range(piece.start, piece.stop, SIDE):
            slot, phase = _slot(stages, step)
            mbarrier.wait(stages.drained.index(slot), phase ^ 1)  # passes on the first lap
            if (start - piece.start) % (BATCH * SIDE) == 0:
                mbarrier.wait(vectors.offered, batch & 1)  # `loaded` then announces them too
                mbarrier.arrive(vectors.taken)
                batch += 1
            loaded, place = stages.loaded.index(slot), [piece.row, job.head, start, job.channel]
            mbarrier.expect(loaded, size)
            tma_load(x, place, loaded, stages.x.index(slot))
            tma_load(B, [piece.row, group, start, FIRST], loaded, stages.B.index(slot))
            tma_load(C, [piece.row, group, start, FIRST], loaded, stages.C.index(slot))
            if z is not None:
                tma_load(z, place, loaded, stages.z.index(slot))
            if FIRST != 0:
                tma_load(y, place, loaded, stages.partial.index(slot))
            step += 1


@gluon.jit
def _keep_rows(tile: gl.shared_memory_descriptor, count: gl.tensor) -> None:
    kept = gl.arange(0, SIDE, gl.SliceLayout(1, ROWS))[:, None] < count
    values = tile.load(ROWS)
    tile.store(gl.where(kept, values, gl.zeros_like(values)))


@gluon.jit
def _inputs(
    stages: gl.tuple, vectors: gl.tuple, step: gl.tensor, row: gl.tensor, remaining: gl.tensor
) -> gl.tensor:
    """Wait for a chunk, and return xᵀ as it stands in the state at the chunk's end."""
    slot, phase = _slot(stages, step)
    mbarrier.wait(stages.loaded.index(slot), phase)
    if remaining < SIDE:  # the rest is another sequence's, and may be NaN
        _keep_rows(_tile(stages.B, slot), remaining)
        _keep_rows(_tile(stages.x, slot), remaining)
        sync_partition()
    x = _tile(stages.x, slot).permute((1, 0)).load(SQUARE).to(gl.float32)
    return (x * _vector(vectors.intake, row, ACROSS)[None, :]).to(gl.bfloat16)


@gluon.jit
def _carry(
    edges: gl.tuple,
    job: gl.tuple,
    stages: gl.tuple,
    copies: gl.tuple,
    vectors: gl.tuple,
    P: gl.constexpr,
    N: gl.constexpr,
    FIRST: gl.constexpr,
) -> None:
    initial, final, summaries = edges
    COLUMNS: gl.constexpr = stages.B.shape[4]
    STATE: gl.constexpr = mma_layout(COLUMNS)
    p = job.channel + gl.arange(0, SIDE, gl.SliceLayout(1, STATE))[:, None]
    n = FIRST + gl.arange(0, COLUMNS, gl.SliceLayout(0, STATE))[None, :]
    part, inside = (job.head, p, n), (p < P) & (n < N)
    step, row = 0, 0
    for index in range(gl.program_id(1), piece_count(job.sequences, job.span), gl.num_programs(1)):
        piece = piece_at(job.sequences, index, job.span)
        state = gl.zeros((SIDE, COLUMNS), gl.float32, STATE)
        state = entering(state, initial, summaries, job.sequences, piece, job.span, part, inside)
        inputs = gl.zeros((SIDE, SIDE), gl.bfloat16, SQUARE)
        if piece.start < piece.stop:
            inputs = _inputs(stages, vectors, step, row, piece.stop - piece.start)
        for start in range(piece.start, piece.stop, SIDE):
            slot, _ = _slot(stages, step)
            logs, turn = vectors.logs.index(row % vectors.logs.shape[0]), step % EMITTERS
            whole = gl.exp2(logs.slice(SIDE - 1, 1).load(gl.SliceLayout(1, STATE)))
            mbarrier.wait(copies.used.index(turn), (step // EMITTERS & 1) ^ 1)
            copies.state.index(turn).store(state.to(gl.bfloat16))
            state *= whole[:, None]
            hopper.fence_async_shared()
            sync_partition()
            mbarrier.arrive(copies.written.index(turn))

            factor = gl.convert_layout(inputs, gl.DotOperandLayout(0, STATE, 2))
            added = hopper.warpgroup_mma(factor, _tile(stages.B, slot), state, is_async=True)
            step, row = step + 1, row + 1
            if start + SIDE < piece.stop:
                inputs = _inputs(stages, vectors, step, row, piece.stop - start - SIDE)
            state, factor = hopper.warpgroup_mma_wait(0, deps=(added, factor))
            sync_partition()
            mbarrier.arrive(stages.drained.index(slot))
        row = gl.cdiv(row, BATCH) * BATCH
        if final is not None:
            closes = (piece.stop == piece.end) & (piece.final >= 0)
            write(final, (piece.final,) + part, state, inside & closes)


@gluon.jit
def _emit(
    out: gl.tuple,
    D: gl.tuple,
    job: gl.tuple,
    stages: gl.tuple,
    copies: gl.tuple,
    vectors: gl.tuple,
    P: gl.constexpr,
    TURN: gl.constexpr,
) -> None:
    channels = job.channel + gl.arange(0, SIDE, ACROSS)[None, :]
    skip = None if D is None else read(D, (job.head, channels), channels < P)
    step, row = 0, 0
    for index in range(gl.program_id(1), piece_count(job.sequences, job.span), gl.num_programs(1)):
        piece = piece_at(job.sequences, index, job.span)
        for start in range(piece.start, piece.stop, SIDE):
            if step % EMITTERS == TURN:
                y = _outputs(skip, stages, copies, vectors, step, row, out[0].dtype, TURN)
                _store(out, y, job, piece, start, P, TURN)
            step, row = step + 1, row + 1
        row = gl.cdiv(row, BATCH) * BATCH
    tma.store_wait(0)


@gluon.jit
def _outputs(
    skip: gl.tensor,
    stages: gl.tuple,
    copies: gl.tuple,
    vectors: gl.tuple,
    step: gl.tensor,
    row: gl.tensor,
    dtype: gl.constexpr,
    TURN: gl.constexpr,
) -> gl.tensor:
    t, s = gl.arange(0, SIDE, DOWN)[:, None], gl.arange(0, SIDE, ACROSS)[None, :]
    unused = gl.zeros((SIDE, SIDE), gl.float32, SQUARE)
    slot, phase = _slot(stages, step)
    # The slot's last lap is over, even if it was the other's turn: a later state has been written.
    mbarrier.wait(stages.loaded.index(slot), phase)
    x, B, C = _tile(stages.x, slot), _tile(stages.B, slot), _tile(stages.C, slot)
    scores = hopper.warpgroup_mma(C, B.permute((1, 0)), unused, use_acc=False, is_async=True)
    to, since = _vector(vectors.logs, row, DOWN), _vector(vectors.logs, row, ACROSS)
    decays = gl.exp2(to[:, None] - since[None, :]) * _vector(vectors.delta, row, ACROSS)[None, :]
    scores = hopper.warpgroup_mma_wait(0, deps=(scores,))

    mbarrier.wait(copies.written.index(TURN), step // EMITTERS & 1)
    state = copies.state.index(TURN).permute((1, 0))
    y = hopper.warpgroup_mma(C, state, unused, use_acc=False, is_async=True)
    weights = gl.where(s <= t, scores * decays, 0.0).to(gl.bfloat16)
    xs = x.load(SQUARE).to(gl.float32)
    probe = gl.sum(gl.sum(xs * 0.0, 1), 0)
    y = hopper.warpgroup_mma_wait(0, deps=(y,)) * gl.exp2(to)[:, None]
    sync_partition()
    mbarrier.arrive(copies.used.index(TURN))
    if skip is not None:
        y += skip * xs
    given = x
    if given.dtype == gl.float16:  # the weights may outgrow it, so x becomes bfloat16 where it lies
        x = _tile(reinterpret(stages.x, gl.bfloat16, stages.x.shape, stages.x.layout), slot)
        if probe == 0.0:
            x.store(xs.to(gl.bfloat16))
            hopper.fence_async_shared()
            sync_partition()
    if probe != 0.0:
        clean, spoiled = quarantine(given.load(SQUARE).to(gl.float32), t)
        y = gl.where(t < gl.min(spoiled, 0)[None, :], y, float("nan"))
        x.store(clean.to(gl.bfloat16))
        hopper.fence_async_shared()
        sync_partition()
    y = hopper.warpgroup_mma(gl.convert_layout(weights, gl.DotOperandLayout(0, SQUARE, 2)), x, y)
    if stages.partial is not None:
        y += _tile(stages.partial, slot).load(SQUARE).to(gl.float32)
    if stages.z is not None:
        y *= silu(_tile(stages.z, slot).load(SQUARE).to(gl.float32))
    y = y.to(dtype)
    tma.store_wait(0)  # the barrier below then also frees the staging tile
    sync_partition()
    mbarrier.arrive(stages.drained.index(slot))
    return y


@gluon.jit
def _store(
    out: gl.tuple,
    y: gl.tensor,
    job: gl.tuple,
    piece: gl.tuple,
    start: gl.tensor,
    P: gl.constexpr,
    TURN: gl.constexpr,
) -> None:
    descriptor, tensor, staging = out
    if piece.stop - start >= SIDE:
        _tile(staging, TURN).store(y)
        hopper.fence_async_shared()
        sync_partition()
        tma_store(descriptor, [piece.row, job.head, start, job.channel], staging.index(TURN))
    else:
        t = start + gl.arange(0, SIDE, DOWN)[:, None]
        p = job.channel + gl.arange(0, SIDE, ACROSS)[None, :]
        gl.store(at(tensor, (piece.row, t, job.head, p)), y, (t < piece.stop) & (p < P))


@gluon.jit
def _tiles(source: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [STAGES, 1, 1, SIDE, source.block_shape[3]]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def _rows(STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.float32, [(STAGES + 1) * BATCH, SIDE], PLAIN)


@gluon.jit(do_not_specialize=["span", "group_heads"])
def hopper_scan_kernel(
    x: tma.tensor_descriptor,
    B: tma.tensor_descriptor,
    C: tma.tensor_descriptor,
    z: tma.tensor_descriptor,
    y: tma.tensor_descriptor,
    y_tensor: gl.tuple,
    rates: gl.tuple,
    D: gl.tuple,
    initial: gl.tuple,
    final: gl.tuple,
    summaries: gl.tuple,
    sequences: gl.tuple,
    span: gl.tensor,
    group_heads: gl.tensor,
    P: gl.constexpr,
    N: gl.constexpr,
    FIRST: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    down: gl.constexpr = (P + SIDE - 1) // SIDE
    job = Job(sequences, span, gl.program_id(0) // down, gl.program_id(0) % down * SIDE)
    stages = Stages(
        _tiles(x, STAGES),
        _tiles(B, STAGES),
        _tiles(C, STAGES),
        None if z is None else _tiles(z, STAGES),
        None if FIRST == 0 else _tiles(y, STAGES),
        make_barriers(STAGES, 1),
        make_barriers(STAGES, 2),
    )
    shape: gl.constexpr = [EMITTERS, SIDE, B.block_shape[3]]
    states = gl.allocate_shared_memory(gl.bfloat16, shape, gl.NVMMASharedLayout(128, 16))
    copies = Copies(states, make_barriers(EMITTERS, 1), make_barriers(EMITTERS, 1))
    offered, taken = make_barriers(1, 1).index(0), make_barriers(1, 1).index(0)
    vectors = Vectors(_rows(STAGES), _rows(STAGES), _rows(STAGES), offered, taken)
    out = (y, y_tensor, _tiles(y, EMITTERS))
    gl.warp_specialize(
        [
            (_carry, ((initial, final, summaries), job, stages, copies, vectors, P, N, FIRST)),
            (_emit, (out, D, job, stages, copies, vectors, P, gl.constexpr(0))),
            (_emit, (out, D, job, stages, copies, vectors, P, gl.constexpr(1))),
            (_tabulate, (rates, job, vectors)),
            (_load, ((x, B, C, z, y), job.head // group_heads, job, stages, vectors, FIRST)),
        ],
        [4, 4, 2, 1],  # warps of the partitions after the first
        [160, 160, 56, 56],  # and their registers
    )


def scan(tensors: tuple[Any, ...], rest: tuple[Any, ...], programs: int, tiles: Tiles) -> None:
    """`tensors` are x, B, C, z and y; `rest` is the arguments that `scan_kernel` takes next."""
    x, B, C, z, y = tensors
    B, C = map(_as_bfloat16, (B, C))
    (H, P), side, columns = x.shape[2:], tiles.rows, tiles.columns
    rates, D, *others = rest
    for first in range(0, B.shape[3], columns):
        last = first + columns >= B.shape[3]
        launch(
            hopper_scan_kernel,
            (H * cdiv(P, side), programs),
            *(_by_head(x, side), _by_head(B, columns), _by_head(C, columns)),
            *(_by_head(z, side) if last and z is not None else None, _by_head(y, side), strided(y)),
            *(rates, D if last else None, *others, first, tiles.stages if last else EARLY_STAGES),
            num_warps=tiles.warps,
            maxnreg=128,
        )


def _as_bfloat16(x: Tensor) -> Tensor:
    """B and C meet the state, which outgrows float16."""
    return (
        x
        if x.dtype == torch.bfloat16
        else x.to(torch.bfloat16, memory_format=torch.contiguous_format)
    )


def _by_head(x: Tensor, columns: int) -> Any:
    (b, T, H, P), (row, token, head, channel) = x.shape, x.stride()
    return describe(x, (1, 1, SIDE.value, columns), (b, H, T, P), (row, head, token, channel))
