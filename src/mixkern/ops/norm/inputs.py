"""A norm's arguments, as every backend takes them."""

from typing import NamedTuple

from torch import Tensor


class Options(NamedTuple):
    eps: float
    offset: float = 0.0
    group_size: int | None = None  # None for `rms_norm`, which has no groups
    norm_before_gate: bool = False
    sigmoid: bool = False  # whether the gate is sigmoid(z), and not silu(z)


class Norm(NamedTuple):
    x: Tensor  # (..., width), as z is; in the backward pass, with the residual added
    weight: Tensor | None
    z: Tensor | None
    options: Options

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        """Those that get gradients."""
        return self.x, self.weight, self.z

    @property
    def size(self) -> int:
        """How many values are normalised together."""
        return self.options.group_size or max(self.x.shape[-1], 1)
