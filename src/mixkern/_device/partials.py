"""Adding up the programs' shares of a parameter's gradient, in a fixed order."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import read, strided, write
from mixkern._device.gpu import cdiv
from mixkern._device.pieces import unspecialized, value_of
from mixkern._device.plans import allocate, launch

SHARES, COLUMNS = 128, 32


@triton.jit
def sum_kernel(
    partials: tl.tuple,
    outs: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    SUMS: tl.constexpr,
    SHARES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    for i in tl.static_range(SUMS):
        if outs[i] is not None:
            if tl.program_id(1) == i:
                summed = tl.zeros((SHARES, COLUMNS), tl.float32)
                for first in range(0, value_of(count), SHARES):
                    shares, c = first + tl.arange(0, SHARES)[:, None], columns[None, :]
                    summed += read(
                        partials, (shares, i, c), (shares < value_of(count)) & (c < width)
                    )
                write(outs[i], (columns,), tl.sum(summed, 0), columns < width)


def partials_for(like: Tensor, programs: int, sums: int, width: int) -> Tensor:
    return allocate(like, programs, sums, width, dtype=torch.float32)


def add_up(partials: Tensor, outs: Sequence[Tensor | None]) -> None:
    """outs[i] = the sum of partials[:, i], for those that are given."""
    count, _, width = partials.shape
    args = strided(partials), tuple(map(strided, outs)), unspecialized(count), width
    launch(sum_kernel, (cdiv(width, COLUMNS), len(outs)), *args, len(outs), SHARES, COLUMNS)
