"""The torch backend of `copies`, one matrix at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.portable import block_elements, runs
from mixkern.ops.quant import portable
from mixkern.ops.quant.recipe import Recipe


def write(
    x: Tensor,
    dtype: torch.dtype,
    recipes: tuple[Recipe, Recipe],
    rowwise: tuple[Tensor, Tensor] | None,
    columnwise: tuple[Tensor, Tensor] | None,
    fingerprints: Tensor | None = None,
) -> None:
    """Quantize x, a matrix or a stack of them, as if it had first been cast to `dtype`.

    `fingerprints`, int64 with an entry for each block of 128 × 128 and zeros at first, stands for
    the values that the copies hold. Whatever still matches it is not quantized again.
    """
    if x.ndim == 3:
        for e, member in enumerate(x):
            own = [copy and (copy[0][e], copy[1][e]) for copy in (rowwise, columnwise)]
            found = None if fingerprints is None else fingerprints[e]
            write(member, dtype, recipes, own[0], own[1], found)
        return
    if x.numel() == 0:
        return
    if fingerprints is not None:
        fingerprint = _fingerprint(x)
        if fingerprints[0, 0] == fingerprint:
            return
        fingerprints.zero_()  # in case this call is interrupted
    x = x.to(dtype)
    if rowwise:
        portable.quantize(x, recipes[0], *rowwise, None, None, None)
    if columnwise:
        data, scales = columnwise
        if rowwise and recipes[0].square and recipes[0] == recipes[1]:
            data.copy_(F.pad(rowwise[0].T, (0, data.shape[1] - len(x))))
            scales.copy_(rowwise[1].T)
        else:
            data[:, len(x) :] = 0
            portable.quantize(x.T, recipes[1], data[:, : len(x)], scales, None, None, None)
    if fingerprints is not None:
        fingerprints.fill_(fingerprint)


def _fingerprint(x: Tensor) -> Tensor:
    """A sum of x's bits, each times random odd keys of its row and column. It is never zero."""
    M, pieces = len(x), x.shape[1] * x.element_size() // 2
    generator = torch.Generator().manual_seed(0)
    keys = torch.randint(2**63 - 1, (M + pieces,), generator=generator, device="cpu") | 1
    keys, sums = keys.to(x.device), []
    for rows in runs(0, M, block_elements(x) // pieces):
        bits = x[rows].clone(memory_format=torch.contiguous_format).view(torch.int16)
        sums.append((bits * keys[M:]).sum(1))
    total = (torch.cat(sums) * keys[:M]).sum()
    return total.masked_fill(total == 0, 1)
