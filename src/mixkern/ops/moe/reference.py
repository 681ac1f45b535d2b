"""The definitions, in float64, one group at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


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
    def linear(x: Tensor, w: Tensor, bias: Tensor | None, e: int) -> Tensor:
        product = _Fp8Product.apply(x, w[e].double()) if fp8 else x @ w[e].double().T
        return product if bias is None else product + bias[e].double()

    hidden = hidden.double()
    out = torch.zeros_like(hidden)
    for e in range(len(w_up)):
        tokens, choices = torch.where(expert_ids == e)
        inner = _activate(linear(hidden[tokens], w_up, b_up, e), activation, limit)
        weights = expert_weights[tokens, choices, None].double()
        out = out.index_add(0, tokens, weights * linear(inner, w_down, b_down, e))
    return out


def _activate(x: Tensor, activation: str, limit: float | None) -> Tensor:
    if activation == "relu2":
        return x.relu() ** 2
    gate, up = x.tensor_split(2, 1) if activation == "swiglu" else (x[:, ::2], x[:, 1::2])
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swiglu":
        return F.silu(gate) * up
    return gate * (1.702 * gate).sigmoid() * (up + 1)


class _Fp8Product(torch.autograd.Function):
    """x · wᵀ. It and x's gradient are products of FP8 operands; w's gradient is not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor) -> Tensor:
        ctx.save_for_backward(x, w)
        return _in_fp8(x, 1) @ _in_fp8(w, 128).T

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor]:
        x, w = ctx.saved_tensors
        return _in_fp8(dout, 1) @ _in_fp8(w, 128), dout.T @ x


def _in_fp8(x: Tensor, rows: int) -> Tensor:
    """Round to E4M3, with a power of two as the scale of each block of `rows` × 128."""
    padded = F.pad(x, (0, -x.shape[1] % 128, 0, -x.shape[0] % rows))
    blocks = padded.reshape(len(padded) // rows, rows, padded.shape[1] // 128, 128)
    amax = blocks.abs().amax((1, 3), keepdim=True)
    scale = torch.where(amax == 0, 1, (448 / amax).log2().floor().exp2())
    rounded = (blocks * scale).to(torch.float8_e4m3fn).double() / scale
    return rounded.reshape(padded.shape)[: x.shape[0], : x.shape[1]]
