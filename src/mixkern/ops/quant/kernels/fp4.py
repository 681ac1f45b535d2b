"""Device functions that round float32 to FP4, and pack the codes in pairs."""

import triton
import triton.language as tl

from mixkern._device.codes import as_bits, as_float


@triton.jit
def encode_fp4(x: tl.tensor) -> tl.tensor:
    """Round to nearest even and saturate, then pack pairs along the last of three axes."""
    # Codes are linear in the magnitude on each of three ranges, and their graph is the least of the
    # three lines. Adding 2^23 rounds each to a whole code, which is left in the lowest bits.
    size = tl.abs(x)
    code = tl.minimum(tl.fma(size, 2.0, 8388608.0), size + 8388610.0)
    code = tl.minimum(code, tl.minimum(tl.fma(size, 0.5, 8388612.0), 8388615.0))
    return _pack_fp4(code, x)


@triton.jit
def draw_fp4(x: tl.tensor, seed: tl.tensor, index: tl.tensor) -> tl.tensor:
    """As `encode_fp4`, for runs of 16, by stochastic rounding. Each `index` draws anew."""
    DRAWS: tl.constexpr = x.shape[0] * x.shape[1] * 2
    counters = tl.reshape(tl.arange(0, DRAWS), (x.shape[0], x.shape[1], 2))
    a, b, c, d = tl.randint4x(seed, index.to(tl.int64) * DRAWS + counters)
    words = tl.join(tl.join(a, b), tl.join(c, d)).to(tl.int32, bitcast=True)
    halves = tl.reshape(tl.join(words << 7, words >> 9), x.shape)
    # The middle of one of 65,536 equal parts of (-1/2, 1/2), which never moves a whole code.
    noise = as_float(halves & 0x7FFF80 | 0x3F800040) - 1.5
    size = tl.abs(x)
    code = tl.minimum(tl.minimum(size * 2.0, size + 2.0), tl.minimum(tl.fma(size, 0.5, 4.0), 7.0))
    return _pack_fp4(tl.maximum(code + noise, 0.0) + 8388608.0, x)


@triton.jit
def _pack_fp4(code: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Bytes from the lowest bits of `code` and the signs of x."""
    nibbles = as_bits(code) | (as_bits(x) >> 28 & 8)
    even, odd = tl.split(tl.reshape(nibbles, (x.shape[0], x.shape[1], x.shape[2] // 2, 2)))
    return (even + odd * 16).to(tl.uint8)
