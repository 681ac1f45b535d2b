"""`prepare.py` for Hopper, in Gluon. Three programs share a multiprocessor, and hide its waits."""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from mixkern._device.addressing import prefetch, read, strided, write
from mixkern._device.hopper import make_barriers
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import launch
from mixkern._device.slots import Saved, slot_at
from mixkern._versions.triton import keep_alive, sync_partition, tma_load, tma_store
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels.chunks import (
    ERASE,
    FROM_START,
    K_FACTOR,
    K_POWER,
    Q_FACTOR,
    Q_POWER,
    RATE,
    TO_END,
    WRITE,
    Chunks,
    allocate_chunks,
    write_plane,
)
from mixkern.ops.delta_rule.kernels.configs import Pipelined
from mixkern.ops.delta_rule.kernels.cuts import SINCE_START, UNTIL_END
from mixkern.ops.delta_rule.kernels.decays import halvings, logs_of
from mixkern.ops.delta_rule.kernels.hopper_cuts import crossing_at, gates_at
from mixkern.ops.delta_rule.kernels.hopper_pairs import invert, pairs_by_head
from mixkern.ops.delta_rule.kernels.hopper_ragged import SIDE, describe_ragged, ragged
from mixkern.ops.delta_rule.kernels.hopper_tiles import (
    DOWN,
    SQUARE,
    SWIZZLED,
    VECTORS,
    block_of,
    down,
    gates_of,
    halves,
    make_squares,
    make_tiles,
    make_vectors,
    opaque,
    operand,
    places,
    product,
    publish,
    put_vectors,
    scale_tile,
    scaled_of,
    sides,
    times_rows,
)

COALESCED = gl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))


@gluon.jit
def _to_cut(level: gl.tensor, logs: gl.shared_memory_descriptor) -> gl.tensor:
    """The decay less 1: float16 then holds a weak one well, whose errors would add up."""
    KEYS: gl.constexpr = logs.shape[1]
    return halves(gl.exp2(product(operand(gates_at(opaque(level), SQUARE), KEYS), logs)) - 1.0)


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


@gluon.jit
def _pairs_by_channel(
    Q: gl.shared_memory_descriptor,
    K: gl.shared_memory_descriptor,
    logs: gl.shared_memory_descriptor,
    step: gl.tensor,
) -> tuple[gl.tensor, gl.tensor]:
    """P and strict_lower(D∘KKᵀ)."""
    both = gl.allocate_shared_memory(gl.float16, K.shape, SWIZZLED)
    t, s = sides(step)
    P = halves(gl.where(t == s, product(Q, K.permute((1, 0))), 0.0))
    KK = gl.zeros((SIDE, SIDE), gl.float32, SQUARE)
    for level in tl.range(halvings(SIDE), disable_licm=True):
        losses = _to_cut(level, logs)
        sync_partition()  # every warp's last products have read `both`
        both.store(_decayed(K, losses))
        publish()
        queries = halves(product(operand(_decayed(Q, losses)), both.permute((1, 0))))
        crossing = crossing_at(level, SQUARE, True)
        P += queries * crossing
        KK += product(both, both.permute((1, 0))) * crossing.to(gl.float32)
    keep_alive(both)
    sync_partition()
    return P, KK


@gluon.jit
def _send_decayed(
    targets: gl.tuple,
    place: gl.tuple,
    inputs: gl.shared_memory_descriptor,
    logs: gl.shared_memory_descriptor,
) -> None:
    """eQ, eK and fK, through the tiles that they come from."""
    Q, K = scaled_of(inputs, 0), scaled_of(inputs, 1)
    leaving = _decayed(K, _to_cut(UNTIL_END, logs))
    losses = _to_cut(SINCE_START, logs)
    sync_partition()
    logs.store(leaving)
    Q.store(_decayed(Q, losses))
    K.store(_decayed(K, losses))
    publish()
    tma_store(targets[0], place, block_of(inputs.index(0), targets[0]))
    tma_store(targets[1], place, block_of(inputs.index(1), targets[1]))
    tma_store(targets[2], place, block_of(logs, targets[2]))


