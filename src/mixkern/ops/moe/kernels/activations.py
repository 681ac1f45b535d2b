"""The activations, for the products' epilogues, and their gradient."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._core.checks import GATES
from mixkern._device.arithmetic import gate_slope, narrow, relu, share
from mixkern._device.plans import launch
from mixkern.ops.moe import inputs
from mixkern.ops.moe.inputs import Activation
from mixkern.ops.moe.kernels.groups import find_tile, group_lanes, most_row_tiles

GPT_OSS_SLOPE = tl.constexpr(inputs.GPT_OSS_SLOPE)
# Four columns a thread, so that their gates and ups are one 16-byte load in the same thread.
ROWS, COLUMNS = tl.constexpr(4), tl.constexpr(256)


class Epilogue(NamedTuple):
    """What a product's kernel needs once it has its sums."""

    bias: Any
    out: Any
    kept: Any  # room for the activation's input, if the backward pass needs that
    limit: float


def limit_of(activation: Activation) -> float:
    return math.inf if activation.limit is None else activation.limit


@triton.constexpr_function
def in_halves(activation: str) -> bool:
    """Whether all the gates come first, and then all the ups."""
    return activation in GATES


@triton.jit
def marked(x: tl.tensor, floor: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """An infinity for each clamped value: once rounded, one near the limit would not tell."""
    return tl.where(x > limit, float("inf"), tl.where(x < floor, -float("inf"), x))


@triton.jit
def _factors(
    gate: tl.tensor, up: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The activation is the product of the first three. The second is a share of the last."""
    gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
    up = tl.maximum(tl.minimum(up, limit, tl.PropagateNan.ALL), -limit, tl.PropagateNan.ALL)
    logit = gate
    if ACTIVATION == "gpt_oss":
        up, logit = up + 1, gate * GPT_OSS_SLOPE
    return gate, share(logit, ACTIVATION), up, logit


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    gate, sigma, up, _ = _factors(gate, up, limit, ACTIVATION)
    return gate * sigma * up


def activation_gradient(
    dinner: Tensor,
    kept: Tensor,
    weights: Tensor,
    dout: Tensor,
    bias: Tensor | None,
    sizes: Tensor,
    activation: Activation,
) -> tuple[Tensor, Tensor]:
    dkept, dweights = torch.empty_like(kept), torch.empty_like(weights)
    (M, inner), E = dinner.shape, len(sizes)
    launch(
        activation_gradient_kernel,
        (most_row_tiles(M, E, ROWS.value),),
        dinner,
        kept,
        weights,
        dout,
        None if bias is None else bias.contiguous(),
        sizes,
        dkept,
        dweights,
        E,
        M,
        inner,
        dout.shape[1],
        limit_of(activation),
        activation.name,
        group_lanes(E),
        num_warps=8,
    )
    return dkept, dweights


@triton.jit(do_not_specialize=["E", "M"])
def activation_gradient_kernel(
    Inner: tl.tensor,
    Kept: tl.tensor,
    Weights: tl.tensor,
    Dout: tl.tensor,
    Bias: tl.tensor,
    Sizes: tl.tensor,
    Dkept: tl.tensor,
    Dweights: tl.tensor,
    E: tl.tensor,
    M: tl.tensor,
    width: tl.tensor,
    D: tl.tensor,
    limit: tl.tensor,
    ACTIVATION: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    tile = find_tile(Sizes, E, M, 1, ROWS, tl.arange(0, LANES))
    if tile.group >= E:
        return
    dtype: tl.constexpr = Inner.dtype.element_ty
    rows = (tile.row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    live = rows < tile.stop
    weights = tl.load(Weights + rows, live)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        at, mask = rows * width + columns, live & (columns < width)
        dinner = tl.load(Inner + at, mask, 0).to(tl.float32)
        if ACTIVATION == "relu2":
            x = relu(tl.load(Kept + at, mask, 0).to(tl.float32))
            inner = x * x
            tl.store(Dkept + at, narrow(2 * x * weights * dinner, dtype), mask)
        else:
            if ACTIVATION == "gpt_oss":
                both = 2 * first + tl.arange(0, 2 * COLUMNS)[None, :]
                kept_at, kept_mask = rows * 2 * width + both, live & (both < 2 * width)
                pairs = tl.reshape(tl.load(Kept + kept_at, kept_mask, 0), (ROWS, COLUMNS, 2))
                kept_gate, kept_up = tl.split(pairs.to(tl.float32))
            else:
                kept_at = at + rows * width
                kept_gate = tl.load(Kept + kept_at, mask, 0).to(tl.float32)
                kept_up = tl.load(Kept + kept_at + width, mask, 0).to(tl.float32)
            gate, sigma, up, logit = _factors(kept_gate, kept_up, limit, ACTIVATION)
            active, grad = gate * sigma, weights * dinner
            inner, slope = active * up, gate_slope(logit, sigma, ACTIVATION)
            dgate = tl.where(kept_gate == float("inf"), 0, grad * up * slope)
            dup = tl.where(tl.abs(kept_up) == float("inf"), 0, grad * active)
            if ACTIVATION == "gpt_oss":
                tl.store(Dkept + kept_at, narrow(tl.interleave(dgate, dup), dtype), kept_mask)
            else:
                tl.store(Dkept + kept_at, narrow(dgate, dtype), mask)
                tl.store(Dkept + kept_at + width, narrow(dup, dtype), mask)
        sums += inner * dinner
        tl.store(Inner + at, narrow(weights * inner, dtype), mask)
    if Bias is not None:
        for first in range(0, D, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)[None, :]
            bias = tl.load(Bias + tile.group.to(tl.int64) * D + columns, columns < D, 0)
            dout = tl.load(Dout + rows * D + columns, live & (columns < D), 0)
            sums += bias.to(tl.float32) * dout.to(tl.float32)
    tl.store(Dweights + rows, tl.sum(sums, 1, keep_dims=True), live)
