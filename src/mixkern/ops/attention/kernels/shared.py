"""Device functions of both the Triton and the Gluon kernels: what a row sees, and its softmax."""

from typing import NamedTuple

import triton
import triton.language as tl

from mixkern._device.arithmetic import LN2, LOG2E
from mixkern._versions.triton import INTERPRETED
from mixkern.ops.attention import inputs

FAR = tl.constexpr(inputs.FAR)
# Where a row's running maximum starts. It is finite, so a hidden key's weight is 0 and not NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)


class View(NamedTuple):
    """One sequence's mask: query i sees the keys of start..end that lie in i + low..i + high."""

    start: tl.tensor
    end: tl.tensor
    low: tl.tensor
    high: tl.tensor


@triton.jit
def dense_view(bounds: tl.tuple, batch: tl.tensor, Tq: tl.tensor, Tk: tl.tensor) -> View:
    """`bounds` holds the first five fields of a Rule."""
    kv_start, kv_end, q_offset, left, right = bounds
    start, end = _clip(_of(kv_start, batch), 0, Tk), _clip(_of(kv_end, batch), 0, Tk)
    if q_offset is None:
        offset = (end - Tq).to(tl.int64)
    else:
        offset = tl.minimum(tl.maximum(_of(q_offset, batch).to(tl.int64), -FAR), FAR)
    return View(start, end, _clip(offset - left, -Tq, Tk), _clip(offset + right + 1, -Tq, Tk))


@triton.jit
def _of(bound: tl.tensor, batch: tl.tensor) -> tl.tensor:
    if bound.dtype.is_ptr():
        return tl.load(bound + batch)
    else:
        return bound


@triton.jit
def _clip(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, least), most).to(tl.int32)


@triton.jit
def first_key(view: View, query: tl.tensor) -> tl.tensor:
    return tl.maximum(query + view.low, view.start)


@triton.jit
def key_stop(view: View, query: tl.tensor) -> tl.tensor:
    """One past the query's last key. A query without keys stops at or before its first."""
    return tl.minimum(query + view.high, view.end)


@triton.jit
def tanh(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    if EXACT or INTERPRETED:
        x2 = x * x  # near 0 the closed form cancels, so the series stands in
        series = x + x * x2 * (-1 / 3 + x2 * (2 / 15 + x2 * (-17 / 315 + x2 * (62 / 2835))))
        return tl.where(x2 < 0.0625, series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))
    else:
        return _instruction("tanh.approx.f32 $0, $1;", x)


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.log(x)
    else:
        return _instruction("lg2.approx.ftz.f32 $0, $1;", x) * LN2


@triton.jit
def _instruction(PTX: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def finish(peak: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Let the sink join rows whose weights, relative to the logit `peak`, sum to `total`.

    Returns the factor that normalises those weights, and the lse. Either logit may be infinite.
    """
    peak = tl.where(total == 0, -float("inf"), peak)
    lesser = tl.where(peak == sink, 1.0, tl.exp2(tl.abs(peak - sink) * -LOG2E))
    keys_lead = peak > sink
    kept = tl.where(keys_lead, 1.0, lesser)
    total = total * kept + tl.where(keys_lead, lesser, 1.0)
    return kept / total, tl.where(keys_lead, peak, sink) + _log(total)
