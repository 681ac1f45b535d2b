"""A chunk's losses, and in place of its logits their gradient. A program takes whole rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import LN2, LOG2E, narrow
from mixkern._device.plans import launch
from mixkern._device.softmax import LOWEST, tanh
from mixkern.ops.cross_entropy.inputs import Loss
from mixkern.ops.cross_entropy.kernels.configs import Tiles


@triton.jit
def _logits(
    stored: tl.tensor,
    Bias: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The logits in base 2, and the soft cap's slope."""
    x = stored.to(tl.float32)
    if Bias is not None:
        x += tl.load(Bias + columns, real).to(tl.float32)
    if softcap is None:
        return x * (scale * LOG2E), 1.0
    else:
        capped = tanh(x * (scale / softcap), stored.dtype != tl.bfloat16)
        return capped * (softcap * LOG2E), 1.0 - capped * capped


@triton.jit
def _add_tile(state: tl.tuple, z: tl.tensor, real: tl.tensor) -> tl.tuple:
    """Each group of 8 columns has its own running maximum, so threads need not meet in the loop."""
    peak, total, summed = state
    if real is None:
        summed += tl.sum(z, 1)
    else:
        summed += tl.sum(tl.where(real, z, 0.0), 1)
        z = tl.where(real, z, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(z, 1))
    total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(z - new_peak[:, None]), 1)
    return new_peak, total, summed


@triton.jit
def _gradient(z: tl.tensor, slope: tl.tensor, row: tl.tuple, target: tl.tensor) -> tl.tensor:
    """`target` is what the label and the smoothing ask of these probabilities."""
    peak, inverse, factor = row
    if target is None:
        return tl.exp2(z - peak) * (inverse * factor) * slope
    else:
        return (tl.exp2(z - peak) * inverse - target) * factor * slope


@triton.jit(do_not_specialize=["count", "ignore_index"])
def softmax_kernel(
    Logits: tl.tensor,
    Bias: tl.tensor,
    Labels: tl.tensor,
    Factors: tl.tensor,
    Losses: tl.tensor,
    count: tl.tensor,
    V: tl.tensor,
    pitch: tl.tensor,
    ignore_index: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    smoothing: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = Logits.dtype.element_ty
    GROUPS: tl.constexpr = COLUMNS // 8
    tile = tl.arange(0, GROUPS)[:, None] * 8 + tl.arange(0, 8)[None, :]
    whole = V // COLUMNS * COLUMNS
    # Only the last tile is masked, and by the pitch, so that its accesses stay wide at any V.
    edge = whole + tile
    even = None if smoothing is None else smoothing / V
    for row in range(tl.program_id(0), count, tl.num_programs(0)):
        Row = Logits + tl.cast(row, tl.int64) * pitch
        label = tl.load(Labels + row).to(tl.int64)
        if label == ignore_index:
            tl.store(Losses + row, 0.0)
            if Factors is not None:
                for start in range(0, pitch, COLUMNS):
                    tl.store(Row + start + tile, tl.zeros(tile.shape, dtype), start + tile < pitch)
        else:
            known = (label >= 0) & (label < V)
            label = tl.where(known, label, 0)
            chosen, chosen_slope = _logits(tl.load(Row + label), Bias, label, None, scale, softcap)

            zeros = tl.zeros((GROUPS,), tl.float32)
            state = tl.full((GROUPS,), LOWEST, tl.float32), zeros, zeros
            for start in range(0, whole, COLUMNS):
                columns = start + tile
                z, slope = _logits(tl.load(Row + columns), Bias, columns, None, scale, softcap)
                state = _add_tile(state, z, None)
            stored = tl.load(Row + edge, edge < pitch)
            z, slope = _logits(stored, Bias, edge, edge < V, scale, softcap)
            peaks, totals, sums = _add_tile(state, z, edge < V)
            peak = tl.max(peaks)
            total = tl.sum(totals * tl.exp2(peaks - peak))
            gap, target = peak - chosen, 1.0
            if smoothing is not None:
                gap = (1.0 - smoothing) * gap + smoothing * (peak - tl.sum(sums) / V)
                target = 1.0 - smoothing + even
            tl.store(Losses + row, tl.where(known, gap * LN2 + tl.log(total), float("nan")))

            if Factors is not None:
                sums_of = peak, 1.0 / total, tl.where(known, tl.load(Factors + row), float("nan"))
                tl.debug_barrier()  # every thread has read the label's logit
                tl.store(
                    Row + edge, narrow(_gradient(z, slope, sums_of, even), dtype), edge < pitch
                )
                for done in range(0, whole, COLUMNS):  # backwards: L2 holds what was read last
                    columns = whole - COLUMNS - done + tile
                    stored = tl.load(Row + columns, eviction_policy="evict_first")
                    z, slope = _logits(stored, Bias, columns, None, scale, softcap)
                    gradient = narrow(_gradient(z, slope, sums_of, even), dtype)
                    tl.store(Row + columns, gradient, eviction_policy="evict_first")
                tl.debug_barrier()
                tl.store(
                    Row + label, narrow(_gradient(chosen, chosen_slope, sums_of, target), dtype)
                )


def losses_and_gradient(
    call: Loss, rows: slice, logits: Tensor, losses: Tensor, factors: Tensor | None, tiles: Tiles
) -> None:
    """`factors` scale each token's gradient. Without them, the logits stay as they are."""
    launch(
        softmax_kernel,
        (min(tiles.programs, len(logits)),),
        *(logits, call.bias, call.labels[rows].to(torch.int64).contiguous()),
        *(None if factors is None else factors[rows], losses[rows]),
        *(len(logits), logits.shape[1], tiles.pitch, call.ignore_index),
        *(call.scale, call.softcap, call.smoothing or None, tiles.columns),
        num_warps=tiles.warps,
    )
