"""Device functions that take amaxes, and make each recipe's scales from them."""

import triton
import triton.language as tl

from mixkern._device.codes import as_bits, as_float, decode_fp8, encode_fp8
from mixkern._versions.triton import INTERPRETED
from mixkern.ops.quant import recipe

FLOAT32_MAX = tl.constexpr(recipe.FLOAT32_MAX)
INFINITY = tl.constexpr(0x7F800000)
SIXTH = tl.constexpr(1 / 6)


@triton.jit
def infinities_to_nan(x: tl.tensor) -> tl.tensor:
    return tl.fma(x, 0.0, x)


@triton.jit
def max_of_numbers(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The largest magnitude that is not NaN, or 0."""
    largest = tl.max(tl.abs(x), AXIS)
    return tl.where(largest == largest, largest, 0.0)


@triton.jit
def max_or_nan(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The largest magnitude, or NaN if there is one."""
    if INTERPRETED:  # it would call the combining function once for each element
        return as_float(tl.max(as_bits(x) & 0x7FFFFFFF, AXIS))
    else:
        return tl.reduce(tl.abs(x), AXIS, _larger_or_nan)


@triton.jit
def _larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def is_finite(amax: tl.tensor) -> tl.tensor:
    return amax <= FLOAT32_MAX


@triton.jit
def float_scale(
    amax: tl.tensor, epsilon_bits: tl.tensor, FORMAT: tl.constexpr, ON_OVERFLOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scale of current and block scaling, and its inverse."""
    amax = as_float(tl.maximum(as_bits(amax), epsilon_bits))
    # Dividing by zero would take the division's slow path.
    scale = tl.div_rn(FORMAT.largest, tl.where(amax == 0, FORMAT.largest, amax))
    scale = tl.where(is_finite(scale), scale, ON_OVERFLOW)
    if FORMAT.power_of_2:
        bits = as_bits(scale) & INFINITY
        return as_float(bits), as_float(tl.maximum((254 << 23) - bits, 0x400000))
    else:
        return scale, tl.div_rn(1.0, scale)


@triton.jit
def mx_scale(amax: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scale of a block of finite values, and its E8M0 byte."""
    if FORMAT.round_up:
        bits = as_bits(amax * (1 / FORMAT.largest))
        # 2^-127, which byte 0 stands for, is a subnormal.
        byte = tl.where(bits <= 0x400000, 0, (bits + 0x7FFFFF) >> 23)
    else:
        byte = tl.maximum((as_bits(amax) >> 23) - FORMAT.largest_exponent, 0)
    return as_float((254 - byte) << 23), byte.to(tl.uint8)


@triton.jit
def nvfp4_scale(amax: tl.tensor, tensor_amax: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scale of a block of finite values, and its E4M3 byte."""
    gain = tl.div_rn(2688.0, tl.where(tensor_amax == 0, 2688.0, tensor_amax))
    gain = tl.minimum(gain, FLOAT32_MAX)
    byte = encode_fp8(amax * (gain * SIXTH), "e4m3", False)  # a square's amax is a broadcast
    scale = tl.div_rn(1.0, decode_fp8(byte, "e4m3") * tl.div_rn(1.0, gain))
    return tl.minimum(scale, FLOAT32_MAX), byte
