"""Bringing values into float16's range by powers of two, which round nothing.

On nearly parallel keys a chunk's terms almost cancel, and bfloat16 operands lose the result.
So 16-bit calls multiply in float16, and the scales give it bfloat16's range.
"""

import triton
import triton.language as tl

from mixkern.ops.delta_rule import inputs

NORM_EPS = tl.constexpr(inputs.NORM_EPS)
LARGEST = tl.constexpr(8.0)  # up to twice this; what is left of the range is for sums of tokens
SMALLEST = tl.constexpr(2.0**-64)  # the ratio of two units must stay finite


@triton.jit
def floor_power(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def reciprocal(power: tl.tensor) -> tl.tensor:
    return (0x7F000000 - power.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def exponent_of(power: tl.tensor) -> tl.tensor:
    return (power.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)


@triton.jit
def power_from(exponent: tl.tensor) -> tl.tensor:
    return (exponent.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def split_norms(x: tl.tensor, NORMALIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each row, `power` and `factor`: power·x has a norm of at most 1, and factor·power·x is
    the query or key that the recurrence uses.
    """
    squares = tl.sum(x * x, 1)
    if NORMALIZE:
        inverse = tl.rsqrt(squares + NORM_EPS)
        power = floor_power(inverse)
        return power, inverse * reciprocal(power)
    else:
        # One scale for all: under its own, a short row's gradient would underflow.
        finite = tl.where(squares < float("inf"), squares, 0.0)
        power = floor_power(tl.rsqrt(tl.maximum(finite, tl.max(finite, 0)) + NORM_EPS))
        return power, reciprocal(power)


@triton.jit
def unscaled_gradient(
    gradient: tl.tensor, x: tl.tensor, power: tl.tensor, factor: tl.tensor, NORMALIZE: tl.constexpr
) -> tl.tensor:
    """The gradient of a query or key, from that of x, which is `power` times it."""
    if NORMALIZE:
        gradient -= x * (tl.sum(gradient * x, 1) * factor * factor)[:, None]
    return gradient * power[:, None]


@triton.jit
def next_unit(unit: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The unit for values up to size·unit, and the factor that converts to it."""
    new = floor_power(tl.maximum(size * unit, SMALLEST)) * (1 / LARGEST)
    return new, unit * reciprocal(new)


@triton.jit
def share_unit(
    state: tl.tensor, unit: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Find a new unit for each row of state·unit and of values, and express both in it."""
    values *= reciprocal(unit)[:, None]
    unit, ratio = next_unit(unit, tl.maximum(tl.max(tl.abs(state), 1), tl.max(tl.abs(values), 1)))
    return state * ratio[:, None], unit, values * ratio[:, None]


@triton.jit
def unit_of(size: tl.tensor) -> tl.tensor:
    """The unit for values up to `size`."""
    return floor_power(tl.maximum(size, 2.0**-126))
