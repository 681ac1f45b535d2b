"""The convolution: a thread walks its channels' tokens, with the last inputs in registers."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import load, read, strided, write
from mixkern._device.arithmetic import silu
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import allocate, launch, planned
from mixkern._device.pools import clear_padding, pool_row
from mixkern.ops.conv.inputs import Convolution
from mixkern.ops.conv.kernels import configs


@triton.jit
def filter_of(
    weight: tl.tuple, bias: tl.tuple, c: tl.tensor, C: tl.tensor, W: tl.constexpr
) -> tl.tuple:
    """The W taps, then the bias."""
    taps: tl.tuple = ()
    for w in tl.static_range(W):
        taps += (read(weight, (c, w), c < C),)
    return taps + (tl.zeros_like(taps[0]) if bias is None else read(bias, (c,), c < C),)


@triton.jit
def convolve(inputs: tl.tuple, taps: tl.tuple) -> tl.tensor:
    out = taps[len(inputs)]
    for w in tl.static_range(len(inputs)):
        out += inputs[w] * taps[w]
    return out


@triton.jit
def shifted(window: tl.tuple, newest: tl.tensor) -> tl.tuple:
    out: tl.tuple = ()
    for w in tl.static_range(1, len(window)):
        out += (window[w],)
    return out + (newest,)


@triton.jit
def inputs_before(
    x: tl.tuple,
    initial: tl.tuple,
    piece: tl.tuple,
    token: tl.tensor,
    c: tl.tensor,
    C: tl.tensor,
    W: tl.constexpr,
) -> tl.tuple:
    """The W inputs before `token`, of which the oldest is out of reach and left zero."""
    window: tl.tuple = (tl.zeros(c.shape, tl.float32),)
    for w in tl.static_range(W - 1):
        t = token - (W - 1) + w
        value = read(x, (piece.row, t, c), (c < C) & (t >= piece.first))
        if initial is not None:
            given = (c < C) & (t < piece.first) & (piece.initial >= 0)
            value += read(initial, (piece.initial, t - piece.first + W - 1, c), given)
        window += (value,)
    return window


@triton.jit
def tokens_from(
    x: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    c: tl.tensor,
    C: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tuple:
    """COUNT tokens, all loaded before any store so that the loads overlap."""
    values: tl.tuple = ()
    for i in tl.static_range(COUNT):
        values += (load(x, (row, start + i, c), (c < C) & (start + i < stop)),)
    return values


@triton.jit(do_not_specialize=["span"])
def conv_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    initial: tl.tuple,
    y: tl.tuple,
    final: tl.tuple,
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
    for index in range(tl.program_id(1), piece_count(sequences, span), tl.num_programs(1)):
        piece = piece_at(sequences, index, span)
        window = inputs_before(x, initial, piece, piece.start, c, C, W)
        for start in range(piece.start, piece.stop, UNROLL):
            fresh = tokens_from(x, piece.row, start, piece.stop, c, C, UNROLL)
            for i in tl.static_range(UNROLL):
                window = shifted(window, fresh[i].to(tl.float32))
                out = convolve(window, taps)
                mask = (c < C) & (start + i < piece.stop)
                write(y, (piece.row, start + i, c), silu(out) if SILU else out, mask)
        if final is not None:
            if (piece.stop == piece.end) & (piece.final >= 0):
                last = inputs_before(x, initial, piece, piece.end, c, C, W)
                for w in tl.static_range(W - 1):
                    write(final, (piece.final, w, c), last[w + 1], c < C)


@triton.jit(do_not_specialize=["size"])
def conv_step_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    pool: tl.tuple,
    indices: tl.tuple,
    y: tl.tuple,
    size: tl.tensor,
    C: tl.tensor,
    W: tl.constexpr,
    HELD: tl.constexpr,
    SILU: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    sequence, c = tl.program_id(0), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    row, used = pool_row(indices, sequence, size)
    window: tl.tuple = ()
    for w in tl.static_range(HELD):
        window += (read(pool, (row, w, c), used & (c < C)),)
    window += (read(x, (sequence, c), c < C),)
    out = convolve(window[HELD + 1 - W :], filter_of(weight, bias, c, C, W))
    write(y, (sequence, c), tl.where(used, silu(out) if SILU else out, 0.0), c < C)
    tl.debug_barrier()  # a thread may store an entry that another one loads
    for w in tl.static_range(HELD):
        write(pool, (row, w, c), window[w + 1], used & (c < C))


@planned
def forward(call: Convolution, keep_final: bool) -> tuple[Tensor, Tensor]:
    x, (b, T, C), W = call.x, call.x.shape, call.weight.shape[1]
    batch = RaggedBatch(x, call.cu_seqlens, call.seq_idx)
    tiles = configs.choose("forward", b * T, C, gpu_of(x))
    y, final = allocate(x, *x.shape), allocate(x, batch.states if keep_final else 0, W - 1, C)
    launch(
        conv_kernel,
        (cdiv(C, tiles.channels), batch.programs(tiles.span)),
        *map(strided, (x, call.weight, call.bias, call.initial, y, final if keep_final else None)),
        *(batch.sequences, tiles.span, C, W, call.silu, tiles.channels, tiles.unroll),
        num_warps=tiles.warps,
    )
    clear_padding(y, batch)
    return y, final


@planned
def step(call: Convolution, indices: Tensor | None) -> Tensor:
    x, pool, (b, C), W = call.x, call.initial, call.x.shape, call.weight.shape[1]
    assert pool is not None
    y, tiles = allocate(x, *x.shape), configs.choose("step", b, C, gpu_of(x))
    launch(
        conv_step_kernel,
        (b, cdiv(C, tiles.channels)),
        *map(strided, (x, call.weight, call.bias, pool, indices, y)),
        *(len(pool), C, W, pool.shape[1], call.silu, tiles.channels),
        num_warps=tiles.warps,
    )
    return y
