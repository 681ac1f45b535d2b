"""The projection of the joined streams by fn, at float32's accuracy, and its backward pass."""

import triton
import triton.language as tl

from mixkern._device.addressing import load, read, write
from mixkern._device.arithmetic import dot, narrow
from mixkern._device.rows import unravel


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """x's nearest bfloat16, and the rest in float32."""
    high = narrow(x, tl.bfloat16)
    return high, x - high.to(tl.float32)


@triton.jit
def _product(x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """The streams times float32 weights, which three bfloat16 terms hold exactly.

    It starts from zero, smallest term first, since tensor cores truncate as they accumulate.
    """
    if x.dtype == tl.bfloat16:
        high, rest = _split(weights)
        middle, low = _split(rest)
        return dot(x, high, dot(x, middle, dot(x, narrow(low, tl.bfloat16))))
    else:  # float16 has too little range for such terms
        return dot(x.to(tl.float32), weights)


@triton.jit
def _product_for(a: tl.tensor, b: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """a @ b in float32, for a result that is rounded to dtype."""
    if dtype == tl.bfloat16:
        a_high, a_low = _split(a)
        b_high, b_low = _split(b)
        small = dot(a_high, narrow(b_low, dtype), dot(narrow(a_low, dtype), b_high))
        return dot(a_high, b_high, small)
    else:
        return dot(a, b)


@triton.jit(do_not_specialize=["count"])
def project_kernel(
    streams: tl.tuple,
    fn: tl.tuple,
    partials: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    D: tl.tensor,
    span: tl.tensor,
    N: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The share of `span` columns of one stream in some tokens' sums."""
    M: tl.constexpr = N * (N + 2)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token = unravel(rows, count, sizes)
    slots = tl.arange(0, SLOTS)[None, :]
    stream, first = (tl.program_id(1) % N).to(tl.int64), tl.program_id(1) // N * span
    products, squares = tl.zeros((ROWS, SLOTS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(first, tl.minimum(first + span, D), COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        across, down = columns[None, :], columns[:, None]
        x = load(streams, token + (stream, across), (rows < count) & (across < D))
        products += _product(x, read(fn, (slots, stream * D + down), (slots < M) & (down < D)))
        squares += x.to(tl.float32) * x.to(tl.float32)
    sums = tl.where(slots == M, tl.sum(squares, 1, keep_dims=True), products)
    write(partials, (tl.program_id(1), 0, rows * SLOTS + slots), sums, rows < count)


@triton.jit(do_not_specialize=["count"])
def project_backward_kernel(
    streams: tl.tuple,
    dcollapsed: tl.tuple,
    dstreams: tl.tuple,
    fn: tl.tuple,
    pre: tl.tuple,
    dsums: tl.tuple,
    partials: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    D: tl.tensor,
    N: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The whole gradient of some columns of one stream, and a share in that of fn."""
    M: tl.constexpr = N * (N + 2)
    # Neighbouring programs read the same part of dcollapsed, which then comes from the cache.
    stream = (tl.program_id(0) % N).to(tl.int64)
    columns, slots = tl.program_id(0) // N * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, SLOTS)
    across, down, logits = columns[None, :], columns[:, None], slots[None, :]
    weights = read(fn, (slots[:, None], stream * D + across), (slots[:, None] < M) & (across < D))
    dfn = tl.zeros((COLUMNS, SLOTS), tl.float32)
    first, stride = tl.program_id(1) * ROWS, tl.num_programs(1) * ROWS
    for start in tl.range(first, count, stride, num_stages=STAGES):
        line = start + tl.arange(0, ROWS)
        rows = line[:, None]
        token = unravel(rows, count, sizes)
        real = rows < count
        mask = real & (across < D)
        x = load(streams, token + (stream, across), mask)
        dout = read(dcollapsed, token + (across,), mask)
        dproducts = read(dsums, (rows, logits), real & (logits < M))
        dsquares = read(dsums, (line, M), line < count)[:, None]
        share = read(pre, (line, stream), line < count)[:, None]
        dx = _product_for(dproducts, weights, x.dtype)
        dx += share * dout + 2 * dsquares * x.to(tl.float32)
        write(dstreams, token + (stream, across), dx, mask)
        if partials is not None:
            dfn += _product(tl.trans(x), dproducts)
    if partials is not None:
        where = (tl.program_id(1), 0, (logits * N + stream) * D + down)
        write(partials, where, dfn, (logits < M) & (down < D))
