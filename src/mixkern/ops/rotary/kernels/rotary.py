"""The rotation of q and k, with their heads' norms, in one pass each way.

A head is held as two tiles, of its pairs' first and second channels. The channels that do not
turn are paired up too, so that a norm finds the whole head in tiles of one shape.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mixkern._core.autograd import Gradients
from mixkern._device.addressing import read, strided, write
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.partials import add_up, partials_for
from mixkern._device.plans import allocate_like, launch, planned
from mixkern._device.rows import Rows, join_axes, unravel
from mixkern.ops.rotary.inputs import Rotary
from mixkern.ops.rotary.kernels import configs


class Head(NamedTuple):
    size: int
    turning: int  # pairs
    pairs: int  # in a tile
    interleaved: bool


@triton.jit
def _channels(HEAD: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Unless interleaved: each pair's first channel and whether it exists, then its second."""
    pair = tl.arange(0, HEAD.pairs)[None, None, :]
    MIDDLE: tl.constexpr = (HEAD.size + 1) // 2
    first, second = pair, pair + HEAD.turning
    if 2 * HEAD.turning < HEAD.size:
        first += tl.where(pair < HEAD.turning, 0, HEAD.turning)
        second += tl.where(pair < HEAD.turning, 0, MIDDLE - HEAD.turning)
    return first, pair < MIDDLE, second, pair < HEAD.size // 2


