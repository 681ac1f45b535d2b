"""Counting among a launch's programs, with an int64 counter that nobody has zeroed.

Zeroing would take a launch. So a counter in use has the high bits of IN_USE, and the last program
wipes them. Anything else counts as 0. As float32 and bfloat16, those bits start with a rare NaN.
"""

import triton
import triton.language as tl

IN_USE = tl.constexpr(0x7FA5C3E1FF000000)
MOST_COUNTED = tl.constexpr(2**24 - 1)


@triton.jit
def claim(Counter: tl.tensor, seen: tl.tensor) -> None:
    """Each program calls this before it counts, with what it has read from the counter."""
    zero = seen * 0 + IN_USE
    tl.atomic_cas(Counter, tl.where(seen & ~MOST_COUNTED == zero, zero, seen), zero, "relaxed")


@triton.jit
def arrives_last(Counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """One thread counts, so a barrier has to come between the program's stores and this."""
    last = tl.atomic_add(Counter, 1, sem="acq_rel") - IN_USE == programs - 1
    tl.store(Counter, 0, last)
    return last
