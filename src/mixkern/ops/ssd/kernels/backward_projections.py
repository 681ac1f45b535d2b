"""The gradients of B and C. A program owns a chunk of one group, and loops over its heads."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import at, load, read, strided, write
from mixkern._device.gpu import cdiv
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import allocate, launch
from mixkern._device.slots import Saved, slot_at
from mixkern.ops.ssd.inputs import Scan
from mixkern.ops.ssd.kernels import configs
from mixkern.ops.ssd.kernels.decay import Decays, decay
from mixkern.ops.ssd.kernels.products import product
from mixkern.ops.ssd.kernels.slabs import scores, slab_at


@triton.jit(do_not_specialize=["group_slabs"])
def pairs_kernel(
    x: tl.tuple,
    dy: tl.tuple,
    B: tl.tuple,
    C: tl.tuple,
    decays: tl.tuple,
    dscores: tl.tuple,
    ends: tl.tuple,
    sequences: tl.tuple,
    group_slabs: tl.tensor,
    P: tl.constexpr,
    N: tl.constexpr,
    CHUNK: tl.constexpr,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The gradient of C·Bᵀ, and the paths inside a chunk, in the lower triangle's 1 or 3 tiles.

    A path counts from the token where it ends back to the one where it starts. So it is added
    to `ends` at the one and taken away at the other.
    """
    count: tl.constexpr = 2 * (CHUNK // SIDE) - 1
    group, tile = tl.program_id(0) // count, tl.program_id(0) % count
    for index in range(tl.program_id(1), piece_count(sequences, CHUNK), tl.num_programs(1)):
        piece = piece_at(sequences, index, CHUNK)
        if piece.start + tile // 2 * SIDE < piece.stop:
            row, stop = piece.row, piece.stop
            late = piece.start + (tile + 1) // 2 * SIDE + tl.arange(0, SIDE)
            early = piece.start + tile // 2 * SIDE + tl.arange(0, SIDE)
            t, s = late[:, None], early[None, :]
            crossing = scores(C, B, piece, group, late, early, N, COLUMNS)
            crossing = tl.where((s < t) & (t < stop), crossing, 0.0)
            summed = tl.zeros((SIDE, SIDE), tl.float32)
            first = group * group_slabs
            for slab in tl.range(first, first + group_slabs, num_stages=STAGES):
                head, p = slab_at(slab, P, ROWS)
                grads = load(dy, (row, t, head, p), (t < stop) & (p < P))
                r = early[:, None]
                xs = load(x, (row, r, head, p), (r < stop) & (p < P))
                to = tl.load(at(decays.logs, (row, head, late)))
                since = tl.load(at(decays.logs, (row, head, early)))
                delta = tl.load(at(decays.delta, (row, head, early)))
                own = (
                    product(grads, tl.trans(xs), xs.dtype)
                    * decay(to[:, None] - since[None, :])
                    * delta[None, :]
                )
                own = tl.where(s <= tl.where(t < stop, t, -1), own, 0.0)
                summed += own
                paths = own * crossing
                plane = tile % 2 * 2  # the tile off the diagonal fills one plane with both sums
                tl.store(at(ends, (plane, row, slab, late)), tl.sum(paths, 1), late < stop)
                plane = tl.maximum(plane, 1)
                tl.store(at(ends, (plane, row, slab, early)), -tl.sum(paths, 0), early < stop)
            write(dscores, (row, group, t, s - piece.start), summed, t < stop)


@triton.jit(do_not_specialize=["group_slabs"])
def projection_kernel(
    values: tl.tuple,
    own: tl.tuple,
    other: tl.tuple,
    out: tl.tuple,
    dscores: tl.tuple,
    terms: tl.tuple,
    decays: tl.tuple,
    before: tl.tuple,
    after: tl.tuple,
    sequences: tl.tuple,
    group_slabs: tl.tensor,
    P: tl.constexpr,
    N: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """dC from dy and the state `before` a chunk; without that, dB from x and the gradient `after`.

    `own` is that projection, and `terms` gets the paths through that state.
    """
    main: tl.constexpr = values.pointer.dtype.element_ty
    across: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    group, plane = tl.program_id(0) // across, tl.program_id(0) % across
    n = plane * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    for index in range(tl.program_id(1), piece_count(sequences, CHUNK), tl.num_programs(1)):
        piece = piece_at(sequences, index, CHUNK)
        if piece.start < piece.stop:
            row, tokens = piece.row, piece.start + tl.arange(0, CHUNK)
            t, live = tokens[:, None], tokens < piece.stop
            here, inside = (row, t, group, n), (t < piece.stop) & (n < N)
            if before is not None:
                entry = slot_at(before, sequences, piece, piece.start, piece.initial, CHUNK)
            exit = slot_at(after, sequences, piece, piece.stop, piece.final, CHUNK)
            projection = read(own, here, inside)
            summed = tl.zeros((CHUNK, COLUMNS), tl.float32)
            first = group * group_slabs
            for slab in tl.range(first, first + group_slabs, num_stages=STAGES):
                head, p = slab_at(slab, P, ROWS)
                value = load(values, (row, t, head, p), (t < piece.stop) & (p < P))
                part, mask = (head, tl.trans(p), n), (tl.trans(p) < P) & (n < N)
                dstate = load(after.states, (exit,) + part, mask & (exit >= 0))
                where = (row, head, tokens)
                if before is not None:
                    state = load(before.states, (entry,) + part, mask & (entry >= 0))
                    through = tl.sum(state.to(tl.float32) * dstate.to(tl.float32))
                    weights = read(decays.from_start, where, live)
                    share = product(value, state, main)
                    # The paths through the whole chunk count for every token, as the last one's do.
                    paths = tl.sum(share * projection, 1)
                    paths += tl.where(tokens == piece.stop - 1, through, 0.0)
                else:
                    weights = read(decays.delta, where, live) * read(decays.to_end, where, live)
                    share = product(value, dstate, main)
                    paths = tl.sum(share * projection, 1)
                summed += share * weights[:, None]
                tl.store(at(terms, (plane, row, slab, tokens)), paths * weights, live)
            s = tokens[None, :]
            late, early = (s, t) if before is None else (t, s)
            mask = (early <= late) & (late < piece.stop)
            pairs = load(dscores, (row, group, late, early - piece.start), mask)
            summed = product(pairs, load(other, here, inside), main, summed)
            write(out, here, summed, inside)


def backward(
    call: Scan,
    dy: Tensor,
    decays: Decays,
    saved: tuple[Saved, Saved],
    terms: tuple[Tensor, Tensor],
    batch: RaggedBatch,
    plan: configs.Backward,
) -> tuple[Tensor, Tensor]:
    """dB and dC. Fills the planes of `terms`: the paths that end at a token, and that leave it."""
    (H, P), (b, T, G, N), tiles = dy.shape[2:], call.B.shape, plan.projections
    (before, after), (ends, leaves), chunk = saved, terms, tiles.tokens
    x, grads, B, C = map(strided, (call.x, dy, call.B, call.C))
    dscores = strided(allocate(dy, b, G, T, chunk, dtype=after.states.pointer.dtype))
    sizes, programs = (batch.sequences, H // G * cdiv(P, tiles.rows), P, N), batch.programs(chunk)
    launch(
        pairs_kernel,
        (G * (2 * chunk // plan.pairs.tokens - 1), programs),
        *(
            x,
            grads,
            B,
            C,
            decays,
            dscores,
            strided(ends[len(leaves) :]),
            *sizes,
            chunk,
            *plan.pairs.sizes,
        ),
        num_warps=plan.pairs.warps,
    )
    dB, dC = allocate(call.B, b, T, G, N), allocate(call.C, b, T, G, N)
    for tensors, paths, state in (
        ((x, B, C, strided(dB)), leaves, None),
        ((grads, C, B, strided(dC)), ends, before),
    ):
        launch(
            projection_kernel,
            (G * len(leaves), programs),
            *(*tensors, dscores, strided(paths), decays, state, after, *sizes, *tiles.sizes),
            num_warps=tiles.warps,
        )
    return dB, dC
