"""The torch backend's reading of a quantized operand, in bands of rows that stay in the cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mixkern.ops.quant.operands import BLOCK_COLUMNS, Operand, member
from mixkern.ops.quant.portable import decode, decode_e8m0

BAND_ELEMENTS = 1 << 20


def bands(w: Operand) -> Iterator[tuple[slice, Tensor]]:
    """Runs of one matrix's rows, each with its values in float32."""
    (scaling, element, factor), N, K = w.format, len(w.data), w.columns
    if not N * K:
        return
    table, factors = _table(element, w.data.device), None
    if w.factors is not None:
        factors = w.factors.float() / 2688 if factor == "amax" else w.factors.float()
        factors = factors.repeat_interleave(N // len(factors))[:, None]
    height = max(BAND_ELEMENTS // (128 * K), 1) * 128
    for top in range(0, N, height):
        rows = slice(top, top + height)
        values = table.index_select(0, w.data[rows].flatten().int()).view(-1, K)
        if w.scales is not None:
            tall = 128 if scaling == "square" else 1
            scales = _scales(w.scales[top // tall : (top + height) // tall], scaling)
            scales = scales.repeat_interleave(tall, 0)[: len(values)]
            _scale_blocks(values, scales, BLOCK_COLUMNS[scaling])
        if factors is not None:
            (values.div_ if factor == "divisor" else values.mul_)(factors[rows])
        yield rows, values


def expand(w: Operand, dtype: torch.dtype) -> Tensor:
    """The values of one matrix, or of several."""
    out = w.data.new_empty(*w.data.shape[:-1], w.columns, dtype=dtype)
    for index in range(len(out)) if out.ndim == 3 else [None]:
        matrix, one = (out, w) if index is None else (out[index], member(w, index))
        for rows, values in bands(one):
            matrix[rows] = values
    return out


def _table(element: str, device: torch.device) -> Tensor:
    """Each byte's value, or its two values."""
    every = torch.arange(256, dtype=torch.int32, device=device)
    if element in ("e4m3", "e5m2"):
        return decode(every, element)
    nibbles = torch.stack([every & 15, every >> 4], 1)
    return (nibbles - 8).float() if element == "int4" else decode(nibbles, element)


def _scales(stored: Tensor, scaling: str) -> Tensor:
    if stored.dtype != torch.uint8:
        return stored.float()
    return decode(stored, "e4m3") if scaling == "nvfp4" else decode_e8m0(stored)


def _scale_blocks(values: Tensor, scales: Tensor, block: int) -> None:
    whole = values.shape[1] // block
    values[:, : whole * block].unflatten(1, (whole, block)).mul_(scales[:, :whole, None])
    if whole < scales.shape[1]:
        values[:, whole * block :] *= scales[:, whole:]
