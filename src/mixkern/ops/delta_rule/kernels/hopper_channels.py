"""`prepare.by_channel_kernel` for Hopper, in Gluon. Two programs share a multiprocessor."""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from mixkern._device.addressing import read, strided, write
from mixkern._device.hopper import describe_ragged, make_barriers, ragged
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import launch
from mixkern._device.slots import Saved, slot_at
from mixkern._versions.triton import sync_partition, tma_load, tma_store
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels.chunks import (
    K_FACTOR,
    K_POWER,
    Q_FACTOR,
    Q_POWER,
    RATE,
    WRITE,
    Chunks,
    write_plane,
)
from mixkern.ops.delta_rule.kernels.cuts import SINCE_START, Cuts
from mixkern.ops.delta_rule.kernels.decays import halvings, logs_of
from mixkern.ops.delta_rule.kernels.hopper_inverse import invert
from mixkern.ops.delta_rule.kernels.hopper_tiles import (
    DOWN,
    SIDE,
    SQUARE,
    begin,
    halves,
    make_tiles,
    opaque,
    operand,
    places,
    product,
    publish,
    scale_tile,
    scaled_of,
    sides,
    tile_of,
    times_rows,
)

COALESCED = gl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))


@gluon.jit
def _gates(cuts: gl.tuple, level: gl.tensor) -> gl.tensor:
    t, s = places()
    return gl.load(cuts.gates + level * SIDE * SIDE + (t * SIDE + s))


@gluon.jit
def _to_cut(gates: gl.tensor, logs: gl.shared_memory_descriptor) -> gl.tensor:
    """The decay less 1: float16 then holds a weak one well, whose errors would add up."""
    KEYS: gl.constexpr = logs.shape[1]
    return halves(gl.exp2(product(operand(gates, KEYS), logs)) - 1.0)


@gluon.jit
def _decayed(tile: gl.shared_memory_descriptor, losses: gl.tensor) -> gl.tensor:
    x = tile.load(losses.type.layout)
    return gl.fma(x, losses, x)


@gluon.jit
def _put_logs(
    g: gl.tuple,
    logs: gl.shared_memory_descriptor,
    piece: gl.tuple,
    head: gl.tensor,
    decay: gl.tuple,
    slot: gl.tensor,
    K: gl.constexpr,
) -> None:
    tokens = piece.start + gl.arange(0, SIDE, gl.SliceLayout(1, COALESCED))[:, None]
    c = gl.arange(0, logs.shape[1], gl.SliceLayout(0, COALESCED))
    mask = (tokens > piece.first) & (tokens < piece.stop) & (c < K)[None, :]
    exact = logs_of(read(g, (piece.row, tokens, head, c[None, :]), mask))
    logs.store(halves(exact))
    write(decay.states, (slot, head, c), gl.exp2(gl.sum(exact, 0)), (slot >= 0) & (c < K))


