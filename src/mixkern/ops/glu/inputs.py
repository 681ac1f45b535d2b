"""A gate's arguments."""

from typing import NamedTuple

from torch import Tensor


class Glu(NamedTuple):
    gate: Tensor  # (..., width), as up is
    up: Tensor
    weight: Tensor | None
    bias: Tensor | None
    activation: str

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        """Those that get gradients."""
        return self.gate, self.up, self.weight, self.bias
