"""A scan's arguments, as every backend takes them."""

from typing import NamedTuple

from torch import Tensor


class Scan(NamedTuple):
    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    dt_bias: Tensor | None
    initial: Tensor | None
    cu_seqlens: Tensor | None
    seq_idx: Tensor | None
    softplus: bool
    low: float
    high: float

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        """Those that get gradients."""
        return self.x, self.dt, self.A, self.B, self.C, self.D, self.z, self.dt_bias, self.initial
