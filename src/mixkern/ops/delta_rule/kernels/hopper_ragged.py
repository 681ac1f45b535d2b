"""Descriptors whose blocks may stop at any token, so that a copy stays inside its sequence.

A copy clips only at the end of an axis. So the tokens get two axes with one stride: one says where
the block stops, and the other, which is FAR long, does the clipping. A third axis takes those FAR
tokens off again, as the address wraps around at 64 bits. Moving the base back would do the same,
but a clipped copy faults if the base is not mapped.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixkern._device.hopper import describe
from mixkern._device.pieces import value_of

SIDE = gl.constexpr(64)  # a chunk's tokens: one warpgroup's MMA height
FAR = gl.constexpr(2**30)


def describe_ragged(x: Tensor, columns: int, width: int | None = None) -> Any:
    """A descriptor of x, (b, T, H, width), whose rows follow each other as its tokens do."""
    (b, T, H, P), far = x.shape, FAR.value
    token, head = x.stride(1 if T > 1 else 0), x.stride(2)
    shape = far + 1, H, b * T + 1, far, width or P
    strides = 2**64 // far - token, head, token, token, 1
    return describe(x, (1, 1, 1, SIDE.value, columns), shape, strides)


@gluon.jit
def ragged(
    sequences: gl.tuple, piece: gl.tuple, start: gl.tensor, head: gl.tensor, column: gl.tensor
) -> gl.tuple:
    """The place of the block at `start`. Past the piece, loads give 0 and stores do nothing."""
    end = gl.minimum(start + SIDE, piece.stop)
    return FAR, head, piece.row * value_of(sequences.sizes[1]) + end, FAR - (end - start), column
