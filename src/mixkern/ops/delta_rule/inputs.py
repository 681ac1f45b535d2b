"""A call of the delta rule, as every backend takes it."""

from typing import NamedTuple

from torch import Tensor

NORM_EPS = 1e-6


class Rule(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial: Tensor | None
    cu_seqlens: Tensor | None
    seq_idx: Tensor | None
    scale: float
    normalize: bool

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        """Those that get gradients."""
        return self.q, self.k, self.v, self.g, self.beta, self.initial
