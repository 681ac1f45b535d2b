"""The convolution's backward pass: the same walk, with each dx written W − 1 tokens late."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._core.autograd import Gradients
from mixkern._device.addressing import read, strided, write
from mixkern._device.arithmetic import silu_slope
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.partials import add_up, partials_for
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import allocate_like, launch, planned
from mixkern._device.pools import clear_padding
from mixkern.ops.conv.inputs import Convolution
from mixkern.ops.conv.kernels import configs
from mixkern.ops.conv.kernels.forward import (
    convolve,
    filter_of,
    inputs_before,
    shifted,
    tokens_from,
)

MAX_PARTIALS = 256  # of the filter's gradient


@triton.jit(do_not_specialize=["span"])
def conv_backward_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    initial: tl.tuple,
    dy: tl.tuple,
    dfinal: tl.tuple,
    dx: tl.tuple,
    dinitial: tl.tuple,
    partials: tl.tuple,
    sequences: tl.tuple,
    span: tl.tensor,
    C: tl.tensor,
    W: tl.constexpr,
    SILU: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    c = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    taps = filter_of(weight, bias, c, C, W)
    zero = tl.zeros((CHANNELS,), tl.float32)
    dtaps = (zero,) * (W + 1)
    for index in range(tl.program_id(1), piece_count(sequences, span), tl.num_programs(1)):
        piece = piece_at(sequences, index, span)
        window, grads = inputs_before(x, initial, piece, piece.start, c, C, W), (zero,) * W
        reach = tl.minimum(piece.stop + W - 1, piece.end)
        for start in range(piece.start, piece.stop + W - 1, UNROLL):
            fresh = tokens_from(x, piece.row, start, reach, c, C, UNROLL)
            arriving = tokens_from(dy, piece.row, start, reach, c, C, UNROLL)
            for i in tl.static_range(UNROLL):
                window, grad = shifted(window, fresh[i].to(tl.float32)), arriving[i].to(tl.float32)
                if SILU:
                    grad *= silu_slope(convolve(window, taps))
                grads, own = shifted(grads, grad), tl.where(start + i < piece.stop, grad, 0.0)
                summed: tl.tuple = ()
                out = zero
                for w in tl.static_range(W):
                    summed += (dtaps[w] + own * window[w],)
                    out += grads[w] * taps[W - 1 - w]
                dtaps = summed + (dtaps[W] + own,)

                t = start + i - (W - 1)
                mine = (c < C) & (t < piece.stop)
                if dfinal is not None:
                    kept = t - piece.end + W - 1
                    given = mine & (kept >= 0) & (piece.final >= 0)
                    out += read(dfinal, (piece.final, kept, c), given)
                write(dx, (piece.row, t, c), out, mine & (t >= piece.start))
                if dinitial is not None:
                    opens = (piece.start == piece.first) & (piece.initial >= 0)
                    where = (piece.initial, t - piece.first + W - 1, c)
                    write(dinitial, where, out, mine & opens & (t < piece.first))
    for w in tl.static_range(W + 1):
        write(partials, (tl.program_id(1), w, c), dtaps[w], c < C)


@planned
def backward(call: Convolution, dy: Tensor, dfinal: Tensor | None) -> Gradients:
    x, initial, (b, T, C), W = call.x, call.initial, call.x.shape, call.weight.shape[1]
    batch = RaggedBatch(x, call.cu_seqlens, call.seq_idx)
    tiles = configs.choose("backward", b * T, C, gpu_of(x))
    programs = min(batch.programs(tiles.span), MAX_PARTIALS)
    dx, dweight, dbias, dinitial = map(allocate_like, (x, call.weight, call.bias, initial))
    partials = partials_for(x, programs, W + 1, C)
    launch(
        conv_backward_kernel,
        (cdiv(C, tiles.channels), programs),
        *map(strided, (x, call.weight, call.bias, initial, dy, dfinal, dx, dinitial, partials)),
        *(batch.sequences, tiles.span, C, W, call.silu, tiles.channels, tiles.unroll),
        num_warps=tiles.warps,
    )
    clear_padding(dx, batch)
    add_up(partials, (*dweight.unbind(1), dbias))
    return dx, dweight, dbias, dinitial
