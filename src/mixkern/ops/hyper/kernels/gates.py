"""From a token's sums to pre, post and comb, and back. A tile is (tokens, SIDE, SIDE)."""

import triton
import triton.language as tl

from mixkern._device.addressing import read, write
from mixkern._device.arithmetic import sigmoid
from mixkern._device.rows import unravel
from mixkern.ops.hyper.inputs import MAX_STREAMS

SIDE = tl.constexpr(MAX_STREAMS)


@triton.jit
def _tile(ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tokens, and comb's rows and columns."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    return rows, tl.arange(0, SIDE)[None, :, None], tl.arange(0, SIDE)[None, None, :]


@triton.jit
def _factor(
    sums: tl.tuple,
    rows: tl.tensor,
    real: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    M: tl.constexpr,
) -> tl.tensor:
    """1 over the root mean square."""
    return tl.rsqrt(tl.where(real, read(sums, (rows, M), real) / width + eps, 1.0))  # eps may be 0


@triton.jit
def _logits(
    sums: tl.tuple, base: tl.tuple, scale: tl.tuple, factor: tl.tensor,
    rows: tl.tensor, slots: tl.tensor, real: tl.tensor, used: tl.tensor, PART: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One part's logits, with the projection and the scale that they come from."""
    projected = read(sums, (rows, slots), real & used) * factor
    gain = tl.load(scale.pointer + tl.cast(PART, tl.int64) * scale.strides[0]).to(tl.float32)
    return projected * gain + read(base, (slots,), used), projected, gain


@triton.jit
def _softmax(logits: tl.tensor, j: tl.tensor, k: tl.tensor, N: tl.constexpr) -> tl.tensor:
    logits = tl.where(k < N, logits, -float("inf"))
    powers = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    return tl.where(j < N, powers / tl.sum(powers, 2, keep_dims=True), 0.0)


@triton.jit
def _balanced(x: tl.tensor, eps: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return x / (tl.sum(x, AXIS, keep_dims=True) + eps)


@triton.jit
def _through_balanced(
    grad: tl.tensor, x: tl.tensor, eps: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    divisor = tl.sum(x, AXIS, keep_dims=True) + eps
    return (grad - tl.sum(grad * (x / divisor), AXIS, keep_dims=True)) / divisor


@triton.jit
def _sinkhorn(x: tl.tensor, eps: tl.tensor, iterations: tl.tensor) -> tl.tensor:
    x = _balanced(x, eps, 1)
    for _ in range(1, iterations):
        x = _balanced(_balanced(x, eps, 2), eps, 1)
    return x


@triton.jit(do_not_specialize=["count", "width", "iterations"])
def gates_kernel(
    post: tl.tuple,
    comb: tl.tuple,
    pre: tl.tuple,
    sums: tl.tuple,
    base: tl.tuple,
    scale: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    width: tl.tensor,
    iterations: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    N: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, j, k = _tile(ROWS)
    token = unravel(rows, count, sizes)
    real, inside = rows < count, (j < N) & (k < N)
    factor = _factor(sums, rows, real, width, norm_eps, N * (N + 2))
    pres = _logits(sums, base, scale, factor, rows, k, real, k < N, 0)[0]
    posts = _logits(sums, base, scale, factor, rows, N + k, real, k < N, 1)[0]
    combs = _logits(sums, base, scale, factor, rows, (2 + j) * N + k, real, inside, 2)[0]
    write(pre, (rows, k), sigmoid(pres) + eps, real & (k < N))
    write(post, token + (k,), 2 * sigmoid(posts), real & (k < N))
    start = tl.where(inside, _softmax(combs, j, k, N) + eps, 0.0)
    guard = tl.where(inside, eps, 1.0)  # the padding is 0, and eps may be too
    write(comb, token + (j, k), _sinkhorn(start, guard, iterations), real & inside)


@triton.jit
def _through_logits(
    dsums: tl.tuple, dbases: tl.tuple, dscales: tl.tuple,
    dlogits: tl.tensor, projected: tl.tensor, gain: tl.tensor, factor: tl.tensor,
    rows: tl.tensor, slots: tl.tensor, real: tl.tensor, used: tl.tensor, PART: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Write one part's gradients. Returns each token's sum of the projection times its gradient."""
    dlogits = tl.where(real & used, dlogits, 0.0)
    write(dsums, (rows, slots), dlogits * gain * factor, real & used)
    write(dbases, (tl.program_id(0), 0, slots), tl.sum(dlogits, 0, keep_dims=True), used)
    along = tl.sum(tl.sum(dlogits * projected, 2, keep_dims=True), 1, keep_dims=True)
    tl.store(dscales.pointer + tl.program_id(0) * dscales.strides[0] + PART, tl.sum(along))
    return along * gain


@triton.jit(do_not_specialize=["count", "width", "iterations"])
def gates_backward_kernel(
    dpost: tl.tuple,
    dcomb: tl.tuple,
    dpre: tl.tuple,
    pre: tl.tuple,
    dsums: tl.tuple,
    dbases: tl.tuple,
    dscales: tl.tuple,
    sums: tl.tuple,
    base: tl.tuple,
    scale: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    width: tl.tensor,
    iterations: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    N: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """It writes pre again, for the projection's backward pass."""
    rows, j, k = _tile(ROWS)
    token = unravel(rows, count, sizes)
    real, inside = rows < count, (j < N) & (k < N)
    factor = _factor(sums, rows, real, width, norm_eps, N * (N + 2))
    slots = (2 + j) * N + k

    logits, projected, gain = _logits(sums, base, scale, factor, rows, slots, real, inside, 2)
    shares = _softmax(logits, j, k, N)
    start, guard = tl.where(inside, shares + eps, 0.0), tl.where(inside, eps, 1.0)
    grad = read(dcomb, token + (j, k), real & inside)
    # Registers cannot be indexed in a loop, so each step's input is computed from the start.
    for undone in range(1, iterations):
        x = _sinkhorn(start, guard, iterations - undone)
        grad = _through_balanced(grad, _balanced(x, guard, 2), guard, 1)
        grad = _through_balanced(grad, x, guard, 2)
    grad = _through_balanced(grad, start, guard, 1)
    grad = shares * (grad - tl.sum(grad * shares, 2, keep_dims=True))
    along = _through_logits(
        dsums, dbases, dscales, grad, projected, gain, factor, rows, slots, real, inside, 2
    )

    logits, projected, gain = _logits(sums, base, scale, factor, rows, N + k, real, k < N, 1)
    gate = sigmoid(logits)
    grad = 2 * read(dpost, token + (k,), real & (k < N)) * gate * (1.0 - gate)
    along += _through_logits(
        dsums, dbases, dscales, grad, projected, gain, factor, rows, N + k, real, k < N, 1
    )

    logits, projected, gain = _logits(sums, base, scale, factor, rows, k, real, k < N, 0)
    gate = sigmoid(logits)
    grad = read(dpre, (rows, k), real & (k < N)) * gate * (1.0 - gate)
    along += _through_logits(
        dsums, dbases, dscales, grad, projected, gain, factor, rows, k, real, k < N, 0
    )
    write(pre, (rows, k), gate + eps, real & (k < N))
    write(dsums, (rows, N * (N + 2)), -0.5 * along * factor * factor / width, real)
