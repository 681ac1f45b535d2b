"""Keeping an attention layer's heads as (B, T, H, D), from its projections to `attention`.

The stock code turns them to (B, H, T, D) and our operations turn them back, with an autograd node
each time.
"""

from typing import Any

from torch import Tensor

from mixkern.hf.adapters.norm import Gain


class Heads:
    """Stands for a projection, and for its result. Code that takes it for a tensor fails."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.norm: tuple[Any, Gain] | None = None  # one that is left to the rotation

    def __call__(self, *_: Any) -> "Heads":
        return self

    view = transpose = __call__

    def as_stock(self) -> Tensor:
        return (self.x if self.norm is None else self.norm[0](self.x)).transpose(1, 2)


def unchanged(heads: Heads) -> Heads:
    """Stands for a norm that the heads carry along."""
    return heads


def tokens_first(x: Tensor | Heads) -> Tensor:
    return x.x if isinstance(x, Heads) else x.transpose(1, 2)
