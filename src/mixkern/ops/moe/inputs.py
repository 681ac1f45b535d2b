"""The arguments of a product or an expert layer, and what their steps hand to each other."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mixkern.ops.quant import GroupedTensor
from mixkern.ops.quant.operands import Operand, format_of

GPT_OSS_SLOPE = 1.702
Gather = tuple[Tensor | None, Tensor | None]  # the tokens of each of two operands


def gathered(x: Tensor, tokens: Tensor | None) -> Tensor:
    return x if tokens is None else x.index_select(0, tokens)


def operand_of(group: GroupedTensor, shape: tuple[int, ...]) -> Operand:
    """Views of a quantized group's buffers, as rows (M, K) or as weights (E, N, K)."""
    data, scales, recipe = group.data, group.scale_inv, group.recipe
    assert data is not None and scales is not None and recipe is not None
    data, format = data.view(*shape[:-2], *recipe.data_shape(shape[-2:])), format_of(recipe)
    if recipe.per_tensor:
        return Operand(data, None, scales[:, None], format)
    if len(shape) == 3:
        scales = scales.view(shape[0], *recipe.scale_shape(shape[1:]))
    else:
        across = recipe.scale_shape(shape)[1]
        scales = scales.view(scales.shape[0] // max(across, 1), across)
    return Operand(data, scales, None if group.amax is None else group.amax[:, None], format)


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
