"""Products, roundings and activations that are right on a GPU and in the interpreter."""

import math

import triton
import triton.language as tl

from mixkern._versions.triton import INTERPRETED

LOG2E = tl.constexpr(math.log2(math.e))
LN2 = tl.constexpr(math.log(2))
SQRT_HALF = tl.constexpr(math.sqrt(0.5))
NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
GELU_LINEAR = tl.constexpr(math.sqrt(8 / math.pi))
GELU_CUBIC = tl.constexpr(0.044715 * math.sqrt(8 / math.pi))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """acc + a @ b in float32, never in plain TF32."""
    if INTERPRETED:  # its bfloat16 product is garbage
        return tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="ieee")
    elif a.dtype == tl.float32:
        return tl.dot(a, b, acc, input_precision="tf32x3")
    else:
        return tl.dot(a, b, acc)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to `dtype`, to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:  # its cast truncates
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + (bits >> 16 & 1), 0x7FC00000)
        return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    divisor = 1.0 + tl.exp2(x * -LOG2E)
    if INTERPRETED:
        return 1.0 / divisor
    else:  # one instruction, good to one ulp
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], tl.float32, is_pure=True, pack=1
        )


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    s = sigmoid(x)
    return s + x * s * (1.0 - s)


@triton.jit
def share(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The part of x that a gate lets through: "silu", "gelu" or "gelu_tanh" is x times this."""
    if ACTIVATION == "gelu":
        return 0.5 + 0.5 * tl.erf(x * SQRT_HALF)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        return sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))
    else:
        return sigmoid(x)


@triton.jit
def gate_slope(x: tl.tensor, passed: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The activation's derivative, given `passed = share(x)`."""
    if ACTIVATION == "gelu":
        return passed + x * NORMAL_PEAK * tl.exp2(x * x * (-0.5 * LOG2E))
    elif ACTIVATION == "gelu_tanh":
        return passed + x * passed * (1.0 - passed) * (GELU_LINEAR + 3 * GELU_CUBIC * x * x)
    else:
        return passed + x * passed * (1.0 - passed)
