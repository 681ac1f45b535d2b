"""`backward_by_head.chunk_kernel` for Hopper, in Gluon, so that each tile is read only once.

Two warps fetch. One warpgroup works out the queries' gradient, and another the keys'. Each adds
up over a key head's value heads, in the unit `top` of the current one (see `contractions.py`).
"""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from mixkern._device.addressing import strided
from mixkern._device.gpu import gpu_of
from mixkern._device.hopper import make_barriers, mma_layout
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import launch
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
from mixkern.ops.delta_rule.kernels.chunks import (
    FROM_START,
    TO_END,
    write_plane,
)
from mixkern.ops.delta_rule.kernels.hopper_ragged import SIDE, describe_ragged, ragged
from mixkern.ops.delta_rule.kernels.hopper_tiles import (
    BETA,
    DOWN,
    SQUARE,
    VECTORS,
    along,
    await_slot,
    begin,
    decays_of,
    down,
    gates_of,
    halves,
    make_squares,
    make_tiles,
    make_vectors,
    opaque,
    operand,
    product,
    publish,
    put_vectors,
    scale_tile,
    scaled_of,
    sides,
    tile_of,
    times_rows,
    whole_decay,
    widen,
)
from mixkern.ops.delta_rule.kernels.hopper_trails import (
    BY_VALUE,
    SHRINK,
    SLOTS,
    TRUE,
    UNITS,
    WEIGHTS,
    describe_parts,
    fetch_part,
    make_parts,
    put_weights,
    units_of,
)
from mixkern.ops.delta_rule.kernels.scaling import (
    reciprocal,
    unscaled_gradient,
)
from mixkern.ops.delta_rule.kernels.trails import Trail

TOP = gl.constexpr(0)  # a head's first vector holds `top` in every entry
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
    by_value: Any
    filled: Any
    drained: Any


class Stream(NamedTuple):
    parts: Any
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
def _chunk_at(job: gl.tuple, index: gl.tensor) -> tuple[gl.tuple, gl.tensor]:
    """A piece, and a key head."""
    return piece_at(job.sequences, index // job.key_heads, SIDE), index % job.key_heads


@gluon.jit
def _load_tiles(
    inputs: gl.tuple,
    sources: gl.tuple,
    trails: gl.tuple,
    job: gl.tuple,
    buffers: gl.tuple,
    V: gl.constexpr,
) -> None:
    keys, _, stream = buffers
    chunk_step, step = 0, 0
    for index in range(gl.program_id(0), _jobs(job), gl.num_programs(0)):
        piece, key_head = _chunk_at(job, index)
        if piece.start < piece.stop:
            slot = await_slot(keys.drained, chunk_step, True)
            filled, place = (
                keys.filled.index(slot),
                ragged(job.sequences, piece, piece.start, key_head, 0),
            )
            mbarrier.expect(filled, 2 * inputs[0].block_type.nbytes)
            tma_load(inputs[0], place, filled, keys.q.index(slot))
            tma_load(inputs[1], place, filled, keys.k.index(slot))
            for head in range(key_head * job.group, (key_head + 1) * job.group):
                for channel in range(0, V, SIDE):
                    part = await_slot(stream.drained, step, True)
                    fetch_part(
                        sources,
                        trails,
                        job.sequences,
                        piece,
                        head,
                        channel,
                        stream.parts,
                        stream.filled,
                        part,
                    )
                    step += 1
            chunk_step += 1


@gluon.jit
def _load_vectors(
    g: gl.tuple, beta: gl.tuple, trails: gl.tuple, job: gl.tuple, heads: gl.tuple, V: gl.constexpr
) -> None:
    step = 0
    for index in range(gl.program_id(0), _jobs(job), gl.num_programs(0)):
        piece, key_head = _chunk_at(job, index)
        if piece.start < piece.stop:
            least = 0.0
            for head in range(key_head * job.group, (key_head + 1) * job.group):
                units, gates = (
                    units_of(trails, piece, head, V),
                    gates_of(g, beta, piece, piece.start, head),
                )
                own = await_slot(heads.drained, step, True)
                put_vectors(heads.vectors, own * VECTORS + FROM_START, gates)
                top = put_weights(heads.by_value, own * BY_VALUE, units, least)
                heads.vectors.index(own * VECTORS + TOP).store(gl.zeros_like(gates[0]) + top)
                sync_partition()
                mbarrier.arrive(heads.filled.index(own))
                least, step = gl.maximum(least, top * SPREAD), step + 1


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
    norms: gl.shared_memory_descriptor,
    exchange: gl.tuple,
    NORMALIZE: gl.constexpr,
) -> None:
    """Through the tile of queries or keys itself."""
    ROWS: gl.constexpr = gl.SliceLayout(1, gradient.type.layout)
    power, factor = norms.index(0).load(ROWS), norms.index(1).load(ROWS)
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
def _begin_chunk(
    keys: gl.tuple,
    tiles: gl.shared_memory_descriptor,
    norms: gl.shared_memory_descriptor,
    step: gl.tensor,
    exchange: gl.tuple,
    NORMALIZE: gl.constexpr,
) -> gl.tuple:
    """Scale this warpgroup's `tiles`. Returns their slot, and a gradient of zeros with its unit."""
    KEYS: gl.constexpr = tiles.shape[5]
    slot = await_slot(keys.filled, step, False)
    power, factor = scale_tile(tiles, slot, NORMALIZE)
    put_vectors(norms, 0, (power, factor))  # a spilled register is slow to return
    _meet(exchange, 0)
    return slot, gl.zeros((SIDE, KEYS), gl.float32, mma_layout(KEYS)), gl.zeros_like(power)


