"""Which keys a query sees, for both the Triton and the Gluon kernels."""

from typing import NamedTuple

import triton
import triton.language as tl

from mixkern._core import masks

FAR = tl.constexpr(masks.FAR)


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