@triton.jit
def _read_pairs(
    x: tl.tuple, index: tl.tuple, live: tl.tensor, HEAD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if HEAD.interleaved:
        channels = tl.arange(0, 2 * HEAD.pairs)[None, None, :]
        both = read(x, index + (channels,), live & (channels < HEAD.size))
        return tl.split(tl.reshape(both, (both.shape[0], both.shape[1], HEAD.pairs, 2)))
    else:
        first, has_first, second, has_second = _channels(HEAD)
        a = read(x, index + (first,), live & has_first)
        return a, read(x, index + (second,), live & has_second)


@triton.jit
def _write_pairs(
    x: tl.tuple, index: tl.tuple, a: tl.tensor, b: tl.tensor, live: tl.tensor, HEAD: tl.constexpr
) -> None:
    if HEAD.interleaved:
        channels = tl.arange(0, 2 * HEAD.pairs)[None, None, :]
        write(x, index + (channels,), tl.interleave(a, b), live & (channels < HEAD.size))
    else:
        first, has_first, second, has_second = _channels(HEAD)
        write(x, index + (first,), a, live & has_first)
        write(x, index + (second,), b, live & has_second)


@triton.jit
def _locate(
    tile: tl.tensor, count: tl.tensor, sizes: tl.tuple, TILE: tl.constexpr
) -> tuple[tl.tuple, tl.tuple, tl.tensor]:
    """A tile's index into the angles and into the heads, and which of its tokens exist."""
    tokens = (tile // TILE.across).to(tl.int64) * TILE.tokens
    tokens += tl.arange(0, TILE.tokens)[:, None, None]
    heads = tile % TILE.across * TILE.heads + tl.arange(0, TILE.heads)[None, :, None]
    index = unravel(tokens, count, sizes)
    return index, index + (heads,), tokens < count


@triton.jit
def _angles(
    cos: tl.tuple, sin: tl.tuple, index: tl.tuple, live: tl.tensor, HEAD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    pair = tl.arange(0, HEAD.pairs)[None, None, :]
    where, mask = index + (pair,), live & (pair < HEAD.turning)
    return read(cos, where, mask), read(sin, where, mask)


@triton.jit
def _turned(
    a: tl.tensor, b: tl.tensor, cos: tl.tensor, sin: tl.tensor, HEAD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first, second = a * cos - b * sin, b * cos + a * sin
    if 2 * HEAD.turning < HEAD.size:
        turns = tl.arange(0, HEAD.pairs)[None, None, :] < HEAD.turning
        first, second = tl.where(turns, first, a), tl.where(turns, second, b)
    return first, second


@triton.jit
def _gains(weight: tl.tuple, offset: tl.tensor, HEAD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    a, b = _read_pairs(weight, (), tl.full((1, 1, 1), 1, tl.int1), HEAD)
    return a + offset, b + offset


@triton.jit
def _mean(x: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    return tl.sum(x, 2, keep_dims=True) * (1.0 / HEAD.size)


@triton.jit
def _rotate_tile(
    tile: tl.tensor,
    x: tl.tuple,
    y: tl.tuple,
    weight: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    eps: tl.tensor,
    offset: tl.tensor,
    direction: tl.tensor,
    HEAD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tokens, heads, live = _locate(tile, count, sizes, TILE)
    a, b = _read_pairs(x, heads, live, HEAD)
    cosines, sines = _angles(cos, sin, tokens, live, HEAD)
    if weight is not None:
        gain_a, gain_b = _gains(weight, offset, HEAD)
        scale = tl.rsqrt(_mean(a * a + b * b, HEAD) + eps)
        a, b = a * scale * gain_a, b * scale * gain_b
    a, b = _turned(a, b, cosines, sines * direction, HEAD)
    _write_pairs(y, heads, a, b, live, HEAD)


@triton.jit(do_not_specialize=["count"])
def rotary_kernel(
    cos: tl.tuple,
    sin: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    q_out: tl.tuple,
    k_out: tl.tuple,
    q_weight: tl.tuple,
    k_weight: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    eps: tl.tensor,
    offset: tl.tensor,
    direction: tl.tensor,
    HEAD: tl.constexpr,
    Q: tl.constexpr,
    K: tl.constexpr,
) -> None:
    tile, q_tiles = tl.program_id(0), tl.cdiv(count, Q.tokens) * Q.across
    if tile < q_tiles:
        _rotate_tile(
            tile, q, q_out, q_weight, cos, sin, count, sizes, eps, offset, direction, HEAD, Q
        )
    else:
        own = tile - q_tiles
        _rotate_tile(
            own, k, k_out, k_weight, cos, sin, count, sizes, eps, offset, direction, HEAD, K
        )


@triton.jit
def _backward_tiles(
    dy: tl.tuple,
    dx: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    partials: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    eps: tl.tensor,
    offset: tl.tensor,
    HEAD: tl.constexpr,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """This program's share of q's tiles, or of k's."""
    if weight is not None:
        gain_a, gain_b = _gains(weight, offset, HEAD)
    TOKENS: tl.constexpr = TILE.tokens
    HEADS: tl.constexpr = TILE.heads
    PAIRS: tl.constexpr = HEAD.pairs
    sum_a = tl.zeros((TOKENS, HEADS, PAIRS), tl.float32)
    sum_b = tl.zeros_like(sum_a)
    tiles = tl.cdiv(count, TILE.tokens) * TILE.across
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        tokens, heads, live = _locate(tl.cast(tile, count.dtype), count, sizes, TILE)
        da, db = _read_pairs(dy, heads, live, HEAD)
        cosines, sines = _angles(cos, sin, tokens, live, HEAD)
        da, db = _turned(da, db, cosines, -sines, HEAD)
        if weight is not None:
            a, b = _read_pairs(x, heads, live, HEAD)
            scale = tl.where(live, tl.rsqrt(_mean(a * a + b * b, HEAD) + eps), 0.0)  # eps may be 0
            a, b = a * scale, b * scale
            if partials is not None:
                sum_a, sum_b = sum_a + da * a, sum_b + db * b
            da, db = da * gain_a, db * gain_b
            along = _mean(da * a + db * b, HEAD)
            da, db = (da - a * along) * scale, (db - b * along) * scale
        _write_pairs(dx, heads, da, db, live, HEAD)
    if partials is not None:
        da = tl.sum(tl.sum(sum_a, 1, keep_dims=True), 0, keep_dims=True)
        db = tl.sum(tl.sum(sum_b, 1, keep_dims=True), 0, keep_dims=True)
        _write_pairs(partials, (tl.program_id(0),), da, db, tl.full((1, 1, 1), 1, tl.int1), HEAD)


@triton.jit(do_not_specialize=["count"])
def norms_backward_kernel(
    cos: tl.tuple,
    sin: tl.tuple,
    dq_out: tl.tuple,
    dk_out: tl.tuple,
    dq: tl.tuple,
    dk: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    q_weight: tl.tuple,
    k_weight: tl.tuple,
    q_partials: tl.tuple,
    k_partials: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    eps: tl.tensor,
    offset: tl.tensor,
    HEAD: tl.constexpr,
    Q: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    _backward_tiles(
        dq_out, dq, q, q_weight, q_partials, cos, sin, count, sizes, eps, offset, HEAD, Q, STAGES
    )
    _backward_tiles(
        dk_out, dk, k, k_weight, k_partials, cos, sin, count, sizes, eps, offset, HEAD, K, STAGES
    )


@planned
def forward(call: Rotary) -> tuple[Tensor, Tensor]:
    return _rotate(call, 1.0)


@planned
def backward(
    call: Rotary, q: Tensor | None, k: Tensor | None, q_learns: bool, k_learns: bool
) -> Gradients:
    if q is None and k is None:
        return *_rotate(call, -1.0), None, None
    dq, dk = allocate_like(call.q), allocate_like(call.k)
    tokens, head, tiles = _lay_out(call, dq, dk, q, k)
    programs = min(tiles.programs, cdiv(tokens.total, tiles.q.tokens) * tiles.q.across)
    dweights = [
        allocate_like(call.q_weight if q_learns else None),
        allocate_like(call.k_weight if k_learns else None),
    ]
    partials = partials_for(dq, programs, 2, head.size)
    launch(
        norms_backward_kernel,
        (programs,),
        *(*tokens.tensors, strided(call.q_weight), strided(call.k_weight)),
        *(None if x is None else strided(partials[:, i]) for i, x in enumerate(dweights)),
        *(tokens.total, tokens.sizes, call.turn.eps, call.turn.offset),
        *(head, tiles.q, tiles.k, tiles.stages),
        num_warps=tiles.warps,
    )
    if q_learns or k_learns:
        add_up(partials, dweights)
    return dq, dk, *dweights


def _rotate(call: Rotary, direction: float) -> tuple[Tensor, Tensor]:
    outs = allocate_like(call.q), allocate_like(call.k)
    tokens, head, tiles = _lay_out(call, *outs)
    launch(
        rotary_kernel,
        (sum(cdiv(tokens.total, tile.tokens) * tile.across for tile in (tiles.q, tiles.k)),),
        *(*tokens.tensors, strided(call.q_weight), strided(call.k_weight)),
        *(tokens.total, tokens.sizes, call.turn.eps, call.turn.offset, direction),
        *(head, tiles.q, tiles.k),
        num_warps=tiles.warps,
    )
    return outs


def _lay_out(call: Rotary, *others: Tensor | None) -> tuple[Rows, Head, configs.Tiles]:
    """The rows are tokens, of cos, sin, q, k and the others."""
    (*shape, H, D), (cos, sin, interleaved, _, _) = call.q.shape, call.turn
    heads = call.q, call.k, *others
    strides = [_broadcast(cos, len(shape)), _broadcast(sin, len(shape))]
    tokens = join_axes(
        shape, (cos, sin, *heads), [*strides, *(None if x is None else x.stride() for x in heads)]
    )
    tiles = configs.choose(H, call.k.shape[-2], D, gpu_of(call.q))
    return tokens, Head(D, cos.shape[-1], tiles.pairs, interleaved), tiles


def _broadcast(angles: Tensor, rank: int) -> tuple[int, ...]:
    """Its strides, when it is expanded to `rank` axes of tokens."""
    own = angles.stride()[-2:] if angles.shape[0] == 1 else angles.stride()
    return (0,) * (rank + 1 - len(own)) + own
