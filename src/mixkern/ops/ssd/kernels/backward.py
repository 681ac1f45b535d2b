"""The scan's backward pass. No kernel uses atomics, so it repeats bit for bit.

With the states and their gradients saved between chunks, every chunk stands alone.

Token r's decay scales each path from an input before r to an output at or after it, so its
gradient is the sum over those paths. The kernels write, for each token, the sums of the paths
that end at it (`ends`) and that leave the chunk from it (`leaves`), and `rates_kernel` takes
their running sums. The shorter formula y·dy − x·dx cancels, and is too coarse in 16 bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._core.autograd import Gradients
from mixkern._device.addressing import at, read, strided, write
from mixkern._device.arithmetic import LOG2E
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.partials import add_up, partials_for
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import allocate_like, launch, planned, rehearsed
from mixkern._device.pools import clear_padding
from mixkern.ops.ssd.inputs import Scan
from mixkern.ops.ssd.kernels import (
    backward_inputs,
    backward_projections,
    backward_skips,
    configs,
    states,
)
from mixkern.ops.ssd.kernels.decay import (
    FORGOTTEN,
    HEADS,
    head_major,
    rates_of,
    step_size,
    tabulate,
)


@triton.jit
def _summed(
    terms: tl.tuple,
    index: tl.tuple,
    mask: tl.tensor,
    FIRST: tl.constexpr,
    STOP: tl.constexpr,
    SLABS: tl.constexpr,
) -> tl.tensor:
    row, heads, tokens = index
    out = tl.zeros((heads.shape[0], tokens.shape[1]), tl.float32)
    for plane in tl.static_range(FIRST, STOP):
        for slab in range(SLABS):
            out += read(terms, (plane, row, heads * SLABS + slab, tokens), mask)
    return out


@triton.jit(do_not_specialize=["H"])
def rates_kernel(
    rates: tl.tuple,
    direct: tl.tuple,
    ends: tl.tuple,
    leaves: tl.tuple,
    ddt: tl.tuple,
    sums: tl.tensor,
    sequences: tl.tuple,
    H: tl.tensor,
    DIRECT: tl.constexpr,
    ENDS: tl.constexpr,
    LEAVES: tl.constexpr,
    SLABS: tl.constexpr,
    CHUNK: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """The gradient of dt, and this program's share of those of A, the bias and a D of (H,)."""
    own = tl.program_id(0) * HEADS + tl.arange(0, HEADS)
    heads = tl.minimum(own, H - 1)[:, None]
    A = tl.load(at(rates.A, (heads,))).to(tl.float32)
    dA = tl.zeros((HEADS,), tl.float32)
    dbias, dD = dA, dA
    for index in range(tl.program_id(1), piece_count(sequences, CHUNK), tl.num_programs(1)):
        piece = piece_at(sequences, index, CHUNK)
        tokens = piece.start + tl.arange(0, CHUNK)[None, :]
        live, where = tokens < piece.stop, (piece.row, heads, tokens)
        before, after_first = (piece.row, heads, tokens - 1), live & (tokens > piece.start)
        dlog = tl.cumsum(_summed(ends, where, live, 0, ENDS, SLABS), 1, reverse=True)
        dlog += tl.cumsum(_summed(leaves, before, after_first, 0, LEAVES, SLABS), 1)
        delta, slope = step_size(rates, read(rates.dt, (piece.row, tokens, heads), live), heads)
        # No path crosses a token that forgets everything: what is left there is rounding.
        dlog = tl.where(delta * (A * LOG2E) < FORGOTTEN, 0.0, dlog)
        gradient = tl.where(
            live, (_summed(direct, where, live, 0, 1, SLABS) + dlog * A) * slope, 0.0
        )
        write(ddt, (piece.row, tokens, heads), gradient, live)
        dA += tl.sum(tl.where(live, dlog * delta, 0.0), 1)
        dbias += tl.sum(gradient, 1)
        dD += tl.sum(_summed(direct, where, live, 1, DIRECT, SLABS), 1)
    sums += tl.program_id(1).to(tl.int64) * 3 * H + own
    tl.store(sums, dA, own < H)
    tl.store(sums + H, dbias, own < H)
    tl.store(sums + 2 * H, dD, own < H)


@planned
@rehearsed
def backward(call: Scan, dy: Tensor, dfinal: Tensor | None) -> Gradients:
    x, (b, T, H, P), N = call.x, call.x.shape, call.B.shape[3]
    batch = RaggedBatch(x, call.cu_seqlens, call.seq_idx)
    problem = configs.Problem(b, T, H, P, N, x.dtype, call.z is not None)
    tiles = configs.choose("backward", problem, gpu_of(x))
    dy, dz = (dy, None) if call.z is None else backward_skips.through_gate(call, dy, batch)
    chunk, slabs = tiles.states.tokens, cdiv(P, tiles.inputs.rows)
    decays = tabulate(call, batch, chunk)
    before, after, dinitial = states.save(call, dy, dfinal, decays, batch, tiles.states)

    # Everything is linear in a slab of a head's P channels, so each slab writes its own terms.
    across, paired = cdiv(N, tiles.projections.columns), 1 + chunk // tiles.pairs.tokens
    planes = [2 if call.D is not None and call.D.ndim == 1 else 1, across, across + paired]
    direct, leaves, ends = head_major(x, sum(planes), b, H * slabs).split(planes)
    dB, dC = backward_projections.backward(
        call, dy, decays, (before, after), (ends, leaves), batch, tiles
    )
    del before  # dx takes its memory
    dx = backward_inputs.backward(call, dy, decays, after, direct, batch, tiles.inputs)

    ddt, programs = allocate_like(call.dt), batch.programs(chunk)
    sums = partials_for(x, programs, 3, H)
    launch(
        rates_kernel,
        (cdiv(H, HEADS), programs),
        rates_of(call),
        *map(strided, (direct, ends, leaves, ddt)),
        *(sums, batch.sequences, H, len(direct), len(ends), len(leaves), slabs, chunk, HEADS),
    )
    for gradient in (dx, ddt, dB, dC):
        clear_padding(gradient, batch)
    dA, dbias, dD = map(allocate_like, (call.A, call.dt_bias, call.D))
    add_up(sums, (dA, dbias, dD if len(direct) == 2 else None))
    if dD is not None and dD.ndim == 2:
        backward_skips.channel_gradient(x, dy, dD, batch)
    return dx, ddt, dA, dB, dC, dD, dz, dbias, dinitial
