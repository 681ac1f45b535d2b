"""The gradient of x. A program owns a chunk of some heads of one group."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import at, load, read, strided, write
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import allocate, launch
from mixkern._device.slots import Saved, slot_at
from mixkern._versions.triton import INTERPRETED
from mixkern.ops.ssd.inputs import Scan
from mixkern.ops.ssd.kernels import configs
from mixkern.ops.ssd.kernels.decay import Decays
from mixkern.ops.ssd.kernels.products import product
from mixkern.ops.ssd.kernels.slabs import scores, slab_at


@triton.jit
def at_most(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    """The limit for NaN too, which the GPU's minimum gives and the interpreter's does not."""
    return tl.where(x < limit, x, limit) if INTERPRETED else tl.minimum(x, limit)


@triton.jit(do_not_specialize=["group_slabs", "share"])
def inputs_kernel(
    x: tl.tuple,
    dy: tl.tuple,
    B: tl.tuple,
    C: tl.tuple,
    dx: tl.tuple,
    direct: tl.tuple,
    D: tl.tuple,
    decays: tl.tuple,
    after: tl.tuple,
    sequences: tl.tuple,
    group_slabs: tl.tensor,
    share: tl.tensor,
    P: tl.constexpr,
    N: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`direct` gets each token's gradients of δ as x's factor, and of a D of shape (H,)."""
    main: tl.constexpr = x.pointer.dtype.element_ty
    shares = tl.cdiv(group_slabs, share)
    group = tl.program_id(0) // shares
    first = group * group_slabs + tl.program_id(0) % shares * share
    last = tl.minimum(first + share, (group + 1) * group_slabs)
    columns = tl.arange(0, COLUMNS)[None, :]
    for index in range(tl.program_id(1), piece_count(sequences, CHUNK), tl.num_programs(1)):
        piece = piece_at(sequences, index, CHUNK)
        if piece.start < piece.stop:
            row, stop, tokens = piece.row, piece.stop, piece.start + tl.arange(0, CHUNK)
            s, t, live = tokens[:, None], tokens[None, :], tokens < stop
            slot = slot_at(after, sequences, piece, stop, piece.final, CHUNK)
            pairs = scores(B, C, piece, group, tokens, tokens, N, COLUMNS)
            pairs = tl.where((s <= t) & (t < stop), pairs, 0.0)
            if N <= COLUMNS:
                Bs = load(B, (row, s, group, columns), (s < stop) & (columns < N))
            for slab in tl.range(first, last, num_stages=STAGES):
                head, p = slab_at(slab, P, ROWS)
                here, mask, where = (row, s, head, p), (s < stop) & (p < P), (row, head, tokens)
                du = tl.zeros((CHUNK, ROWS), tl.float32)
                for block in range(0, N, COLUMNS):
                    n, down = block + columns, tl.trans(p)
                    if N > COLUMNS:
                        Bs = load(B, (row, s, group, n), (s < stop) & (n < N))
                    kept = (slot >= 0) & (down < P) & (n < N)
                    dstate = load(after.states, (slot, head, down, n), kept)
                    du = product(Bs, tl.trans(dstate), main, du)
                # Where `pairs` is 0 the logs may be anything, and the decay need only be finite.
                logs = tl.load(at(decays.logs, where))
                between = (logs[None, :] - logs[:, None]).to(tl.float32)
                weights = pairs * tl.exp2(at_most(between, 127.0))
                grads = load(dy, here, mask)
                du = product(weights, grads, main, du * read(decays.to_end, where, live)[:, None])
                xs = read(x, here, mask)
                tl.store(at(direct, (0, row, slab, tokens)), tl.sum(du * xs, 1), live)
                out = du * read(decays.delta, where, live)[:, None]
                if D is not None:
                    if len(D.strides) == 1:
                        out += tl.load(at(D, (head,))).to(tl.float32) * grads.to(tl.float32)
                        skipped = tl.sum(xs * grads.to(tl.float32), 1)
                        tl.store(at(direct, (1, row, slab, tokens)), skipped, live)
                    else:
                        out += read(D, (head, p), p < P) * grads.to(tl.float32)
                write(dx, here, out, mask)


def backward(
    call: Scan,
    dy: Tensor,
    decays: Decays,
    after: Saved,
    direct: Tensor,
    batch: RaggedBatch,
    tiles: configs.Tiles,
) -> Tensor:
    x, (H, P), (G, N) = call.x, dy.shape[2:], call.B.shape[2:]
    slabs, programs = H // G * cdiv(P, tiles.rows), batch.programs(tiles.tokens)
    share = configs.heads_a_program(slabs, G * programs, gpu_of(x))
    dx = allocate(x, *x.shape)
    launch(
        inputs_kernel,
        (G * cdiv(slabs, share), programs),
        *map(strided, (x, dy, call.B, call.C, dx, direct, call.D)),
        *(decays, after, batch.sequences, slabs, share, P, N, *tiles.sizes),
        num_warps=tiles.warps,
    )
    return dx
