"""A rotation's arguments, as every backend takes them."""

from typing import NamedTuple

from torch import Tensor


class Turn(NamedTuple):
    """What happens to every head."""

    cos: Tensor
    sin: Tensor
    interleaved: bool
    eps: float
    offset: float


class Rotary(NamedTuple):
    q: Tensor  # in the backward pass, the gradient of the turned q; likewise k
    k: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None
    turn: Turn

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        """Those that get gradients."""
        return self.q, self.k, self.q_weight, self.k_weight
