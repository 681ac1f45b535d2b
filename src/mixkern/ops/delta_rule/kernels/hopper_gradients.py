"""`backward_by_head.chunk_kernel` for Hopper, in Gluon, so that each tile is read only once.

One warp fetches. One warpgroup works out the queries' gradient, and another the keys'. Each adds
up over a key head's value heads, in the unit `top` of the current one (see `contractions.py`).
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from mixkern._device.addressing import strided
from mixkern._device.gpu import gpu_of
from mixkern._device.hopper import describe_ragged, make_barriers, mma_layout, ragged
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import launch
from mixkern._device.slots import slot_at
from mixkern._versions.triton import sync_partition, tma_load, tma_store
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels.backward_gates import (
    BETA_STATE,
    BETA_WITHIN,
    LEAVES,
    TO_KEY,
    TO_QUERY,
    WITHIN,
)
from mixkern.ops.delta_rule.kernels.chunks import write_plane
from mixkern.ops.delta_rule.kernels.configs import Pipelined
from mixkern.ops.delta_rule.kernels.contractions import units_of
from mixkern.ops.delta_rule.kernels.hopper_tiles import (
    BETA,
    DOWN,
    FROM_START,
    SIDE,
    SQUARE,
    TO_END,
    WARP,
    along,
    await_slot,
    begin,
    decays_of,
    describe_trail,
    down,
    gates_of,
    make_squares,
    make_tiles,
    make_vectors,
    operand,
    product,
    publish,
    put_gates,
    scale_tile,
    scaled_of,
    sides,
    state_at,
    tile_of,
    times_rows,
    whole_decay,
    widen,
)
from mixkern.ops.delta_rule.kernels.scaling import (
    reciprocal,
    unit_of,
    unscaled_gradient,
)
from mixkern.ops.delta_rule.kernels.trails import Trail

# A head's vectors after the gates: `top` in every entry.
TOP, HEAD_VECTORS = gl.constexpr(4), gl.constexpr(5)
# A part's vectors, by value channel: the weights of dO and of a trail's tokens, and Z's unit.
TRUE, WEIGHTS, UNITS, PART_VECTORS = (gl.constexpr(i) for i in range(4))
# A pair's gradient sums over all value channels, so in `top` it could overflow float16.
SHRINK = gl.constexpr(2.0**-10)
# A head's unit stays within this of the earlier ones', so that their sum stays finite in it.
SPREAD = gl.constexpr(2.0**-40)


class Job(NamedTuple):
    key_heads: Any
    group: Any
    sequences: Any


class Keys(NamedTuple):
    q: Any
    k: Any
    filled: Any
    drained: Any


class Heads(NamedTuple):
    vectors: Any
    filled: Any
    drained: Any


class Parts(NamedTuple):
    """SIDE value channels of a head."""

    v: Any
    do: Any
    W: Any
    S: Any
    Z: Any
    dS: Any
    vectors: Any
    filled: Any
    drained: Any


class Exchange(NamedTuple):
    """Between the two warpgroups."""

    dQK: Any
    filled: Any
    drained: Any
    met: Any


@gluon.jit
def _jobs(job: gl.tuple) -> gl.tensor:
    return piece_count(job.sequences, SIDE) * job.key_heads


@gluon.jit
def _job_at(job: gl.tuple, index: gl.tensor) -> tuple[Any, gl.tensor]:
    """A chunk and a key head. All three partitions must walk them in the same order."""
    return piece_at(job.sequences, index // job.key_heads, SIDE), index % job.key_heads


@gluon.jit
def _load(
    sources: gl.tuple,
    gates: gl.tuple,
    trails: gl.tuple,
    job: gl.tuple,
    buffers: gl.tuple,
    V: gl.constexpr,
) -> None:
    q, k, v, do, W, S, Z, dS = sources
    forward, back = trails
    keys, heads, parts = buffers
    chunk_step, head_step, step = 0, 0, 0
    for index in range(gl.program_id(0), _jobs(job), gl.num_programs(0)):
        piece, key_head = _job_at(job, index)
        if piece.start < piece.stop:
            slot = await_slot(keys.drained, chunk_step, True)
            filled = keys.filled.index(slot)
            place = ragged(piece.row, key_head, piece.start, piece.stop, 0, SIDE)
            mbarrier.expect(filled, 2 * q.block_type.nbytes)
            tma_load(q, place, filled, keys.q.index(slot))
            tma_load(k, place, filled, keys.k.index(slot))
            entering = slot_at(
                forward.saved, job.sequences, piece, piece.start, piece.initial, SIDE
            )
            leaving = slot_at(back.saved, job.sequences, piece, piece.stop, piece.final, SIDE)
            least = 0.0
            for head in range(key_head * job.group, (key_head + 1) * job.group):
                every = gl.arange(0, 128 if V <= 128 else 256, WARP)
                sizes = units_of(forward, piece, head, every, V) * units_of(
                    back, piece, head, every, V
                )
                vectors = gates_of(gates[0], gates[1], piece, piece.start, head)
                top = unit_of(gl.maximum(gl.max(sizes, 0), least))
                least = gl.maximum(least, top * SPREAD)
                own = await_slot(heads.drained, head_step, True)
                put_gates(heads.vectors, own * HEAD_VECTORS, vectors)
                heads.vectors.index(own * HEAD_VECTORS + TOP).store(
                    gl.full([SIDE], 1.0, gl.float32, WARP) * top
                )
                sync_partition()
                mbarrier.arrive(heads.filled.index(own))
                for channel in range(0, V, SIDE):
                    p = channel + gl.arange(0, SIDE, WARP)
                    true = units_of(forward, piece, head, p, V) * reciprocal(top)
                    units = units_of(back, piece, head, p, V)
                    part = await_slot(parts.drained, step, True)
                    put_gates(parts.vectors, part * PART_VECTORS, (true, true * units, units))
                    sync_partition()
                    done = parts.filled.index(part)
                    rows = ragged(piece.row, head, piece.start, piece.stop, channel, SIDE)
                    mbarrier.expect(done, 4 * v.block_type.nbytes + 2 * S.block_type.nbytes)
                    tma_load(S, state_at(entering, head, channel), done, parts.S.index(part))
                    tma_load(dS, state_at(leaving, head, channel), done, parts.dS.index(part))
                    tma_load(W, rows, done, parts.W.index(part))
                    tma_load(Z, rows, done, parts.Z.index(part))
                    tma_load(do, rows, done, parts.do.index(part))
                    tma_load(v, rows, done, parts.v.index(part))
                    step += 1
                head_step += 1
            chunk_step += 1


@gluon.jit
def _meet(exchange: gl.tuple, PHASE: gl.constexpr) -> None:
    """Wait for the other warpgroup. They meet twice in each chunk."""
    publish()
    mbarrier.arrive(exchange.met)
    mbarrier.wait(exchange.met, PHASE)


@gluon.jit
def _release(barriers: gl.shared_memory_descriptor, slot: gl.tensor) -> None:
    sync_partition()
    mbarrier.arrive(barriers.index(slot))


@gluon.jit
def _write_gradient(
    target: tma.tensor_descriptor,
    place: gl.tuple,
    tiles: gl.shared_memory_descriptor,
    slot: gl.tensor,
    gradient: gl.tensor,
    norms: gl.tuple,
    exchange: gl.tuple,
    NORMALIZE: gl.constexpr,
) -> None:
    """Through the tile of queries or keys itself."""
    ROWS: gl.constexpr = gl.SliceLayout(1, gradient.type.layout)
    power, factor = gl.convert_layout(norms[0], ROWS), gl.convert_layout(norms[1], ROWS)
    x = scaled_of(tiles, slot).load(gradient.type.layout).to(gl.float32)
    gradient = unscaled_gradient(gradient, x, power, factor, NORMALIZE).to(tiles.dtype)
    _meet(exchange, 1)
    tile_of(tiles, slot).store(gradient)
    publish()
    tma_store(target, place, tiles.index(slot))
    tma.store_wait(0)


@gluon.jit
def _net(paths: gl.tensor) -> gl.tensor:
    """For each token, the paths that end at it less those that start at it."""
    return gl.sum(paths, 1) - gl.convert_layout(gl.sum(paths, 0), DOWN)


@gluon.jit
def _queries(
    dq: tma.tensor_descriptor,
    terms: gl.tuple,
    job: gl.tuple,
    buffers: gl.tuple,
    exchange: gl.tuple,
    scale: gl.tensor,
    V: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> None:
    keys, heads, parts = buffers
    KEYS: gl.constexpr = keys.k.shape[5]
    chunk_step, head_step, step = 0, 0, 0
    for index in range(gl.program_id(0), _jobs(job), gl.num_programs(0)):
        piece, key_head = _job_at(job, index)
        if piece.start < piece.stop:
            slot = await_slot(keys.filled, chunk_step, False)
            Q, K = scaled_of(keys.q, slot), scaled_of(keys.k, slot)
            power, factor = scale_tile(keys.q, slot, NORMALIZE)
            _meet(exchange, 0)
            dQ, unit = gl.zeros((SIDE, KEYS), gl.float32, mma_layout(KEYS)), gl.zeros_like(power)
            for head in range(key_head * job.group, (key_head + 1) * job.group):
                own = await_slot(heads.filled, head_step, False)
                first = own * HEAD_VECTORS
                top, e = down(heads.vectors, first + TOP), down(heads.vectors, first + FROM_START)
                dQ, dP = (
                    times_rows(dQ, unit * reciprocal(top)),
                    gl.zeros((SIDE, SIDE), gl.float32, SQUARE),
                )
                seen, kept = gl.zeros_like(top), gl.zeros_like(top)
                t, s = sides(own)
                for _channel in range(0, V, SIDE):
                    part = await_slot(parts.filled, step, False)
                    S, vectors = tile_of(parts.S, part), part * PART_VECTORS
                    both = product(tile_of(parts.dS, part), S.permute((1, 0)))
                    kept += gl.sum(gl.where(t == s, both, 0.0), 1) * down(
                        parts.vectors, vectors + WEIGHTS
                    )
                    QS = begin(Q, S.permute((1, 0)))
                    G = widen(tile_of(parts.do, part).load(SQUARE))
                    G = times_rows(G, factor * scale) * along(parts.vectors, vectors + TRUE)
                    seen += gl.sum(G * warpgroup_mma_wait(0, deps=(QS,)), 1)
                    plain, decayed = operand(G), operand(times_rows(G, e), KEYS)
                    paired = begin(plain, tile_of(parts.W, part).permute((1, 0)), dP)
                    added = begin(decayed, S, dQ)
                    dP, dQ, plain, decayed = warpgroup_mma_wait(
                        0, deps=(paired, added, plain, decayed)
                    )
                    _release(parts.drained, part)
                    step += 1

                dP *= decays_of(heads.vectors, first)
                dQK = (dP * SHRINK).to(gl.float16)
                await_slot(exchange.drained, head_step, True)
                exchange.dQK.store(dQK)
                publish()
                mbarrier.arrive(exchange.filled.index(0))
                dQ, unit = product(operand(dQK, KEYS), K, dQ * SHRINK), top * (1 / SHRINK)
                within = _net(gl.where(t > s, dP * product(Q, K.permute((1, 0))), 0.0))
                tokens = piece.start + gl.arange(0, SIDE, DOWN)
                kept = gl.sum(kept, 0) * whole_decay(heads.vectors, first)
                ends = seen * e + gl.where(tokens == piece.stop - 1, kept, 0.0)
                where, live = (piece.row, tokens, head), tokens < piece.stop
                write_plane(terms, where, WITHIN, within * top, live)
                write_plane(terms, where, TO_QUERY, ends * top, live)
                _release(heads.drained, own)
                head_step += 1
            place, dQ = (
                ragged(piece.row, key_head, piece.start, piece.stop, 0, SIDE),
                times_rows(dQ, unit),
            )
            _write_gradient(dq, place, keys.q, slot, dQ, (power, factor), exchange, NORMALIZE)
            _release(keys.drained, slot)
            chunk_step += 1


@gluon.jit
def _keys(
    dk: tma.tensor_descriptor,
    terms: gl.tuple,
    job: gl.tuple,
    buffers: gl.tuple,
    exchange: gl.tuple,
    dKK: gl.shared_memory_descriptor,
    V: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> None:
    keys, heads, parts = buffers
    KEYS: gl.constexpr = keys.k.shape[5]
    chunk_step, head_step, step = 0, 0, 0
    for index in range(gl.program_id(0), _jobs(job), gl.num_programs(0)):
        piece, key_head = _job_at(job, index)
        if piece.start < piece.stop:
            slot = await_slot(keys.filled, chunk_step, False)
            Q, K = scaled_of(keys.q, slot), scaled_of(keys.k, slot)
            power, n = scale_tile(keys.k, slot, NORMALIZE)
            _meet(exchange, 0)
            dK, unit = gl.zeros((SIDE, KEYS), gl.float32, mma_layout(KEYS)), gl.zeros_like(power)
            for head in range(key_head * job.group, (key_head + 1) * job.group):
                own = await_slot(heads.filled, head_step, False)
                first = own * HEAD_VECTORS
                top, rate = (
                    down(heads.vectors, first + TOP),
                    down(heads.vectors, first + BETA) * n * n,
                )
                e, f = down(heads.vectors, first + FROM_START), down(heads.vectors, first + TO_END)
                dK, ZW = (
                    times_rows(dK, unit * reciprocal(top)),
                    gl.zeros((SIDE, SIDE), gl.float32, SQUARE),
                )
                known, left, dwrite = gl.zeros_like(top), gl.zeros_like(top), gl.zeros_like(top)
                for _channel in range(0, V, SIDE):
                    part = await_slot(parts.filled, step, False)
                    S, dS, Ws = (
                        tile_of(parts.S, part),
                        tile_of(parts.dS, part),
                        tile_of(parts.W, part),
                    )
                    vectors = part * PART_VECTORS
                    Z = tile_of(parts.Z, part).load(SQUARE).to(gl.float32)
                    values = widen(tile_of(parts.v, part).load(SQUARE))
                    dwrite += gl.sum(Z * along(parts.vectors, vectors + UNITS) * values, 1)
                    KS = begin(K, S.permute((1, 0)))
                    Z *= along(parts.vectors, vectors + WEIGHTS)
                    known += gl.sum(Z * warpgroup_mma_wait(0, deps=(KS,)), 1)
                    plain, erased = operand(Z), operand(times_rows(Z, -rate * e), KEYS)
                    paired, added = begin(plain, Ws.permute((1, 0)), ZW), begin(erased, S, dK)
                    ZW, dK, plain, erased = warpgroup_mma_wait(
                        0, deps=(paired, added, plain, erased)
                    )
                    KdS = begin(K, dS.permute((1, 0)))
                    W = Ws.load(SQUARE).to(gl.float32) * along(parts.vectors, vectors + WEIGHTS)
                    left += gl.sum(W * warpgroup_mma_wait(0, deps=(KdS,)), 1)
                    dK = product(operand(times_rows(W, f), KEYS), dS, dK)
                    _release(parts.drained, part)
                    step += 1

                t, s = sides(own)
                dL = gl.where(t > s, -ZW * decays_of(heads.vectors, first), 0.0)
                dKK.store(times_rows(dL, rate * SHRINK).to(gl.float16))
                paths = dL * product(K, K.permute((1, 0)))
                tokens = piece.start + gl.arange(0, SIDE, DOWN)
                where, live = (piece.row, tokens, head), tokens < piece.stop
                drate = gl.sum(paths, 1) - known * e
                ends = _net(times_rows(paths, rate)) - known * e * rate
                write_plane(terms, where, TO_KEY, ends * top, live)
                write_plane(terms, where, LEAVES, left * f * top, live)
                write_plane(terms, where, BETA_WITHIN, dwrite * n, live)
                write_plane(terms, where, BETA_STATE, drate * top * n * n, live)
                publish()
                mbarrier.arrive(heads.drained.index(own))
                await_slot(exchange.filled, head_step, False)
                total = begin(dKK.permute((1, 0)), K, begin(dKK, K, dK * SHRINK))
                total = begin(exchange.dQK.permute((1, 0)), Q, total)
                dK, unit = warpgroup_mma_wait(0, deps=(total,)), top * (1 / SHRINK)
                _release(exchange.drained, 0)
                head_step += 1
            place, dK = (
                ragged(piece.row, key_head, piece.start, piece.stop, 0, SIDE),
                times_rows(dK, unit),
            )
            _write_gradient(dk, place, keys.k, slot, dK, (power, n), exchange, NORMALIZE)
            _release(keys.drained, slot)
            chunk_step += 1


@gluon.jit(do_not_specialize=["key_heads", "group"])
def hopper_chunk_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    dq: tma.tensor_descriptor,
    dk: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    do: tma.tensor_descriptor,
    W: tma.tensor_descriptor,
    S: tma.tensor_descriptor,
    Z: tma.tensor_descriptor,
    dS: tma.tensor_descriptor,
    g: gl.tuple,
    beta: gl.tuple,
    terms: gl.tuple,
    forward: gl.tuple,
    back: gl.tuple,
    sequences: gl.tuple,
    key_heads: gl.tensor,
    group: gl.tensor,
    scale: gl.tensor,
    V: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> None:
    job = Job(key_heads, group, sequences)
    keys = Keys(make_tiles(q, 2), make_tiles(k, 2), make_barriers(2, 1), make_barriers(2, 2))
    heads = Heads(make_vectors(2 * HEAD_VECTORS), make_barriers(2, 1), make_barriers(2, 2))
    parts = Parts(
        *(make_tiles(v, 2), make_tiles(do, 2), make_tiles(W, 2), make_tiles(S, 2)),
        *(make_tiles(Z, 2), make_tiles(dS, 2), make_vectors(2 * PART_VECTORS)),
        *(make_barriers(2, 1), make_barriers(2, 2)),
    )
    dQK, dKK, met = make_squares(1).index(0), make_squares(1).index(0), make_barriers(1, 2).index(0)
    exchange = Exchange(dQK, make_barriers(1, 1), make_barriers(1, 1), met)
    buffers = (keys, heads, parts)
    gl.warp_specialize(
        [
            (_keys, (dk, terms, job, buffers, exchange, dKK, V, NORMALIZE)),
            (_queries, (dq, terms, job, buffers, exchange, scale, V, NORMALIZE)),
            (_load, ((q, k, v, do, W, S, Z, dS), (g, beta), (forward, back), job, buffers, V)),
        ],
        [4, 1],  # warps of the partitions after the first
        [216, 56],  # and their registers
    )


def fill_gradients(
    call: Rule,
    tensors: tuple[Tensor, ...],
    terms: Any,
    trails: tuple[Trail, Trail],
    batch: RaggedBatch,
    config: Pipelined,
) -> None:
    """`tensors` are do, dq and dk."""
    (Hk, K), (H, V), (do, dq, dk), side = call.k.shape[2:], call.v.shape[2:], tensors, config.chunk
    launch(
        hopper_chunk_kernel,
        (min(Hk * batch.programs(side), gpu_of(do).multiprocessors),),
        *(describe_ragged(x, side, config.keys) for x in (call.q, call.k, dq, dk)),
        *(describe_ragged(x, side, side) for x in (call.v, do)),
        *(part for trail in trails for part in describe_trail(trail, K, V, config.keys)),
        *(strided(call.g), strided(call.beta), terms, *trails, batch.sequences),
        *(Hk, H // Hk, call.scale, V, call.normalize),
        num_warps=4,
        maxnreg=168,
    )
