"""Linear layers that read one input, as one autograd node.

PyTorch makes four nodes for each of them, and adds up their input's gradients in separate passes.
In a small model that keeps the host busy for longer than the products keep the GPU.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.autograd import Needs, Tensors, differentiable
from mixkern._core.checks import autocast, autocasting
from mixkern._core.ops import full_precision
from mixkern._core.tracing import step
from mixkern.hf.adapters.plain import plain_operands


def operands_of(x: Tensor, layers: Sequence[Any]) -> list[Tensor | None] | None:
    """Each layer's weight and bias in turn. None if they have to be called, or x needs no node."""
    if not (torch.is_grad_enabled() and x.requires_grad and x.numel()):
        return None
    operands: list[Tensor | None] = []
    for layer in layers:
        if (found := plain_operands(layer)) is None:
            return None
        operands += found
    return operands


def project(x: Tensor, operands: Sequence[Any], head_size: int | None = None) -> Any:
    """Each layer's result, cut into heads if they have a size. None if the dtypes disagree."""
    x, operands = autocast(x), tuple(None if part is None else autocast(part) for part in operands)
    if any(part is not None and part.dtype != x.dtype for part in operands):
        return None
    return _products((x, *operands), x.ndim - 1, x, head_size, operands)


def _gradients(rank: int, needs: Needs, rows: Any, *given: Tensor) -> list[Tensor]:
    """`given` holds the weights, and then their results' gradients."""
    if autocasting(given[0]):
        return step(_outside_autocast, rank, needs, rows, *given)
    count, dx, found = len(given) // 2, rows, []
    for i, weight in enumerate(given[:count]):
        grad = given[count + i].reshape(-1, weight.shape[0])
        dx = dx.addmm_(grad, weight) if i else torch.mm(grad, weight)
        if needs[2 * i + 1]:
            found.append(torch.mm(grad.t(), rows))
        if needs[2 * i + 2]:
            found.append(grad.sum(0))
    return [dx.view(*given[-1].shape[:rank], -1), *found]


def _outside_autocast(*args: Any) -> list[Tensor]:
    with full_precision(args[-1]):
        return _gradients(*args)


@differentiable(_gradients)
def _products(
    rank: int, x: Tensor, head_size: int | None, operands: tuple[Any, ...]
) -> tuple[tuple[Tensor, ...], Tensors]:
    rows, weights = x.reshape(-1, x.shape[-1]), operands[::2]
    shape = (*x.shape[:-1], -1) if head_size is None else (*x.shape[:-1], -1, head_size)
    pairs = zip(weights, operands[1::2], strict=True)
    results = tuple(F.linear(rows, weight, bias).view(*shape) for weight, bias in pairs)
    return results, (rows if any(weight.requires_grad for weight in weights) else None, *weights)
