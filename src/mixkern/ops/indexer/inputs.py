"""The indexer's arguments, as every backend takes them."""

from typing import NamedTuple

from torch import Tensor


class Indexer(NamedTuple):
    q: Tensor
    k: Tensor
    weights: Tensor
    start: Tensor | None
    end: Tensor | None
    scale: float
    k_scale: Tensor | None

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        """Those that get gradients."""
        return self.q, self.k, self.weights, self.k_scale
