"""The settings of a draw."""

from typing import NamedTuple

from torch import Tensor


class Filters(NamedTuple):
    """Each is a number, or a tensor of shape () or (B,)."""

    temperature: Tensor | float
    top_k: Tensor | int
    top_p: Tensor | float
    min_p: Tensor | float

    @property
    def by_count(self) -> bool:
        """Whether top-k may remove anything."""
        return isinstance(self.top_k, Tensor) or self.top_k > 0

    @property
    def by_mass(self) -> bool:
        """Whether top-p may remove anything."""
        return isinstance(self.top_p, Tensor) or self.top_p < 1
