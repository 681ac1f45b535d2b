"""Numbering the rows of tensors of any rank and strides, so that a launcher needs no view."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import Strided
from mixkern._device.pieces import unspecialized, value_of


class Rows(NamedTuple):
    total: int
    sizes: tuple[int, ...] | None  # for `unravel`
    tensors: list[Any]  # each one `Strided` over the joined axes and then its own, or None


def rows_of(shape: Sequence[int], tensors: Sequence[Tensor | None]) -> Rows:
    """Join the tensors' first axes, whose sizes are `shape`, wherever all their strides allow."""
    return join_axes(shape, tensors, [None if x is None else x.stride() for x in tensors])


def join_axes(
    shape: Sequence[int],
    tensors: Sequence[Tensor | None],
    strides: Sequence[tuple[int, ...] | None],
) -> Rows:
    """`rows_of`, for tensors that are read with other strides than their own."""
    given = [s for s in strides if s is not None]
    axes: list[int] = []  # the innermost of each run that is joined
    sizes: list[int] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if axes and all(s[axes[-1]] == s[axis] * size for s in given):
            axes[-1], sizes[-1] = axis, sizes[-1] * size
        else:
            axes.append(axis)
            sizes.append(size)
    rank = len(shape)
    joined = [
        None if x is None or s is None else Strided(x, (*([s[a] for a in axes] or [0]), *s[rank:]))
        for x, s in zip(tensors, strides, strict=True)
    ]
    return Rows(math.prod(sizes), tuple(map(unspecialized, sizes[1:])) or None, joined)


@triton.jit
def unravel(rows: tl.tensor, count: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """The rows' indices along the joined axes."""
    if sizes is None:
        return (rows,)
    else:
        index: tl.tuple = ()
        outer = rows.to(count.dtype)  # 32 bits, if they are enough, divide faster
        for axis in tl.static_range(len(sizes) - 1, -1, -1):
            size = value_of(sizes[axis])
            index = (outer % size,) + index
            outer //= size
        return (outer,) + index
