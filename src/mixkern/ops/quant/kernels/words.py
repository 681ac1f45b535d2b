"""Decoding words of eight 4-bit codes into float32, for products without the tensor cores."""

import triton
import triton.language as tl

from mixkern._device.codes import as_float

# An FP4 code's bits, put in place, read as its value times 2^-126. Half of that is undone on x and
# half on the products, so that x may lie anywhere from 2^-62 to 2^64.
HALF_SHIFT = tl.constexpr(2.0**63)
_CODE_BITS = tl.constexpr(0x81C00000 - 2**32)


@triton.jit
def dealt(x: tl.tensor, WAYS: tl.constexpr) -> tl.tuple:
    """Entry j has the columns j, j + WAYS and so on. A thread keeps the values that it loaded."""
    if WAYS == 1:
        return (x,)
    else:
        evens, odds = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
        firsts, seconds = dealt(evens, WAYS // 2), dealt(odds, WAYS // 2)
        entries: tl.tuple = ()
        for j in tl.static_range(WAYS // 2):
            entries += (firsts[j], seconds[j])
        return entries


@triton.jit
def add_fp4(sums: tl.tensor, words: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Add each word's codes times their eight float32 values of x, over HALF_SHIFT."""
    xs = dealt(x * HALF_SHIFT, 8)
    for j in tl.static_range(4):
        # A product makes two shifted copies of each code: the magnitude is kept from one, and the
        # sign from the other.
        pair = (words >> (j // 2 * 8)) & (0x000F000F << (j % 2 * 4))
        sums += as_float(pair * (0x10400000 >> (j % 2 * 4)) & _CODE_BITS) * xs[j]
        sums += as_float(pair * (0x1040 >> (j % 2 * 4)) & _CODE_BITS) * xs[j + 4]
    return sums


@triton.jit
def add_int4(sums: tl.tensor, words: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Add each word's codes times their eight float32 values of x."""
    xs = dealt(x, 8)
    for j in tl.static_range(8):
        # Under the right exponent, a code counts in ones wherever it lies in the mantissa.
        bits = (words >> (j // 4 * 16)) & (15 << (j % 4 * 4)) | ((150 - j % 4 * 4) << 23)
        sums += (as_float(bits) - (2.0 ** (23 - j % 4 * 4) + 8.0)) * xs[j]
    return sums
