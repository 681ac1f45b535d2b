"""`backward_by_channel.chunk_kernel` for Hopper, in Gluon.

Each of two warpgroups takes half of the key channels, so that three gradients fit in registers.
"""

from typing import Any

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from mixkern._device.addressing import read, strided, write
from mixkern._device.hopper import make_barriers
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import launch
from mixkern._versions.triton import keep_alive, tma_load
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels.chunks import (
    K_FACTOR,
    K_POWER,
    Q_FACTOR,
    Q_POWER,
    RATE,
    Chunks,
    read_plane,
)
from mixkern.ops.delta_rule.kernels.cuts import SINCE_START, UNTIL_END
from mixkern.ops.delta_rule.kernels.decays import halvings, logs_of
from mixkern.ops.delta_rule.kernels.hopper_cuts import crossing_at, gates_at, tokens_at
from mixkern.ops.delta_rule.kernels.hopper_ragged import SIDE, describe_ragged, ragged
from mixkern.ops.delta_rule.kernels.hopper_tiles import (
    SWIZZLED,
    await_slot,
    begin,
    halves,
    make_squares,
    make_tiles,
    make_vectors,
    opaque,
    product,
    publish,
    scaled_of,
    tile_of,
    times_rows,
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
from mixkern.ops.delta_rule.kernels.trails import Trail

COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
ONE = gl.constexpr(2.0**-7)  # float16's 1, when its bits are read as bfloat16


@gluon.constexpr_function
def _shared(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns // 2, 16])


@gluon.constexpr_function
def _left(columns: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, _shared(columns), 2)


@gluon.jit
def _zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros((SIDE, COLUMNS), gl.float32, _shared(COLUMNS))


@gluon.jit
def _plane(
    planes: gl.tuple, piece: gl.tuple, head: gl.tensor, PLANE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    tokens = piece.start + gl.arange(0, SIDE, gl.SliceLayout(1, LAYOUT))
    return read_plane(planes, (piece.row, tokens, head), PLANE, tokens < piece.stop)


@gluon.jit
def _floats(tile: gl.shared_memory_descriptor) -> gl.tensor:
    return widen(tile.load(_shared(tile.shape[1])))


@gluon.jit
def _to_cut(level: gl.tensor, logs: gl.shared_memory_descriptor) -> gl.tensor:
    KEYS: gl.constexpr = logs.shape[1]
    return gl.exp2(product(gates_at(opaque(level), _left(KEYS)), logs, _zeros(KEYS)))


@gluon.jit
def _tokens(level: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    return tokens_at(opaque(level), _left(KEYS)).to(gl.bfloat16, bitcast=True)


@gluon.jit
def _contract(
    sources: gl.tuple,
    place: gl.tuple,
    parts: gl.tuple,
    filled: gl.shared_memory_descriptor,
    step: gl.tensor,
    vectors: gl.shared_memory_descriptor,
    m: gl.tensor,
    V: gl.constexpr,
) -> gl.tuple:
    """The sums over value channels, in `top`, and Z·V. The rows of S∘dS are not yet added."""
    KEYS: gl.constexpr = parts.S.shape[4]
    LEFT: gl.constexpr = _left(KEYS)
    GS, ZS, WdS, kept = _zeros(KEYS), _zeros(KEYS), _zeros(KEYS), _zeros(KEYS)
    GW, ZW = _zeros(SIDE), _zeros(SIDE)
    dwrite = gl.zeros((SIDE,), gl.float32, gl.SliceLayout(1, _shared(SIDE)))
    for part in tl.range((V + SIDE - 1) // SIDE, disable_licm=True):
        slot = await_slot(filled, step + part, False)
        S, dS, Ws = tile_of(parts.S, slot), tile_of(parts.dS, slot), tile_of(parts.W, slot)
        true = vectors.index(TRUE + part).load(gl.SliceLayout(0, LEFT))[None, :]
        G = halves(widen(tile_of(parts.do, slot).load(LEFT)) * m[:, None] * true)
        first = begin(gl.convert_layout(G, _left(SIDE)), Ws.permute((1, 0)), GW)
        GW, GS, G = warpgroup_mma_wait(0, deps=(first, begin(G, S, GS), G))
        weights = vectors.index(WEIGHTS + part).load(gl.SliceLayout(0, LEFT)).to(gl.float16)
        Z, W = (
            tile_of(parts.Z, slot).load(LEFT) * weights[None, :],
            Ws.load(LEFT) * weights[None, :],
        )
        first = begin(gl.convert_layout(Z, _left(SIDE)), Ws.permute((1, 0)), ZW)
        ZW, ZS, WdS, Z, W = warpgroup_mma_wait(
            0, deps=(first, begin(Z, S, ZS), begin(W, dS, WdS), Z, W)
        )
        rows = vectors.index(WEIGHTS + part).load(gl.SliceLayout(1, _shared(KEYS)))
        kept += _floats(S) * rows[:, None] * _floats(dS)
        units = vectors.index(UNITS + part).load(gl.SliceLayout(0, _shared(SIDE)))[None, :]
        dwrite += gl.sum(
            _floats(tile_of(parts.Z, slot)) * units * _floats(tile_of(parts.v, slot)), 1
        )
        publish()
        if (part + SLOTS) * SIDE < V:
            fetch_part(sources, *place, (part + SLOTS) * SIDE, parts, filled, slot)
    return GS, ZS, WdS, kept, GW, ZW, dwrite


@gluon.jit
def _through_cuts(
    Q: gl.shared_memory_descriptor,
    K: gl.shared_memory_descriptor,
    logs: gl.shared_memory_descriptor,
    pairs: gl.shared_memory_descriptor,
    paths: gl.shared_memory_descriptor,
    dQ: gl.tensor,
    dK: gl.tensor,
    dG: gl.tensor,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Add what comes from `pairs`, the gradients of Q Kᵀ and K Kᵀ below the diagonal."""
    KEYS: gl.constexpr = logs.shape[1]
    LEFT: gl.constexpr = _left(KEYS)
    late = gl.allocate_shared_memory(gl.float16, K.shape, SWIZZLED)
    both = gl.allocate_shared_memory(gl.float16, K.shape, SWIZZLED)
    dQK, dKK = pairs.index(0), pairs.index(1)
    for level in tl.range(halvings(SIDE), disable_licm=True):
        decays = _to_cut(level, logs)
        late.store(halves(_floats(Q) * decays))
        both.store(halves(_floats(K) * decays))
        publish()
        found = (
            product(dQK.load(LEFT) * crossing_at(opaque(level), LEFT, True), both, _zeros(KEYS))
            * decays
        )
        dQ += found
        paths.index(0).store((found * _floats(Q)).to(gl.bfloat16))
        crossing = crossing_at(opaque(level), LEFT, False)
        found = product(
            (dKK.load(LEFT) + dKK.permute((1, 0)).load(LEFT)) * crossing, both, _zeros(KEYS)
        )
        found = product(dQK.permute((1, 0)).load(LEFT) * crossing, late, found) * decays
        dK += found
        paths.index(1).store((found * _floats(K)).to(gl.bfloat16))
        publish()
        tokens = _tokens(level, KEYS)
        dG = product(tokens, paths.index(1), begin(tokens, paths.index(0), dG))
    keep_alive(late)
    keep_alive(both)
    return dQ, dK, dG


@gluon.jit(do_not_specialize=["group"])
def hopper_by_channel_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    key_pairs: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    do: tma.tensor_descriptor,
    W: tma.tensor_descriptor,
    S: tma.tensor_descriptor,
    Z: tma.tensor_descriptor,
    dS: tma.tensor_descriptor,
    g: gl.tuple,
    dg: gl.tuple,
    dbeta: gl.tuple,
    dQs: gl.tuple,
    dKs: gl.tuple,
    norms: gl.tuple,
    gates: gl.tuple,
    trails: gl.tuple,
    sequences: gl.tuple,
    group: gl.tensor,
    scale: gl.tensor,
    K: gl.constexpr,
    V: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = q.block_shape[4]
    PAIRS: gl.constexpr = _shared(SIDE)
    head, key_head, sources = gl.program_id(0), gl.program_id(0) // group, (v, do, W, S, Z, dS)
    inputs, KK, vectors = make_tiles(q, 2), make_tiles(key_pairs, 1), make_vectors(BY_VALUE)
    Q, Ks = scaled_of(inputs, 0), scaled_of(inputs, 1)
    logs = gl.allocate_shared_memory(gl.float16, Q.shape, SWIZZLED)
    loaded, filled = make_barriers(1, 1).index(0), make_barriers(SLOTS, 1)
    chunks, count = 0, piece_count(sequences, SIDE)
    for index in tl.range(gl.program_id(1), count, gl.num_programs(1), disable_licm=True):
        piece = piece_at(sequences, index, SIDE)
        if piece.start < piece.stop:
            publish()
            shared = ragged(sequences, piece, piece.start, key_head, 0)
            mbarrier.expect(loaded, 2 * q.block_type.nbytes + key_pairs.block_type.nbytes)
            tma_load(q, shared, loaded, inputs.index(0))
            tma_load(k, shared, loaded, inputs.index(1))
            tma_load(
                key_pairs,
                ragged(sequences, piece, piece.start, head, 0),
                loaded,
                KK.index(0),
            )
            parts, place = make_parts(sources), (trails, sequences, piece, head)
            step = chunks * ((V + SIDE - 1) // SIDE)
            for i in gl.static_range(SLOTS if V > SIDE else 1):
                fetch_part(sources, *place, i * SIDE, parts, filled, (step + i) % SLOTS)

            units = units_of(trails, piece, head, V)
            q_power = _plane(norms, piece, key_head, Q_POWER, COALESCED)
            k_power = _plane(norms, piece, key_head, K_POWER, COALESCED)
            m = _plane(norms, piece, key_head, Q_FACTOR, _left(KEYS)) * scale
            n = _plane(norms, piece, key_head, K_FACTOR, PAIRS)
            rate = _plane(gates, piece, head, RATE, PAIRS)
            t = piece.start + gl.arange(0, SIDE, gl.SliceLayout(1, COALESCED))[:, None]
            c = gl.arange(0, KEYS, gl.SliceLayout(0, COALESCED))[None, :]
            mask = (t > piece.first) & (t < piece.stop) & (c < K)
            logs.store(halves(logs_of(read(g, (piece.row, t, head, c), mask))))
            top = put_weights(vectors, 0, units, 0.0)
            mbarrier.wait(loaded, chunks & 1)
            Q.store(halves(widen(tile_of(inputs, 0).load(COALESCED)) * q_power[:, None]))
            Ks.store(halves(widen(tile_of(inputs, 1).load(COALESCED)) * k_power[:, None]))
            publish()
            GS, ZS, WdS, kept, dP, ZW, dwrite = _contract(
                sources, place, parts, filled, step, vectors, m, V
            )

            # From here on the unit is top / SHRINK.
            publish()
            pairs = make_squares(2)
            paths = gl.allocate_shared_memory(gl.bfloat16, [2, SIDE, KEYS], SWIZZLED)
            later = gl.arange(0, SIDE, gl.SliceLayout(1, PAIRS))[:, None] + (opaque(chunks) >> 31)
            earlier = gl.arange(0, SIDE, gl.SliceLayout(0, PAIRS))[None, :]
            dL = gl.where(later > earlier, ZW * -SHRINK, 0.0)
            pairs.index(0).store(halves(gl.where(later > earlier, dP * SHRINK, 0.0)))
            pairs.index(1).store(halves(dL * rate[:, None]))
            drate = gl.sum(dL * _floats(tile_of(KK, 0)), 1)
            itself = gl.sum(gl.where(later == earlier, dP * SHRINK, 0.0), 1)

            to_end = _to_cut(UNTIL_END, logs)
            dK, kept = WdS * (to_end * SHRINK), kept * (to_end * SHRINK)
            from_start = _to_cut(SINCE_START, logs)
            dQ, known = GS * (from_start * SHRINK), ZS * (from_start * -SHRINK)
            kept *= from_start  # any row's two decays make the whole, and its two spans every gate
            keys = _floats(Ks)
            paths.index(0).store((dK * keys + kept).to(gl.bfloat16))
            drate += gl.convert_layout(gl.sum(known * keys, 1), gl.SliceLayout(1, PAIRS))
            known = times_rows(known, rate)
            queries = _floats(Q)
            paths.index(1).store((dQ * queries + known * keys + kept).to(gl.bfloat16))
            dQ, dK = dQ + times_rows(keys, itself), dK + known + times_rows(queries, itself)
            unit, tokens = (
                top * (1 / SHRINK),
                piece.start + gl.arange(0, SIDE, gl.SliceLayout(1, PAIRS)),
            )
            write(
                dbeta,
                (piece.row, tokens, head),
                (dwrite + drate * unit * n) * n,
                tokens < piece.stop,
            )
            publish()
            dG = product(_tokens(UNTIL_END, KEYS), paths.index(0), _zeros(KEYS))
            dG = product(_tokens(SINCE_START, KEYS), paths.index(1), dG)
            dQ, dK, dG = _through_cuts(Q, Ks, logs, pairs, paths, dQ, dK, dG)

            rows = (
                opaque(piece.start) + gl.arange(0, SIDE, gl.SliceLayout(1, _shared(KEYS)))[:, None]
            )
            columns = gl.arange(0, KEYS, gl.SliceLayout(0, _shared(KEYS)))[None, :]
            where, inside = (piece.row, rows, head, columns), (rows < piece.stop) & (columns < K)
            write(dQs, where, dQ * unit, inside)
            write(dKs, where, dK * unit, inside)
            write(dg, where, dG * (unit / ONE), inside)
            chunks += 1


def fill_shares(
    call: Rule,
    do: Tensor,
    targets: tuple[Any, ...],
    given: tuple[Trail, Trail, Chunks, Any],
    batch: RaggedBatch,
    keys: int,
) -> None:
    """`targets` are dg, dbeta, dQs and dKs, and `given` ends with the keys' pairs."""
    (Hk, K), (H, V), side = call.k.shape[2:], call.v.shape[2:], SIDE.value
    forward, back, chunks, key_pairs = given
    launch(
        hopper_by_channel_kernel,
        (H, batch.programs(side)),
        *(describe_ragged(x, keys) for x in (call.q, call.k)),
        describe_ragged(key_pairs.pointer, side),
        *(*describe_parts(call, do, (forward, back), keys), strided(call.g), *targets),
        *(chunks.norms, chunks.gates, (forward, back), batch.sequences, H // Hk, call.scale, K, V),
        num_warps=8,
    )
