"""The gate in plain PyTorch, a block of rows at a time."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from mixkern._core.checks import wide
from mixkern._core.portable import activated, as_rows, block_elements, runs, through_activation


def forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    inner = gate.new_empty(gate.shape)
    for rows, gates, ups in _blocks(gate, up):
        as_rows(inner)[rows] = activated(gates, activation) * ups
    return inner


def backward(
    gate: Tensor, up: Tensor, activation: str, dinner: Tensor, recompute: bool
) -> tuple[Tensor, Tensor]:
    """With `recompute`, the forward pass's result overwrites dinner, which is contiguous."""
    dgate, dup = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    for rows, gates, ups, grad in _blocks(gate, up, dinner):
        opened = activated(gates, activation)
        as_rows(dgate)[rows] = through_activation(grad * ups, gates, activation)
        as_rows(dup)[rows] = grad * opened
        if recompute:
            as_rows(dinner)[rows] = opened * ups
    return dgate, dup


def _blocks(*tensors: Tensor) -> Iterator[tuple[Any, ...]]:
    """Some rows, and each tensor's values in them, widened."""
    flat = [as_rows(x) for x in tensors]
    count, width = flat[0].shape
    for rows in runs(0, count, block_elements(flat[0]) // max(width, 1)):
        yield rows, *(x[rows].to(wide(x.dtype)) for x in flat)
