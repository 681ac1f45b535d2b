"""The definition, in float64."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.reference import in_fp8


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = _Product.apply(x.double(), weight.double())
    return product if bias is None else product + bias.double()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _multiply(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return _multiply(dy, weight.T), _multiply(dy.T, x.T)


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    return in_fp8(left, 1, power_of_2=False) @ in_fp8(right, 128, power_of_2=False).T
