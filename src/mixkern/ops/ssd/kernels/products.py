"""Products with a computed factor, such as a state."""

import torch
import triton
import triton.language as tl

from mixkern._device.arithmetic import dot, narrow


def operand_dtype(main: torch.dtype) -> torch.dtype:
    """The dtype that `operand` gives."""
    return torch.float32 if main == torch.float32 else torch.bfloat16


@triton.jit
def operand(x: tl.tensor, main: tl.constexpr) -> tl.tensor:
    """x as a factor of a product. States and their sums outgrow float16, so it uses bfloat16."""
    if main == tl.float32 or x.dtype == tl.bfloat16:
        return x
    else:
        return narrow(x.to(tl.float32), tl.bfloat16)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, main: tl.constexpr, acc: tl.tensor = None) -> tl.tensor:
    """acc + a @ b, where a factor is computed. `main` is the dtype of the main inputs."""
    return dot(operand(a, main), operand(b, main), acc)


@triton.jit
def quarantine(x: tl.tensor, t: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """x with zeros for its non-finite entries, and the tokens t at which those stood.

    In a product with a triangular matrix, 0 × NaN would reach the tokens before it.
    """
    finite = tl.abs(x) < float("inf")
    return tl.where(finite, x, 0.0), tl.where(finite, 1 << 30, t)
