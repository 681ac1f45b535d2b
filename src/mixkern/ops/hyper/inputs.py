"""A hyper-connection's arguments."""

import math
from typing import NamedTuple

from torch import Tensor

MAX_STREAMS = 4  # the kernels keep a token's comb, and a run of every stream, in registers


class Collapse(NamedTuple):
    streams: Tensor  # (..., N, D)
    fn: Tensor
    base: Tensor
    scale: Tensor
    iterations: int
    eps: float
    norm_eps: float

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """Those that get gradients."""
        return self.streams, self.fn, self.base, self.scale

    @property
    def tokens(self) -> int:
        return math.prod(self.streams.shape[:-2])

    @property
    def slots(self) -> int:
        """A token's room in the flat `sums`, which the backward pass starts from.

        It holds the M products with fn's rows, then the sum of squares, and zeros to fill a tile.
        """
        return (self.fn.shape[0] // 16 + 1) * 16


class Mix(NamedTuple):
    streams: Tensor  # (..., N, D)
    branch: Tensor
    post: Tensor
    comb: Tensor

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """Those that get gradients."""
        return self.streams, self.branch, self.post, self.comb
