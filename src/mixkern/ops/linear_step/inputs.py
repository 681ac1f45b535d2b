"""The arguments of a step's projections."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mixkern.ops.quant.operands import Format, Operand


class Linear(NamedTuple):
    x: Tensor
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]  # one for each weight
    norm_weight: Tensor | None
    eps: float
    offset: float
    activation: str | None
    residual: Tensor | None
    # Packed weights share a format, and each has its entry in these two.
    format: Format = Format()
    scales: Sequence[Tensor | None] = ()
    factors: Sequence[Tensor | None] = ()

    @property
    def packed(self) -> list[Operand]:
        parts = zip(self.weights, self.scales, self.factors, strict=True)
        return [Operand(*tensors, self.format) for tensors in parts]

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's."""
        widths = [w.shape[0] for w in self.weights]
        return *self.x.shape[:-1], widths[0] if self.activation else sum(widths)
