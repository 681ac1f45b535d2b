"""Which weights dropout keeps, for both the Triton and the Gluon kernels.

`inputs.Dropout` defines the mask. Only rows and keys are hashed, so a weight costs one product and
one comparison, whichever of the two a tile has for its rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mixkern._versions.triton import INTERPRETED
from mixkern.ops.attention.inputs import MULTIPLIERS, Dropout

FIRST, SECOND = map(tl.constexpr, MULTIPLIERS)


class Dropping(NamedTuple):
    seed: Tensor
    threshold: int  # a multiple of 16 at every rate, so that Triton builds one kernel for all
    gain: float


def dropping_of(dropout: Dropout | None) -> Dropping | None:
    return None if dropout is None else Dropping(dropout.seed, dropout.threshold, dropout.gain)


@triton.jit
def read_seed(dropping: Dropping) -> tuple[tl.tensor, tl.tensor]:
    """The rows' half and the keys' half."""
    return tl.load(dropping.seed).to(tl.uint32), tl.load(dropping.seed + 1).to(tl.uint32)


@triton.jit
def word(seed: tl.tensor, index: tl.tensor) -> tl.tensor:
    x = _wrapping_product(tl.add(index.to(tl.uint32), seed, sanitize_overflow=False), FIRST)
    x = _wrapping_product(x ^ (x >> 15), SECOND)
    return ((x ^ (x >> 15)) | 1).to(tl.int32, bitcast=True)


@triton.jit
def drop(weights: tl.tensor, down: tl.tensor, across: tl.tensor, dropping: Dropping) -> tl.tensor:
    """Zero the dropped weights of a tile, given its rows' and columns' words. It adds no gain."""
    products = _wrapping_product(down[:, None], across[None, :])
    if INTERPRETED:
        return tl.where(products > dropping.threshold, weights, 0.0)
    else:  # LLVM would pack the comparisons into bits, and then unpack them
        PTX: tl.constexpr = "{ .reg .pred p; setp.gt.s32 p, $1, $2; selp.f32 $0, $3, 0.0, p; }"
        operands = products, dropping.threshold, weights
        return tl.inline_asm_elementwise(PTX, "=f,r,r,f", operands, tl.float32, True, 1)


@triton.jit
def logit_gradients(
    weights: tl.tensor, kept: tl.tensor, d_kept: tl.tensor, delta: tl.tensor, dropping: Dropping
) -> tl.tensor:
    """The softmax's backward step, where only `kept`, times the gain, reached the output."""
    return kept * (d_kept * dropping.gain) - weights * delta


@triton.jit
def _wrapping_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.mul(a, b, sanitize_overflow=False)
