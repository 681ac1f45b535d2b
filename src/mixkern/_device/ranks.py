"""Integers that sort as floats do."""

import triton
import triton.language as tl


@triton.jit
def rank_of(x: tl.tensor) -> tl.tensor:
    """An int32 for each float32. NaN ranks as −inf, and −0 as 0."""
    bits = tl.where(x == x, x, -float("inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
