"""The rotation in plain PyTorch, a block of tokens at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mixkern._core.autograd import Gradients
from mixkern._core.checks import wide
from mixkern._core.portable import as_rows, block_elements, runs, through_unit_rms, unit_rms
from mixkern.ops.rotary.inputs import Rotary, Turn


def forward(call: Rotary) -> tuple[Tensor, Tensor]:
    return _forward(call.q, call.q_weight, call.turn), _forward(call.k, call.k_weight, call.turn)


def backward(
    call: Rotary, q: Tensor | None, k: Tensor | None, q_learns: bool, k_learns: bool
) -> Gradients:
    dq, dq_weight = _backward(call.q, q, call.q_weight, q_learns, call.turn)
    dk, dk_weight = _backward(call.k, k, call.k_weight, k_learns, call.turn)
    return dq, dk, dq_weight, dk_weight


def _forward(x: Tensor, weight: Tensor | None, turn: Turn) -> Tensor:
    y = x.new_empty(x.shape)
    for tokens, values, cos, sin in _blocks(x, turn):
        if weight is not None:
            values = unit_rms(values, turn.eps)[0] * (weight.to(values.dtype) + turn.offset)
        y[..., tokens, :, :] = _turned(values, cos, sin, turn.interleaved)
    return y


def _backward(
    dy: Tensor, x: Tensor | None, weight: Tensor | None, learns: bool, turn: Turn
) -> tuple[Tensor, Tensor | None]:
    dx = dy.new_empty(dy.shape)
    dweight = dy.new_zeros(dy.shape[-1], dtype=wide(dy.dtype)) if learns else None
    for tokens, grad, cos, sin in _blocks(dy, turn):
        grad = _turned(grad, cos, -sin, turn.interleaved)
        if x is not None and weight is not None:
            normed, scale = unit_rms(x[..., tokens, :, :].to(grad.dtype), turn.eps)
            if dweight is not None:
                dweight += as_rows(grad * normed).sum(0)
            grad = through_unit_rms(grad * (weight.to(grad.dtype) + turn.offset), normed, scale)
        dx[..., tokens, :, :] = grad
    return dx, dweight


def _blocks(x: Tensor, turn: Turn) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Some tokens, and their heads, cosines and sines, widened."""
    T, dtype = x.shape[-3], wide(x.dtype)
    for tokens in runs(0, T, block_elements(x) * T // max(x.numel(), 1)):
        cos, sin = (v[..., tokens, None, :].to(dtype) for v in (turn.cos, turn.sin))
        yield tokens, x[..., tokens, :, :].to(dtype), cos, sin


def _turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    R = 2 * cos.shape[-1]
    first = slice(0, R, 2) if interleaved else slice(R // 2)
    second = slice(1, R, 2) if interleaved else slice(R // 2, R)
    out = torch.empty_like(x)
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    out[..., R:] = x[..., R:]
    return out
