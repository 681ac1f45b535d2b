"""Sums over the rows of a matrix, to which many programs add in any order.

Float32 atomics round differently in each order. So in deterministic mode the kernels run twice.
The first run finds each row's largest term. The second rounds each term to 2⁻²⁶ of that, and adds
in float64, where up to 2²⁶ such terms sum exactly, and so alike in every order.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

R = TypeVar("R")
# (float32 totals), (int32 peaks) or (float64 totals, peaks). A peak is the bits of a largest term.
Sums = tuple[Tensor, ...]


def add_up(run: Callable[..., R], *totals: Tensor | None) -> R:
    """Call `run` with a `Sums`, or None, for each of these float32 zeros, and so fill them."""
    if not torch.are_deterministic_algorithms_enabled() or all(x is None for x in totals):
        return run(*(None if x is None else (x,) for x in totals))
    exact = [
        None if x is None else (x.double(), x.new_zeros(len(x), dtype=torch.int32)) for x in totals
    ]
    run(*(sums and sums[1:] for sums in exact))
    result = run(*exact)
    for total, sums in zip(totals, exact, strict=True):
        if total is not None and sums is not None:
            total.copy_(sums[0])
    return result


@triton.jit
def add_to_rows(
    sums: tl.tuple, row: tl.tensor, terms: tl.tensor, first: int,
    WIDTH: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """Add to WIDTH of the D columns, from `first`. A negative row is skipped."""
    dtype: tl.constexpr = sums[0].dtype.element_ty
    column = first + tl.arange(0, WIDTH)[None, :]
    inside = (row >= 0)[:, None] & ((column < D) | (D % WIDTH == 0))
    if dtype == tl.int32:
        sizes = tl.where(inside & (tl.abs(terms) < float("inf")), tl.abs(terms), 0.0)
        bits = tl.max(sizes, 1).to(tl.int32, bitcast=True)  # ordered as the magnitudes are
        tl.atomic_max(sums[0] + row, bits, row >= 0, sem="relaxed")
    else:
        at = sums[0] + row.to(tl.int64)[:, None] * D + column
        if dtype == tl.float32:
            tl.atomic_add(at, terms, inside, sem="relaxed")
        else:
            power = (tl.load(sums[1] + row, row >= 0, 0) & 0x7F800000).to(tl.float32, bitcast=True)
            # Adding a number whose last bit is worth one step rounds to steps.
            shift = power.to(tl.float64)[:, None] * (1.5 * 2**26)
            tl.atomic_add(at, (terms.to(tl.float64) + shift) - shift, inside, sem="relaxed")
