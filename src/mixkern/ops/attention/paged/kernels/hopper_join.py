"""Merging the results of `hopper_stream`: those of a program's warps, then those of programs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixkern._device.arithmetic import LN2
from mixkern._device.softmax import LOWEST, finish
from mixkern.ops.attention.paged.kernels.hopper_stream import Softmax, axis
from mixkern.ops.attention.paged.kernels.stored import scale_of

MARGIN = gl.constexpr(16)  # floats after a row of partial sums. The first two: its peak and total


@gluon.constexpr_function
def _by_rows(depth: int, rows: int, columns: int, warps: int) -> gl.BlockedLayout:
    """For (depth, rows, columns), spread over all threads, each of which has the whole depth."""
    run = min(max(rows * columns // (32 * warps), 1), 4)
    across = min(columns // run, 32)
    down = min(max(rows * across // 32, 1), warps)
    return gl.BlockedLayout(
        [depth, 1, run], [1, 32 // across, across], [1, down, warps // down], [2, 1, 0]
    )


@gluon.jit
def _per_row(x: gl.tensor, sums: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)


@gluon.jit
def _rows(sums: gl.tensor, HEADS: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Each row's KV head within the program and its query within that head; and the columns."""
    LAYOUT: gl.constexpr = sums.type.layout
    HEIGHT: gl.constexpr = sums.shape[0] // HEADS
    rows = gl.arange(0, sums.shape[0], gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, sums.shape[1], gl.SliceLayout(0, LAYOUT))
    return rows // HEIGHT, rows % HEIGHT, columns[None, :]


@gluon.jit
def _join(parts: Softmax, earlier: gl.tuple = None) -> Softmax:
    """Merge (part, row) peaks and totals, and (part, row, column) sums, along their first axis."""
    peak = gl.max(parts.peak, 0)
    if earlier is not None:
        peak = gl.maximum(peak, earlier.peak)
    weights = gl.exp2(parts.peak - peak[None, :])
    total, sums = gl.sum(parts.total * weights, 0), gl.sum(parts.sums * weights[:, :, None], 0)
    if earlier is not None:
        decay = gl.exp2(earlier.peak - peak)
        total += earlier.total * decay
        sums += earlier.sums * _per_row(decay, sums)[:, None]
    return Softmax(peak, total, sums)


@gluon.jit
def join_warps(each: Softmax, HEADS: gl.constexpr) -> Softmax:
    """The program's results, with a row for each query of each of its heads."""
    WARPS: gl.constexpr = each.sums.shape[0]
    DV: gl.constexpr = each.sums.shape[1]
    ROWS: gl.constexpr = HEADS * each.sums.shape[2]
    LAYOUT: gl.constexpr = _by_rows(WARPS // HEADS, ROWS, DV, WARPS)
    THIN: gl.constexpr = gl.SliceLayout(2, LAYOUT)
    peak = gl.convert_layout(each.peak.reshape([WARPS // HEADS, ROWS]), THIN)
    total = gl.convert_layout(each.total.reshape([WARPS // HEADS, ROWS]), THIN)
    sums = each.sums.permute(0, 2, 1).reshape([WARPS // HEADS, ROWS, DV])
    return _join(Softmax(peak, total, gl.convert_layout(sums, LAYOUT)))


@gluon.jit
def store_part(Parts: gl.tensor, split: gl.tensor, x: Softmax, TILES: gl.constexpr) -> None:
    head, member, columns = _rows(x.sums, TILES.heads)
    Rows = Parts + ((split * TILES.heads + head) * TILES.group + member) * (TILES.v_dim + MARGIN)
    kept = member < TILES.group
    gl.store(Rows[:, None] + columns, x.sums, kept[:, None])
    gl.store(Rows + TILES.v_dim, _per_row(x.peak, x.sums), kept)
    gl.store(Rows + TILES.v_dim + 1, _per_row(x.total, x.sums), kept)


@gluon.jit
def join_programs(Parts: gl.tensor, count: gl.tensor, TILES: gl.constexpr) -> Softmax:
    """Other programs wrote the parts, so the loads skip L1."""
    ROWS: gl.constexpr = TILES.heads * TILES.group
    DV: gl.constexpr = TILES.v_dim
    DEPTH: gl.constexpr = TILES.merged
    LAYOUT: gl.constexpr = _by_rows(DEPTH, ROWS, DV, TILES.warps)
    THIN: gl.constexpr = gl.SliceLayout(2, LAYOUT)
    parts = gl.arange(0, DEPTH, gl.SliceLayout(1, THIN))[:, None]
    Parts += (parts * ROWS + gl.arange(0, ROWS, gl.SliceLayout(0, THIN))[None, :]) * (DV + MARGIN)
    peak = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(0, THIN))
    sums = gl.zeros([ROWS, DV], gl.float32, gl.SliceLayout(0, LAYOUT))
    joined = Softmax(peak, gl.zeros_like(peak), sums)
    for first in range(0, count, DEPTH):
        At, real = Parts + first * (ROWS * (DV + MARGIN)), parts < count - first
        peaks = gl.load(At + DV, real, LOWEST, cache_modifier=".cg")
        totals = gl.load(At + DV + 1, real, 0.0, cache_modifier=".cg")
        Sums = At[:, :, None] + axis(2, DV, LAYOUT)
        more = gl.load(Sums, real[:, :, None], 0.0, cache_modifier=".cg")
        joined = _join(Softmax(peaks, totals, more), joined)
    return joined


@gluon.jit
def write_results(
    x: Softmax, results: gl.tuple, first_head: gl.tensor,
    GROUP: gl.constexpr, DV: gl.constexpr, HEADS: gl.constexpr,
) -> None:  # fmt: skip
    Out, Lse, Sinks, v_scale = results
    head, member, columns = _rows(x.sums, HEADS)
    head, real = head + first_head, member < GROUP
    rows, sink = head * GROUP + member, -float("inf")
    if Sinks is not None:
        sink = gl.load(Sinks + rows, real, 0.0).to(gl.float32)
    factor, lse = finish(_per_row(x.peak, x.sums) * LN2, _per_row(x.total, x.sums), sink)
    out = (x.sums * (factor * scale_of(v_scale, head))[:, None]).to(Out.dtype.element_ty)
    gl.store(Out + rows[:, None] * DV + columns, out, real[:, None] & (columns < DV))
    gl.store(Lse + rows, lse, real)