@gluon.jit(do_not_specialize=["group"])
def hopper_prepare_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    queries: tma.tensor_descriptor,
    keys: tma.tensor_descriptor,
    leaving: tma.tensor_descriptor,
    inverse: tma.tensor_descriptor,
    remainder: tma.tensor_descriptor,
    pairs: tma.tensor_descriptor,
    norms: gl.tuple,
    gates: gl.tuple,
    g: gl.tuple,
    beta: gl.tuple,
    key_pairs: gl.tuple,
    decay: gl.tuple,
    sequences: gl.tuple,
    group: gl.tensor,
    K: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> None:
    BY_CHANNEL: gl.constexpr = len(g.strides) == 4
    head, key_head = gl.program_id(0), gl.program_id(0) // group
    inputs, loaded = make_tiles(q, 2), make_barriers(1, 1).index(0)
    Q, Ks = scaled_of(inputs, 0), scaled_of(inputs, 1)
    step, count = 0, piece_count(sequences, SIDE)
    for index in tl.range(gl.program_id(1), count, gl.num_programs(1), disable_licm=True):
        piece = piece_at(sequences, index, SIDE)
        if piece.start < piece.stop:
            publish()
            shared = ragged(sequences, piece, piece.start, key_head, 0)
            mbarrier.expect(loaded, 2 * q.block_type.nbytes)
            tma_load(q, shared, loaded, inputs.index(0))
            tma_load(k, shared, loaded, inputs.index(1))
            tokens = piece.start + gl.arange(0, SIDE, DOWN)
            live, where = tokens < piece.stop, (piece.row, tokens, head)
            prefetch(beta, (piece.row, gl.minimum(tokens, piece.stop - 1), head))
            rates = read(beta, where, live)
            if BY_CHANNEL:
                logs = gl.allocate_shared_memory(gl.float16, Q.shape, SWIZZLED)
                slot = slot_at(decay, sequences, piece, piece.start, piece.initial, SIDE)
                _put_logs(g, logs, piece, head, decay, slot, K)
            else:
                vectors = make_vectors(VECTORS)
                put_vectors(vectors, FROM_START, gates_of(g, beta, piece, piece.start, head))
            mbarrier.wait(loaded, step & 1)
            q_power, m = scale_tile(inputs, 0, NORMALIZE)
            k_power, n = scale_tile(inputs, 1, NORMALIZE)
            publish()
            own, leads, rate = (piece.row, tokens, key_head), head % group == 0, rates * n * n
            write_plane(norms, own, Q_POWER, q_power, live & leads)
            write_plane(norms, own, Q_FACTOR, m, live & leads)
            write_plane(norms, own, K_POWER, k_power, live & leads)
            write_plane(norms, own, K_FACTOR, n, live & leads)
            write_plane(gates, where, WRITE, rates * n, live)
            write_plane(gates, where, RATE, rate, live)

            if BY_CHANNEL:
                P, KK = _pairs_by_channel(Q, Ks, logs, step)
                if key_pairs is not None:
                    t, s = places()
                    t += opaque(piece.start)
                    write(key_pairs, (piece.row, t, head, s), KK, t < piece.stop)
                N = times_rows(KK, -rate)
            else:
                if leads:
                    tma_store(queries, shared, block_of(inputs.index(0), queries))
                    tma_store(keys, shared, block_of(inputs.index(1), keys))
                e = down(vectors, FROM_START)
                write_plane(gates, where, ERASE, rate * e, live)
                write_plane(gates, where, FROM_START, e, live)
                write_plane(gates, where, TO_END, down(vectors, TO_END), live)
                P, N = pairs_by_head(Q, Ks, vectors, 0, rate)
                sync_partition()  # the squares take the vectors' memory

            squares, place = (
                make_squares(3),
                ragged(sequences, piece, piece.start, head, 0),
            )
            A, low, high = squares.index(0), squares.index(1), squares.index(2)
            low.store(halves(invert(N, A, low, high, step)))
            high.store(P)
            publish()
            tma_store(inverse, place, block_of(A, inverse))
            tma_store(remainder, place, block_of(low, remainder))
            tma_store(pairs, place, block_of(high, pairs))
            if BY_CHANNEL:
                _send_decayed((queries, keys, leaving), place, inputs, logs)
            tma.store_wait(0)
            keep_alive(squares)
            step += 1


def describe_chunks(chunks: Chunks, keys: int) -> tuple[Any, ...]:
    """`chunks`, with descriptors for its tiles."""
    widths = (keys,) * 3 + (SIDE.value,) * 3
    tiles = (describe_ragged(x.pointer, n) for x, n in zip(chunks, widths, strict=False))
    return *tiles, chunks.norms, chunks.gates


def prepare(
    call: Rule, batch: RaggedBatch, config: Pipelined, key_pairs: Any = None
) -> tuple[Chunks, Saved] | None:
    """None if the scan prepares its own chunks."""
    if config.fused:
        return None
    (Hk, K), H = call.k.shape[2:], call.v.shape[2]
    chunks, decay = allocate_chunks(call, batch, config.chunk)
    launch(
        hopper_prepare_kernel,
        (H, batch.programs(config.chunk)),
        *(describe_ragged(x, config.keys) for x in (call.q, call.k)),
        *(*describe_chunks(chunks, config.keys), strided(call.g), strided(call.beta), key_pairs),
        *(decay, batch.sequences, H // Hk, K, call.normalize),
        num_warps=4,
        maxnreg=168,
    )
    return chunks, decay
