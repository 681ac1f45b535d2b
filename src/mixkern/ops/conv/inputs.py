"""A convolution's arguments, as every backend takes them."""

from typing import NamedTuple

from torch import Tensor


class Convolution(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    initial: Tensor | None
    cu_seqlens: Tensor | None
    seq_idx: Tensor | None
    silu: bool

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        """Those that get gradients."""
        return self.x, self.weight, self.bias, self.initial
