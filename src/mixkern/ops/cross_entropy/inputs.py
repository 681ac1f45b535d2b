"""The loss's arguments, as every backend takes them."""

from typing import NamedTuple

from torch import Tensor


class Loss(NamedTuple):
    hidden: Tensor  # (tokens, D)
    weight: Tensor
    bias: Tensor | None
    low: Tensor | None  # (tokens, R) and (V, R), whose product joins the logits
    up: Tensor | None
    labels: Tensor
    ignore_index: int
    scale: float
    softcap: float | None
    smoothing: float

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        """Those that get gradients."""
        return self.hidden, self.weight, self.bias, self.low, self.up
