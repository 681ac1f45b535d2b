"""The registered ops. Each works on a group's flat buffers; a lone tensor is a group of one."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mixkern._core.backends import use_kernels
from mixkern._core.ops import define_op
from mixkern.ops.quant import portable, portable_operands, reference
from mixkern.ops.quant.operands import Operand
from mixkern.ops.quant.recipe import Recipe, size, split
from mixkern.ops.quant.rows import offsets_of


class Runs(NamedTuple):
    sizes: Tensor
    offsets: Tensor
    transposed: bool


def quantize(
    tensors: Sequence[Tensor],
    recipe: Recipe,
    backend: str,
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    scale: Tensor | None,
    seed: Tensor | None,
    group_sizes: Tensor | None = None,
    row_offsets: Tensor | None = None,
    transposed: bool = False,
) -> None:
    """Write checked tensors into the buffers. `scale` is the stored one of delayed scaling.

    With `group_sizes`, the members are runs of the one tensor's rows, or their transposes. Then
    `row_offsets` is written too, and whatever they leave of the buffers is zeroed.
    """
    runs = None
    if group_sizes is not None and row_offsets is not None:
        runs = Runs(group_sizes, row_offsets, transposed)
    with torch.no_grad():
        _quantize(
            data, scale_inv, amax, scale, seed, tensors, runs, recipe, backend, is_compiling()
        )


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
    options = dtype, backend, is_compiling(), Recipe(*recipe.format)
    return split(_dequantize(data, scale_inv, amax, rows, columns, *options), shapes)


@define_op(
    "quantize",
    fake=lambda *_: None,
    mutates=["data", "scale_inv", "amax", "runs.offsets"],
    serves=["quantize"],
)
def _quantize(
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    scale: Tensor | None,
    seed: Tensor | None,
    tensors: Sequence[Tensor],
    runs: Runs | None,
    recipe: Recipe,
    backend: str,
    compiled: bool,
) -> None:
    first = tensors[0]
    if use_kernels("quantize", backend, first):
        from mixkern.ops.quant.kernels import quantize as kernels
        from mixkern.ops.quant.kernels import tables

        if runs is None:
            tiling = tables.tile_tensors(tensors, recipe, compiled)
        else:
            buffers = data, scale_inv, runs.offsets
            tiling = tables.tile_runs(first, runs.sizes, runs.transposed, recipe, *buffers)
        kernels.quantize(first, tiling, recipe, data, scale_inv, amax, scale, seed)
        return

    if runs is not None:
        runs.offsets.copy_(offsets_of(runs.sizes, len(first)))
        tensors = [first[start:end] for start, end in itertools.pairwise(runs.offsets.tolist())]
        tensors = [x.T for x in tensors] if runs.transposed else tensors
        data.zero_()
        scale_inv.zero_()
    generator = None if seed is None else torch.Generator(first.device).manual_seed(int(seed))
    one = reference.quantize if backend == "reference" else portable.quantize
    members = recipe.members([x.shape for x in tensors], data, scale_inv, amax)
    for i, (x, views) in enumerate(zip(tensors, members, strict=True)):
        one(x, recipe, *views, None if scale is None else scale[i : i + 1], generator)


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


@define_op("dequantize", fake=_values, serves=["dequantize"])
def _dequantize(
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    rows: Sequence[int],
    columns: Sequence[int],
    dtype: torch.dtype,
    backend: str,
    compiled: bool,
    recipe: Recipe,
) -> Tensor:
    """The members' values, back to back."""
    shapes = list(zip(rows, columns, strict=True))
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


def _empty_values(w: Operand, dtype: torch.dtype, backend: str) -> Tensor:
    return w.data.new_empty(*w.data.shape[:-1], w.columns, dtype=dtype)


@define_op("expand", fake=_empty_values)
def expand(w: Operand, dtype: torch.dtype, backend: str) -> Tensor:
    """The values of a packed weight."""
    if not (
        use_kernels("dequantize", backend, w.data.new_empty(0, dtype=dtype)) and w.data.numel()
    ):
        return portable_operands.expand(w, dtype)
    from mixkern.ops.quant.kernels import expand as kernels

    return kernels.expand(w, dtype)
