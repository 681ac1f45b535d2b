"""Weighted sums of a token's streams, and their backward passes. Each stream is its own tile."""

import triton
import triton.language as tl

from mixkern._device.addressing import read, write
from mixkern._device.rows import unravel


@triton.jit
def _tile(D: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    across = tl.cdiv(D, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows, (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _then(index: tl.tuple, n: tl.constexpr) -> tl.tuple:
    return index + (tl.cast(n, tl.int64),)  # Triton 3.6 cannot join a constant to a tuple


@triton.jit
def _streams(
    x: tl.tuple, token: tl.tuple, column: tl.tensor, mask: tl.tensor, N: tl.constexpr
) -> tl.tuple:
    """x[token, n, column] for each n."""
    found: tl.tuple = ()
    for n in tl.static_range(N):
        found += (read(x, _then(token, n) + (column,), mask),)
    return found


@triton.jit
def _weights(x: tl.tuple, index: tl.tuple, mask: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """x[index, n] for each n, as columns. Read as a column, each would be loaded many times."""
    found: tl.tuple = ()
    for n in tl.static_range(N):
        found += (read(x, _then(index, n), mask)[:, None],)
    return found


@triton.jit
def _matrix(
    comb: tl.tuple, post: tl.tuple, index: tl.tuple, mask: tl.tensor, N: tl.constexpr
) -> tl.tuple:
    """comb's rows, and then post."""
    found: tl.tuple = ()
    for j in tl.static_range(N):
        found += (_weights(comb, _then(index, j), mask, N),)
    return found + (_weights(post, index, mask, N),)


@triton.jit
def _weighted(values: tl.tuple, weights: tl.tuple) -> tl.tensor:
    total = values[0] * weights[0]
    for n in tl.static_range(1, len(values)):
        total += values[n] * weights[n]
    return total


@triton.jit
def _zeros(N: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    found: tl.tuple = ()
    for _ in tl.static_range(N):
        found += (tl.zeros((ROWS,), tl.float32),)
    return found


@triton.jit
def _with_products(totals: tl.tuple, left: tl.tuple, right: tl.tuple) -> tl.tuple:
    """Add the inner product of left[j] and right[k] to totals[j · len(right) + k]."""
    found: tl.tuple = ()
    for j in tl.static_range(len(left)):
        for k in tl.static_range(len(right)):
            found += (totals[j * len(right) + k] + tl.sum(left[j] * right[k], 1),)
    return found


@triton.jit(do_not_specialize=["count"])
def collapse_kernel(
    streams: tl.tuple,
    collapsed: tl.tuple,
    pre: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    D: tl.tensor,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = _tile(D, ROWS, COLUMNS)
    token = unravel(rows[:, None], count, sizes)
    mask = (rows < count)[:, None] & (columns < D)
    xs = _streams(streams, token, columns, mask, N)
    write(
        collapsed, token + (columns,), _weighted(xs, _weights(pre, (rows,), rows < count, N)), mask
    )


@triton.jit(do_not_specialize=["count"])
def pre_backward_kernel(
    streams: tl.tuple,
    dcollapsed: tl.tuple,
    dpre: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    D: tl.tensor,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token = unravel(rows[:, None], count, sizes)
    totals = _zeros(N, ROWS)
    for start in range(0, D, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        mask = (rows < count)[:, None] & (columns < D)
        grad = read(dcollapsed, token + (columns,), mask)
        totals = _with_products(totals, _streams(streams, token, columns, mask, N), (grad,))
    for n in tl.static_range(N):
        write(dpre, (rows, n), totals[n], rows < count)


@triton.jit(do_not_specialize=["count"])
def mix_kernel(
    streams: tl.tuple,
    branch: tl.tuple,
    post: tl.tuple,
    comb: tl.tuple,
    out: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    D: tl.tensor,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = _tile(D, ROWS, COLUMNS)
    token = unravel(rows[:, None], count, sizes)
    mask = (rows < count)[:, None] & (columns < D)
    values = _streams(streams, token, columns, mask, N) + (read(branch, token + (columns,), mask),)
    weights = _matrix(comb, post, unravel(rows, count, sizes), rows < count, N)
    for k in tl.static_range(N):
        mixed = values[N] * weights[N][k]
        for j in tl.static_range(N):
            mixed += values[j] * weights[j][k]
        write(out, _then(token, k) + (columns,), mixed, mask)


@triton.jit(do_not_specialize=["count"])
def mix_backward_kernel(
    streams: tl.tuple,
    branch: tl.tuple,
    post: tl.tuple,
    comb: tl.tuple,
    dout: tl.tuple,
    dstreams: tl.tuple,
    dbranch: tl.tuple,
    dpost: tl.tuple,
    dcomb: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    D: tl.tensor,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token = unravel(rows[:, None], count, sizes)
    index = unravel(rows, count, sizes)
    weights = _matrix(comb, post, index, rows < count, N)
    totals = _zeros(N * N + N, ROWS)
    for start in range(0, D, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        mask = (rows < count)[:, None] & (columns < D)
        grads = _streams(dout, token, columns, mask, N)
        xs = _streams(streams, token, columns, mask, N)
        totals = _with_products(totals, xs + (read(branch, token + (columns,), mask),), grads)
        write(dbranch, token + (columns,), _weighted(grads, weights[N]), mask)
        for n in tl.static_range(N):
            write(dstreams, _then(token, n) + (columns,), _weighted(grads, weights[n]), mask)
    for k in tl.static_range(N):
        write(dpost, _then(index, k), totals[N * N + k], rows < count)
        for j in tl.static_range(N):
            write(dcomb, _then(_then(index, j), k), totals[j * N + k], rows < count)
