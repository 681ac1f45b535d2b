"""What the scan's kernels share: a head's slabs of channels, and the products of B with C."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import Strided, load
from mixkern._device.arithmetic import (
    dot,
)


def skip_of(D: Tensor | None) -> Any:
    """D as (H, P), whichever shape it has."""
    return None if D is None else Strided(D, D.stride() if D.ndim == 2 else (D.stride(0), 0))


@triton.jit
def slab_at(slab: tl.tensor, P: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A slab is ROWS of one head's P channels. Returns that head, and the channels as a row."""
    count: tl.constexpr = (P + ROWS - 1) // ROWS
    if count == 1:
        return slab, tl.arange(0, ROWS)[None, :]
    else:
        return slab // count, slab % count * ROWS + tl.arange(0, ROWS)[None, :]


@triton.jit
def scores(
    left: tl.tuple,
    right: tl.tuple,
    piece: tl.tuple,
    group: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """left[down] · right[across]ᵀ, for B and C in either order."""
    i, j = down[:, None], across[:, None]
    out = tl.zeros((down.shape[0], across.shape[0]), tl.float32)
    for block in tl.range(0, N, COLUMNS, num_stages=1):
        n = block + tl.arange(0, COLUMNS)[None, :]
        a = load(left, (piece.row, i, group, n), (i < piece.stop) & (n < N))
        b = load(right, (piece.row, j, group, n), (j < piece.stop) & (n < N))
        out = dot(a, tl.trans(b), out)
    return out