@gluon.jit(do_not_specialize=["group"])
def hopper_channels_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    eQ: tma.tensor_descriptor,
    eK: tma.tensor_descriptor,
    fK: tma.tensor_descriptor,
    inverse: tma.tensor_descriptor,
    remainder: tma.tensor_descriptor,
    pairs: tma.tensor_descriptor,
    g: gl.tuple,
    beta: gl.tuple,
    norms: gl.tuple,
    rates: gl.tuple,
    key_pairs: gl.tuple,
    cuts: gl.tuple,
    decay: gl.tuple,
    sequences: gl.tuple,
    group: gl.tensor,
    K: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> None:
    head, key_head = gl.program_id(0), gl.program_id(0) // group
    inputs, staging, squares = make_tiles(q, 2), make_tiles(eQ, 2), make_tiles(pairs, 3)
    Q, Ks, both, logs = (
        scaled_of(inputs, 0),
        scaled_of(inputs, 1),
        tile_of(staging, 0),
        tile_of(staging, 1),
    )
    loaded, step = make_barriers(1, 1).index(0), 0
    count = piece_count(sequences, SIDE)
    for index in tl.range(gl.program_id(1), count, gl.num_programs(1), disable_licm=True):
        piece = piece_at(sequences, index, SIDE)
        if piece.start < piece.stop:
            publish()
            shared = ragged(piece.row, key_head, piece.start, piece.stop, 0, SIDE)
            mbarrier.expect(loaded, 2 * q.block_type.nbytes)
            tma_load(q, shared, loaded, inputs.index(0))
            tma_load(k, shared, loaded, inputs.index(1))
            tokens = piece.start + gl.arange(0, SIDE, DOWN)
            live, where = tokens < piece.stop, (piece.row, tokens, head)
            written, gates = read(beta, where, live), _gates(cuts, 0)
            slot = slot_at(decay, sequences, piece, piece.start, piece.initial, SIDE)
            _put_logs(g, logs, piece, head, decay, slot, K)
            mbarrier.wait(loaded, step & 1)
            q_power, m = scale_tile(inputs, 0, NORMALIZE)
            k_power, n = scale_tile(inputs, 1, NORMALIZE)
            publish()
            own, leads = (piece.row, tokens, key_head), live & (head % group == 0)
            write_plane(norms, own, Q_POWER, q_power, leads)
            write_plane(norms, own, Q_FACTOR, m, leads)
            write_plane(norms, own, K_POWER, k_power, leads)
            write_plane(norms, own, K_FACTOR, n, leads)
            write_plane(rates, where, WRITE, written * n, live)
            write_plane(rates, where, RATE, written * n * n, live)

            left, right = sides(step)
            QK = gl.where(left == right, product(Q, Ks.permute((1, 0))), 0.0)
            KK = gl.zeros((SIDE, SIDE), gl.float32, SQUARE)
            t, s = places()
            for level in range(halvings(SIDE)):
                losses = _to_cut(gates, logs)
                sync_partition()  # every warp's last products have read `both`
                both.store(_decayed(Ks, losses))
                late = operand(_decayed(Q, losses))
                publish()
                queries, keys = begin(late, both.permute((1, 0))), begin(both, both.permute((1, 0)))
                gates = _gates(cuts, level + 1)  # the last of these is UNTIL_END
                queries, keys, late = warpgroup_mma_wait(0, deps=(queries, keys, late))
                half = t >> opaque(level)
                crossing = s >> level == gl.where(half % 2 == 1, half - 1, -1)
                QK, KK = gl.where(crossing, queries, QK), gl.where(crossing, keys, KK)
            P = halves(QK)
            if key_pairs is not None:
                write(key_pairs, (piece.row, tokens[:, None], head, s), KK, live[:, None])

            place = ragged(piece.row, head, piece.start, piece.stop, 0, SIDE)
            leaving = _decayed(Ks, _to_cut(gates, logs))
            losses = _to_cut(_gates(cuts, SINCE_START), logs)
            sync_partition()
            both.store(_decayed(Q, losses))
            logs.store(_decayed(Ks, losses))
            publish()
            tma_store(eQ, place, staging.index(0))
            tma_store(eK, place, staging.index(1))
            tma.store_wait(1)
            sync_partition()
            both.store(leaving)
            publish()
            tma_store(fK, place, staging.index(0))

            A, low, high = tile_of(squares, 0), tile_of(squares, 1), tile_of(squares, 2)
            low.store(halves(invert(times_rows(KK, -written * n * n), A, low, high, step)))
            high.store(P)
            publish()
            tma_store(inverse, place, squares.index(0))
            tma_store(remainder, place, squares.index(1))
            tma_store(pairs, place, squares.index(2))
            tma.store_wait(0)
            step += 1


def fill_chunks(
    call: Rule,
    chunks: Chunks,
    decay: Saved,
    batch: RaggedBatch,
    keys: int,
    cuts: Cuts,
    key_pairs: Any,
) -> None:
    (Hk, K), H, side = call.k.shape[2:], call.v.shape[2], SIDE.value
    launch(
        hopper_channels_kernel,
        (H, batch.programs(side)),
        *(describe_ragged(x, side, keys) for x in (call.q, call.k)),
        *(describe_ragged(x.pointer, side, keys) for x in chunks[:3]),
        *(describe_ragged(x.pointer, side, side) for x in chunks[3:6]),
        *(strided(call.g), strided(call.beta), chunks.norms, chunks.gates, key_pairs, cuts),
        *(decay, batch.sequences, H // Hk, K, call.normalize),
        num_warps=4,
    )
