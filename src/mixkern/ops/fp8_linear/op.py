"""The registered ops, and their autograd.

All three products take a left operand in blocks of 1 × 128 and a right one in blocks of 128 × 128.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mixkern._core.autograd import Needs, Tensors, differentiable
from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.ops import define_op
from mixkern.ops.fp8_linear import portable
from mixkern.ops.fp8_linear.inputs import Layer
from mixkern.ops.quant import copies
from mixkern.ops.quant.copies import Copy
from mixkern.ops.quant.recipe import SQUARES, STRIPS


def _on_kernels(backend: str, x: Tensor, *others: Tensor) -> bool:
    return use_kernels("fp8_linear", backend, x) and all(y.numel() for y in (x, *others))


def _multiplier(on_kernels: bool) -> Callable[[Copy, Copy, Tensor | None, torch.dtype], Tensor]:
    if not on_kernels:
        return portable.multiply
    from mixkern.ops.fp8_linear.kernels import product

    return product.multiply


def _quantize_weight(weight: Tensor, dtype: torch.dtype, on_kernels: bool) -> Copy:
    write, recipes = copies.writer(on_kernels).write, (SQUARES, SQUARES)
    if copies.is_transposed(weight):
        copy = copies.empty_columnwise(weight.T, SQUARES)
        write(weight.T, dtype, recipes, None, copy)
        return copies.unpadded(copy, weight.shape[1])
    copy = copies.empty_rowwise(weight, SQUARES)
    write(weight, dtype, recipes, copy, None)
    return copy


def _empty_input(x: Tensor, dtype: torch.dtype, keep: bool, backend: str) -> list[Tensor]:
    return [
        *copies.empty_rowwise(x, STRIPS),
        *(copies.empty_columnwise(x, SQUARES) if keep else ()),
    ]


@define_op("fp8_linear_input", fake=_empty_input)
def quantize_input(x: Tensor, dtype: torch.dtype, keep: bool, backend: str) -> list[Tensor]:
    """The payloads and scales of x, and with `keep` of its transpose."""
    parts = _empty_input(x, dtype, keep, backend)
    write = copies.writer(_on_kernels(backend, x)).write
    write(x, dtype, (STRIPS, SQUARES), Copy(*parts[:2]), Copy(*parts[2:]) if keep else None)
    return parts


def _empty_result(layer: Layer, backend: str, x: Copy, bias: Any) -> Tensor:
    return x.data.new_empty(x.data.shape[0], layer.weight.shape[0], dtype=layer.dtype)


@define_op("fp8_linear", fake=_empty_result, serves=["fp8_linear"])
def _forward(layer: Layer, backend: str, x: Copy, bias: Tensor | None) -> Tensor:
    weight, cached, dtype = layer
    on_kernels = _on_kernels(backend, weight, x.data)
    w = cached.rowwise if cached else _quantize_weight(weight, dtype, on_kernels)
    return _multiplier(on_kernels)(x, w, bias, dtype)


def _empty_gradients(layer: Layer, backend: str, needs: Needs, *rest: Any) -> list[Tensor]:
    (N, K), dy = layer.weight.shape, rest[-1]
    gradients = (
        dy.new_empty(dy.shape[0], K),
        dy.new_empty(N, K),
        dy.new_empty(N, dtype=wide(dy.dtype)),
    )
    return [gradient for gradient, wanted in zip(gradients, needs, strict=True) if wanted]


@define_op("fp8_linear_backward", fake=_empty_gradients)
def _backward(
    layer: Layer,
    backend: str,
    needs: Needs,
    xt_data: Tensor | None,
    xt_scales: Tensor | None,
    dy: Tensor,
) -> list[Tensor]:
    """Autograd casts the gradients to their inputs' dtypes."""
    (weight, cached, dtype), (needs_x, needs_weight, needs_bias) = layer, needs
    on_kernels = _on_kernels(backend, weight, dy)
    multiply, gradients = _multiplier(on_kernels), []
    rowwise = copies.empty_rowwise(dy, STRIPS) if needs_x else None
    columnwise = copies.empty_columnwise(dy, STRIPS) if needs_weight else None
    if rowwise or columnwise:
        copies.writer(on_kernels).write(dy, dtype, (STRIPS, STRIPS), rowwise, columnwise)
    if rowwise:
        wt = cached.columnwise if cached else _quantize_weight(weight.T, dtype, on_kernels)
        gradients.append(multiply(rowwise, wt, None, dtype))
        del rowwise, wt
    if columnwise:
        assert xt_data is not None and xt_scales is not None
        gradients.append(multiply(columnwise, Copy(xt_data, xt_scales), None, dtype))
    if needs_bias:
        gradients.append(dy.sum(0, dtype=wide(dtype)))
    return gradients


@differentiable(_backward)
def project(
    layer: Layer, backend: str, x: Copy, bias: Tensor | None, transposed: list[Tensor]
) -> tuple[Tensor, Tensors]:
    return _forward(layer, backend, x, bias), transposed or (None, None)
