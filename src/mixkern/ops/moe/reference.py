"""The definitions, in float64, one group at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.reference import in_fp8


def grouped_matmul(x: Tensor, w: Tensor, group_sizes: Tensor, bias: Tensor | None) -> Tensor:
    x, w = x.double(), w.double()
    out, start = x.new_zeros(len(x), w.shape[1]), 0
    for e, size in enumerate(group_sizes.tolist()):
        rows = slice(start, start + size)
        out[rows] = x[rows] @ w[e].T + (0 if bias is None else bias[e].double())
        start += size
    return out


def moe_experts(
    hidden: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    activation: str,
    limit: float | None,
    fp8: bool,
) -> Tensor:
    def linear(x: Tensor, w: Tensor, bias: Tensor | None, e: int, gain: Tensor) -> Tensor:
        product = _Fp8Product.apply(x, w[e].double(), gain) if fp8 else gain * x @ w[e].double().T
        return product if bias is None else product + gain * bias[e].double()

    hidden = hidden.double()
    out = hidden.masked_fill(hidden.new_ones((), dtype=torch.bool), 0)  # differentiable, for E = 0
    for e in range(len(w_up)):
        tokens, choices = torch.where(expert_ids == e)
        weights = expert_weights[tokens, choices, None].double()
        up = linear(hidden[tokens], w_up, b_up, e, torch.ones_like(weights))
        down = linear(_activate(up, activation, limit), w_down, b_down, e, weights)
        out = out.index_add(0, tokens, down)
    return out


def _activate(x: Tensor, activation: str, limit: float | None) -> Tensor:
    if activation == "relu2":
        return x.relu() ** 2
    gate, up = (x[:, ::2], x[:, 1::2]) if activation == "gpt_oss" else x.tensor_split(2, 1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "gpt_oss":
        return gate * (1.702 * gate).sigmoid() * (up + 1)
    if activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="none" if activation == "gelu" else "tanh") * up


class StraightThrough(torch.autograd.Function):
    """Quantized `values` in the place of x, which gets their gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
        return dout, None


class _Fp8Product(torch.autograd.Function):
    """gain · x · wᵀ. It and the gradients of x and gain come from FP8 products; w's does not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, gain: Tensor) -> Tensor:
        ctx.save_for_backward(x, w, gain)
        return gain * in_fp8(x, 1) @ in_fp8(w, 128).T

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, w, gain = ctx.saved_tensors
        dx = in_fp8(dout, 1) @ in_fp8(w, 128)
        return gain * dx, dout.T @ (gain * x), (x * dx).sum(1, keepdim=True)
