"""A product's operand, plain or in any format, as the backends read it."""

from typing import NamedTuple

import torch
from torch import Tensor

from mixkern.ops.quant.recipe import Recipe

BLOCK_COLUMNS = {"block": 128, "square": 128, "mx": 32, "group": 32, "nvfp4": 16}


class Format(NamedTuple):
    """A value is its code, times its block's scale, times its row's factor. Plain is all empty."""

    # A key of BLOCK_COLUMNS, where only "square" is over one row tall; or, with no blocks,
    # "tensor" if one float32 factor serves a member, and else "rows".
    scaling: str = ""
    element: str = ""  # "e4m3", "e5m2", "e2m1" or "int4"
    factor: str = ""  # what is stored for it: "scale", "divisor" or NVFP4's "amax"

    @property
    def per_byte(self) -> int:
        return 2 if self.element in ("e2m1", "int4") else 1


class Operand(NamedTuple):
    """Rows (M, K), a weight (N, K) or weights (E, N, K), as plain values or a format's buffers.

    Scales are (down, across) for each weight. Those of rows lie each group's after the last one's.
    Bytes among them are E8M0, or for NVFP4 E4M3.
    """

    data: Tensor
    scales: Tensor | None = None
    factors: Tensor | None = None  # (P,) for each weight or group, one for each equal run of rows
    format: Format = Format()

    @property
    def columns(self) -> int:
        return self.data.shape[-1] * self.format.per_byte

    @property
    def quantized(self) -> bool:
        return bool(self.format.scaling)


def format_of(recipe: Recipe) -> Format:
    if recipe.per_tensor:
        return Format("tensor", recipe.element, "scale")
    scaling = "square" if recipe.square and recipe.scaling == "block" else recipe.scaling
    return Format(scaling, recipe.element, "amax" if scaling == "nvfp4" else "")


def member(w: Operand, index: int | None) -> Operand:
    """One of several weights. With None, a weight as the only one of several."""
    data, scales, factors, format = w
    return Operand(
        data[index],
        None if scales is None else scales[index],
        None if factors is None else factors[index],
        format,
    )


def as_bytes(x: Tensor) -> Tensor:
    return x if x.dtype == torch.uint8 else x.view(torch.uint8)
