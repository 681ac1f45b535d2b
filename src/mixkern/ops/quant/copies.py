"""A matrix and its transpose in block-scaled E4M3, as training needs them, from one read.

FP8 tensor cores sum only along rows, so a product over a matrix's columns needs a second copy.
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from mixkern._device.plans import allocate
from mixkern.ops.quant import portable_copies
from mixkern.ops.quant.recipe import BLOCK, Recipe


class Copy(NamedTuple):
    data: Tensor  # uint8 (..., rows, columns)
    scales: Tensor  # float32 (..., blocks down, blocks across), which multiply the payloads


class Copies(NamedTuple):
    """A weight's, in blocks of 128 × 128, which hold the same values in both."""

    rowwise: Copy
    columnwise: Copy


def writer(on_kernels: bool) -> ModuleType:
    """The kernel or the torch backend: two modules with the same `write`."""
    if not on_kernels:
        return portable_copies
    from mixkern.ops.quant.kernels import copies

    return copies


def empty_rowwise(x: Tensor, recipe: Recipe) -> Copy:
    return _empty(x, x.shape[-2], x.shape[-1], recipe)


def empty_columnwise(x: Tensor, recipe: Recipe) -> Copy:
    """Its rows are padded to whole blocks, so that they are aligned whatever x's height is."""
    return _empty(x, x.shape[-1], (x.shape[-2] + BLOCK - 1) // BLOCK * BLOCK, recipe)


def unpadded(copy: Copy, columns: int) -> Copy:
    return copy if copy.data.shape[-1] == columns else Copy(copy.data[..., :columns], copy.scales)


def is_transposed(x: Tensor) -> bool:
    """Whether it is the quicker to read `x.mT`."""
    return x.stride(-2) == 1 and x.stride(-1) > 1


def _empty(x: Tensor, rows: int, columns: int, recipe: Recipe) -> Copy:
    stack = x.shape[:-2]
    data = allocate(x, *stack, rows, columns, dtype=torch.uint8)
    down, across = recipe.scale_shape((rows, columns))
    if recipe.square:
        return Copy(data, allocate(x, *stack, down, across, dtype=torch.float32))
    return Copy(data, allocate(x, *stack, across, down, dtype=torch.float32).mT)  # as cuBLAS reads
