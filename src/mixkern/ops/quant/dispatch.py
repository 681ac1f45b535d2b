"""The registered ops. Each works on a group's flat buffers; a lone tensor is a group of one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mixkern._core.backends import use_kernels
from mixkern._core.registry import register
from mixkern.ops.quant import portable, reference
from mixkern.ops.quant.recipe import Recipe, size, split


def quantize(
    tensors: Sequence[Tensor],
    recipe: Recipe,
    backend: str,
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    scale: Tensor | None,
) -> None:
    """Write checked tensors into the buffers. `scale` is the stored one of delayed scaling."""
    with torch.no_grad():
        _quantize(data, scale_inv, amax, scale, tensors, backend, is_compiling(), *recipe)


def dequantize(
    shapes: Sequence[Sequence[int]],
    recipe: Recipe,
    backend: str,
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    dtype: torch.dtype,
) -> list[Tensor]:
    rows, columns = [shape[0] for shape in shapes], [shape[1] for shape in shapes]
    options = dtype, backend, is_compiling(), *recipe.format
    return split(_dequantize(data, scale_inv, amax, rows, columns, *options), shapes)


@register("quantize", fake=lambda *_: None, mutates=("data", "scale_inv", "amax"))
def _quantize(
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    scale: Tensor | None,
    tensors: Sequence[Tensor],
    backend: str,
    compiled: bool,
    scaling: str,
    element: str,
    square: bool,
    power_of_2: bool,
    round_up: bool,
    amax_epsilon: float,
) -> None:
    recipe = Recipe(scaling, element, square, power_of_2, round_up, amax_epsilon)
    if use_kernels("quantize", backend, tensors[0]):
        from mixkern.ops.quant.kernels import quantize as kernels

        kernels.quantize(tensors, recipe, data, scale_inv, amax, scale, compiled)
        return
    one = reference.quantize if backend == "reference" else portable.quantize
    members = recipe.members([x.shape for x in tensors], data, scale_inv, amax)
    for i, (x, buffers) in enumerate(zip(tensors, members, strict=True)):
        one(x, recipe, *buffers, None if scale is None else scale[i : i + 1])


def _values(
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    rows: Sequence[int],
    columns: Sequence[int],
    dtype: torch.dtype,
    *_: object,
) -> Tensor:
    return data.new_empty(sum(map(size, zip(rows, columns, strict=True))), dtype=dtype)


@register("dequantize", fake=_values)
def _dequantize(
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    rows: Sequence[int],
    columns: Sequence[int],
    dtype: torch.dtype,
    backend: str,
    compiled: bool,
    scaling: str,
    element: str,
    square: bool,
) -> Tensor:
    """The members' values, back to back."""
    recipe, shapes = Recipe(scaling, element, square), list(zip(rows, columns, strict=True))
    out = _values(data, scale_inv, amax, rows, columns, dtype)
    # The kernels write no float64, and that is no reason to refuse it or to warn.
    if dtype != torch.float64 and use_kernels("dequantize", backend, out):
        from mixkern.ops.quant.kernels import dequantize as kernels

        kernels.dequantize(out, shapes, recipe, data, scale_inv, amax, compiled)
        return out
    one = reference.dequantize if backend == "reference" else portable.dequantize
    members = recipe.members(shapes, data, scale_inv, amax)
    for values, buffers in zip(split(out, shapes), members, strict=True):
        one(values, recipe, *buffers)
    return out
