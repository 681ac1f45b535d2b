"""The torch backend's product: it decodes the right operand, and the left one a band at a time."""

import torch
from torch import Tensor

from mixkern._core.checks import wide
from mixkern._core.portable import block_elements, runs
from mixkern.ops.quant.copies import Copy
from mixkern.ops.quant.portable import dequantize
from mixkern.ops.quant.recipe import SQUARES, STRIPS, Recipe


def multiply(left: Copy, right: Copy, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """left · rightᵀ + bias."""
    values = _decode(*right, SQUARES, dtype)
    out = values.new_empty(len(left.data), len(values), dtype=dtype)
    for rows in runs(0, len(out), block_elements(out) // max(*values.shape, 1)):
        product = _decode(left.data[rows], left.scales[rows], STRIPS, dtype) @ values.T
        out[rows] = product if bias is None else product.add_(bias)
    return out


def _decode(data: Tensor, scales: Tensor, recipe: Recipe, dtype: torch.dtype) -> Tensor:
    values = data.new_empty(data.shape, dtype=wide(dtype))
    dequantize(values, recipe, data, scales, None)
    return values
