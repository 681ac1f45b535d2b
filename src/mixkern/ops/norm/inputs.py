"""A norm's arguments, as every backend takes them."""

from typing import NamedTuple

from torch import Tensor


class Norm(NamedTuple):
    x: Tensor  # (rows, width), as z is
    weight: Tensor
    z: Tensor | None
    eps: float
    size: int
    norm_before_gate: bool

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        """Those that get gradients."""
        return self.x, self.weight, self.z