@gluon.jit
def _write_term(
    terms: gl.tuple, piece: gl.tuple, head: gl.tensor, PLANE: gl.constexpr, x: gl.tensor
) -> None:
    tokens = opaque(piece.start) + gl.arange(0, SIDE, DOWN)
    write_plane(terms, (piece.row, tokens, head), PLANE, x, tokens < piece.stop)


@gluon.jit
def _queries(
    dq: tma.tensor_descriptor,
    terms: gl.tuple,
    job: gl.tuple,
    buffers: gl.tuple,
    exchange: gl.tuple,
    norms: gl.shared_memory_descriptor,
    scale: gl.tensor,
    V: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> None:
    keys, heads, stream = buffers
    KEYS: gl.constexpr = keys.k.shape[5]
    PARTS: gl.constexpr = (V + SIDE - 1) // SIDE
    parts, chunks = stream.parts, 0
    for index in tl.range(gl.program_id(0), _jobs(job), gl.num_programs(0), disable_licm=True):
        piece, key_head = _chunk_at(job, index)
        if piece.start < piece.stop:
            slot, dQ, unit = _begin_chunk(keys, keys.q, norms, chunks, exchange, NORMALIZE)
            for member in tl.range(job.group, disable_licm=True):
                step = chunks * job.group + member
                own = await_slot(heads.filled, step, False)
                first = own * VECTORS
                dQ = times_rows(dQ, unit * reciprocal(down(heads.vectors, first + TOP)))
                dP = gl.zeros((SIDE, SIDE), gl.float32, SQUARE)
                seen, kept = gl.zeros_like(unit), gl.zeros_like(unit)
                for i in tl.range(PARTS, disable_licm=True):
                    part, row = (
                        await_slot(stream.filled, step * PARTS + i, False),
                        own * BY_VALUE + i,
                    )
                    S = tile_of(parts.S, part)
                    both = product(tile_of(parts.dS, part), S.permute((1, 0)))
                    t, s = sides(i)
                    kept += gl.sum(gl.where(t == s, both, 0.0), 1) * down(
                        heads.by_value, row + WEIGHTS
                    )
                    QS = begin(scaled_of(keys.q, opaque(slot)), S.permute((1, 0)))
                    G = times_rows(
                        widen(tile_of(parts.do, part).load(SQUARE)), down(norms, 1) * scale
                    )
                    G *= along(heads.by_value, row + TRUE)
                    seen += gl.sum(G * warpgroup_mma_wait(0, deps=(QS,)), 1)
                    plain = operand(G)
                    decayed = operand(times_rows(G, down(heads.vectors, first + FROM_START)), KEYS)
                    paired = begin(plain, tile_of(parts.W, part).permute((1, 0)), dP)
                    added = begin(decayed, S, dQ)
                    dP, dQ, plain, decayed = warpgroup_mma_wait(
                        0, deps=(paired, added, plain, decayed)
                    )
                    _release(stream.drained, part)

                Q, K = scaled_of(keys.q, opaque(slot)), scaled_of(keys.k, opaque(slot))
                dP *= decays_of(heads.vectors, first)
                dQK = halves(dP * SHRINK)
                await_slot(exchange.drained, step, True)
                exchange.dQK.store(dQK)
                publish()
                mbarrier.arrive(exchange.filled.index(0))
                dQ = product(operand(dQK, KEYS), K, dQ * SHRINK)
                QK = product(Q, K.permute((1, 0)))
                t, s = sides(own)
                within, top = _net(gl.where(t > s, dP * QK, 0.0)), down(heads.vectors, first + TOP)
                kept = gl.sum(kept, 0) * whole_decay(heads.vectors, first)
                last = gl.arange(0, SIDE, DOWN) == piece.stop - 1 - piece.start
                ends = seen * down(heads.vectors, first + FROM_START) + gl.where(last, kept, 0.0)
                head, unit = key_head * job.group + member, top * (1 / SHRINK)
                _write_term(terms, piece, head, WITHIN, within * top)
                _write_term(terms, piece, head, TO_QUERY, ends * top)
                _release(heads.drained, own)
            place, dQ = (
                ragged(job.sequences, piece, piece.start, key_head, 0),
                times_rows(dQ, unit),
            )
            _write_gradient(dq, place, keys.q, opaque(slot), dQ, norms, exchange, NORMALIZE)
            _release(keys.drained, slot)
            chunks += 1


@gluon.jit
def _keys(
    dk: tma.tensor_descriptor,
    terms: gl.tuple,
    job: gl.tuple,
    buffers: gl.tuple,
    exchange: gl.tuple,
    norms: gl.shared_memory_descriptor,
    dKK: gl.shared_memory_descriptor,
    V: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> None:
    keys, heads, stream = buffers
    KEYS: gl.constexpr = keys.k.shape[5]
    PARTS: gl.constexpr = (V + SIDE - 1) // SIDE
    parts, chunks = stream.parts, 0
    for index in tl.range(gl.program_id(0), _jobs(job), gl.num_programs(0), disable_licm=True):
        piece, key_head = _chunk_at(job, index)
        if piece.start < piece.stop:
            slot, dK, unit = _begin_chunk(keys, keys.k, norms, chunks, exchange, NORMALIZE)
            for member in tl.range(job.group, disable_licm=True):
                step = chunks * job.group + member
                own = await_slot(heads.filled, step, False)
                first = own * VECTORS
                dK = times_rows(dK, unit * reciprocal(down(heads.vectors, first + TOP)))
                ZW = gl.zeros((SIDE, SIDE), gl.float32, SQUARE)
                known, left, dwrite = gl.zeros_like(unit), gl.zeros_like(unit), gl.zeros_like(unit)
                for i in tl.range(PARTS, disable_licm=True):
                    part, row = (
                        await_slot(stream.filled, step * PARTS + i, False),
                        own * BY_VALUE + i,
                    )
                    S, dS, Ws = (
                        tile_of(parts.S, part),
                        tile_of(parts.dS, part),
                        tile_of(parts.W, part),
                    )
                    Z, K = tile_of(parts.Z, part).load(SQUARE), scaled_of(keys.k, opaque(slot))
                    values = widen(tile_of(parts.v, part).load(SQUARE))
                    dwrite += gl.sum(widen(Z) * along(heads.by_value, row + UNITS) * values, 1)
                    KS = begin(K, S.permute((1, 0)))
                    Z *= halves(along(heads.by_value, row + WEIGHTS))
                    n = down(norms, 1)
                    erase = (
                        down(heads.vectors, first + BETA)
                        * down(heads.vectors, first + FROM_START)
                        * n
                        * n
                    )
                    known += gl.sum(widen(Z) * warpgroup_mma_wait(0, deps=(KS,)), 1)
                    plain, erased = operand(Z), operand(times_rows(widen(Z), -erase), KEYS)
                    paired, added = begin(plain, Ws.permute((1, 0)), ZW), begin(erased, S, dK)
                    ZW, dK, plain, erased = warpgroup_mma_wait(
                        0, deps=(paired, added, plain, erased)
                    )
                    KdS = begin(K, dS.permute((1, 0)))
                    W = Ws.load(SQUARE) * halves(along(heads.by_value, row + WEIGHTS))
                    left += gl.sum(widen(W) * warpgroup_mma_wait(0, deps=(KdS,)), 1)
                    W = operand(times_rows(widen(W), down(heads.vectors, first + TO_END)), KEYS)
                    dK = product(W, dS, dK)
                    _release(stream.drained, part)

                Q, K = scaled_of(keys.q, opaque(slot)), scaled_of(keys.k, opaque(slot))
                n, top = down(norms, 1), down(heads.vectors, first + TOP)
                head, rate = (
                    key_head * job.group + member,
                    down(heads.vectors, first + BETA) * n * n,
                )
                _write_term(
                    terms, piece, head, LEAVES, left * down(heads.vectors, first + TO_END) * top
                )
                _write_term(terms, piece, head, BETA_WITHIN, dwrite * n)
                known *= down(heads.vectors, first + FROM_START)
                dL = -ZW * decays_of(heads.vectors, first)
                t, s = sides(own)
                dL = gl.where(t == s, 0.0, dL)
                dKK.store(halves(times_rows(dL, rate * SHRINK)))
                paths = dL * product(K, K.permute((1, 0)))
                _write_term(
                    terms, piece, head, BETA_STATE, (gl.sum(paths, 1) - known) * top * n * n
                )
                _write_term(
                    terms, piece, head, TO_KEY, (_net(times_rows(paths, rate)) - known * rate) * top
                )
                publish()
                mbarrier.arrive(heads.drained.index(own))
                await_slot(exchange.filled, step, False)
                total = begin(dKK.permute((1, 0)), K, begin(dKK, K, dK * SHRINK))
                total = begin(exchange.dQK.permute((1, 0)), Q, total)
                dK, unit = warpgroup_mma_wait(0, deps=(total,)), top * (1 / SHRINK)
                _release(exchange.drained, 0)
            place, dK = (
                ragged(job.sequences, piece, piece.start, key_head, 0),
                times_rows(dK, unit),
            )
            _write_gradient(dk, place, keys.k, opaque(slot), dK, norms, exchange, NORMALIZE)
            _release(keys.drained, slot)
            chunks += 1


@gluon.jit(do_not_specialize=["key_heads", "group"])
def hopper_by_head_kernel(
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
    trails: gl.tuple,
    sequences: gl.tuple,
    key_heads: gl.tensor,
    group: gl.tensor,
    scale: gl.tensor,
    V: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> None:
    job, sources = Job(key_heads, group, sequences), (v, do, W, S, Z, dS)
    keys = Keys(make_tiles(q, 2), make_tiles(k, 2), make_barriers(2, 1), make_barriers(2, 2))
    vectors, by_value = make_vectors(2 * VECTORS), make_vectors(2 * BY_VALUE)
    heads = Heads(vectors, by_value, make_barriers(2, 1), make_barriers(2, 2))
    stream = Stream(make_parts(sources), make_barriers(SLOTS, 1), make_barriers(SLOTS, 2))
    dQK, dKK, met = make_squares(1).index(0), make_squares(1).index(0), make_barriers(1, 2).index(0)
    exchange = Exchange(dQK, make_barriers(1, 1), make_barriers(1, 1), met)
    buffers, q_norms, k_norms = (keys, heads, stream), make_vectors(2), make_vectors(2)
    gl.warp_specialize(
        [
            (_keys, (dk, terms, job, buffers, exchange, k_norms, dKK, V, NORMALIZE)),
            (_queries, (dq, terms, job, buffers, exchange, q_norms, scale, V, NORMALIZE)),
            (_load_tiles, ((q, k), sources, trails, job, buffers, V)),
            (_load_vectors, (g, beta, trails, job, heads, V)),
        ],
        [4, 1, 1],  # warps of the partitions after the first
        [216, 56, 56],  # and their registers
    )


def fill_gradients(
    call: Rule,
    tensors: tuple[Tensor, ...],
    terms: Any,
    trails: tuple[Trail, Trail],
    batch: RaggedBatch,
    keys: int,
) -> None:
    """`tensors` are do, dq and dk."""
    Hk, (H, V), (do, dq, dk), side = call.k.shape[2], call.v.shape[2:], tensors, SIDE.value
    launch(
        hopper_by_head_kernel,
        (min(Hk * batch.programs(side), gpu_of(do).multiprocessors),),
        *(describe_ragged(x, keys) for x in (call.q, call.k, dq, dk)),
        *describe_parts(call, do, trails, keys),
        *(strided(call.g), strided(call.beta), terms, trails, batch.sequences),
        *(Hk, H // Hk, call.scale, V, call.normalize),
        num_warps=4,
        maxnreg=168,
    )
