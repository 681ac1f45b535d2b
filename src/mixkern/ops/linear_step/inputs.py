"""The arguments of a step's projections."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Linear(NamedTuple):
    x: Tensor
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]  # one for each weight
    norm_weight: Tensor | None
    eps: float
    offset: float
    activation: str | None
    residual: Tensor | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's."""
        widths = [w.shape[0] for w in self.weights]
        return *self.x.shape[:-1], widths[0] if self.activation else sum(widths)
