"""The arguments of a product or an expert layer, and what their steps hand to each other."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mixkern.ops.quant import GroupedTensor
from mixkern.ops.quant.recipe import Recipe

GPT_OSS_SLOPE = 1.702


class Operand(NamedTuple):
    """Rows (M, K) or weights (E, N, K), as plain values or as a format's buffers.

    Weights' scales are (E, down, across). Rows' scales are (down, across), each group's after
    the last one's. One scale for a whole member is a block that covers it.
    """

    data: Tensor
    scales: Tensor | None = None
    amax: Tensor | None = None  # (E,), for NVFP4
    recipe: Recipe | None = None

    @property
    def columns(self) -> int:
        packed = self.recipe is not None and self.recipe.element == "e2m1"
        return self.data.shape[-1] * (2 if packed else 1)


def operand_of(group: GroupedTensor, shape: tuple[int, ...]) -> Operand:
    """Views of a quantized group's buffers, as rows (M, K) or as weights (E, N, K)."""
    data, scales, recipe = group.data, group.scale_inv, group.recipe
    assert data is not None and scales is not None and recipe is not None
    if recipe.per_tensor:
        scales = scales.view(scales.shape[0], *[1] * (len(shape) - 1))
    elif len(shape) == 3:
        scales = scales.view(shape[0], *recipe.scale_shape(shape[1:]))
    else:
        across = recipe.scale_shape(shape)[1]
        scales = scales.view(scales.shape[0] // max(across, 1), across)
    data = data.view(*shape[:-2], *recipe.data_shape(shape[-2:]))
    amax = group.amax if recipe.scaling == "nvfp4" else None
    return Operand(data, scales, amax, Recipe(*recipe.format))


class Activation(NamedTuple):
    name: str  # "silu", "gelu" or "gelu_tanh", whose gates precede the ups; "gpt_oss"; "relu2"
    limit: float | None

    @property
    def gated(self) -> bool:
        return self.name != "relu2"


class Product(NamedTuple):
    sizes: Tensor
    x: Operand
    w: Operand


class Experts(NamedTuple):
    """The arguments of an expert layer that both of its passes read."""

    hidden: Tensor
    expert_weights: Tensor
    up: Operand
    down: Operand
    b_down: Tensor | None
    activation: Activation
    fp8: bool
    # From a cache, or empty: payloads and scales in turn, of up, its transpose, down and its.
    cached: Sequence[Tensor]


class Routes(NamedTuple):
    """A slot is one of a token's k choices. Sorted by expert, skipped ones last, slots are rows."""

    sizes: Tensor  # (E,), each expert's count of rows
    tokens: Tensor  # (T·k,), each row's token
    slots: Tensor  # (T·k,), each row's slot
    rows: Tensor  # (T, k), each slot's row, or −1 if it is skipped
