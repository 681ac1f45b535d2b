"""Sparse attention's arguments, as every backend takes them."""

from typing import NamedTuple

from torch import Tensor


class SparseAttention(NamedTuple):
    q: Tensor
    kv: Tensor
    kv_scale: Tensor | None
    indices: Tensor | None
    ranges: Tensor | None
    sinks: Tensor | None
    scale: float
    v_dim: int

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        """Those that get gradients."""
        return self.q, self.kv, self.sinks
