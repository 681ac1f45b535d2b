"""The norms in plain PyTorch, a block of rows at a time."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.autograd import Gradients
from mixkern._core.checks import wide
from mixkern._core.portable import as_rows, runs, silu_slope, through_unit_rms, unit_rms, widened
from mixkern.ops.norm.inputs import Norm

BLOCK = 1 << 20  # elements


def forward(call: Norm, residual: Tensor | None) -> tuple[Tensor, ...]:
    if residual is not None:
        total = torch.add(call.x, residual, out=call.x.new_empty(call.x.shape))
        return *forward(call._replace(x=total), None), total
    x, gains = call.x, _gains(call)
    if 0 < x.numel() <= BLOCK:
        y = _normalize(call, gains, *widened(wide(x.dtype), x, call.z))
        return (y.to(x.dtype).contiguous(),)
    y = x.new_empty(x.shape)
    for rows, *block in _blocks(x, call.z):
        as_rows(y)[rows] = _normalize(call, gains, *block)
    return (y,)


def backward(call: Norm, weight_learns: bool, dy: Tensor, dtotal: Tensor | None) -> Gradients:
    gains, gate_last = _gains(call), call.options.norm_before_gate
    dx = call.x.new_empty(call.x.shape)
    dweight = torch.zeros_like(gains) if weight_learns else None
    dz = None if call.z is None else torch.empty_like(dx)
    for rows, x, z, grad, passed in _blocks(call.x, call.z, dy, dtotal):
        gate = 1.0 if z is None else _gate(call, z)
        before, after = (1.0, gate) if gate_last else (gate, 1.0)
        normed, scale = _normed(call, x * before)
        if dweight is not None:
            dweight += (grad * after * normed).sum(0)
        dnormed, groups = (_groups(call, v) for v in (grad * after * gains, normed))
        dgated = through_unit_rms(dnormed, groups, scale.view(*groups.shape[:2], 1)).flatten(1)
        as_rows(dx)[rows] = dgated * before if passed is None else dgated + passed
        if dz is not None:
            dgate = grad * normed * gains if gate_last else dgated * x
            slope = gate * (1 - gate) if call.options.sigmoid else silu_slope(z)
            as_rows(dz)[rows] = dgate * slope
    return dx, dweight, dz


def _normalize(call: Norm, gains: Any, x: Tensor, z: Tensor | None) -> Tensor:
    if z is None:
        return _normed(call, x)[0] * gains
    if call.options.norm_before_gate:
        return _normed(call, x)[0] * gains * _gate(call, z)
    return _normed(call, x * _gate(call, z))[0] * gains


def _gate(call: Norm, z: Tensor) -> Tensor:
    return z.sigmoid() if call.options.sigmoid else F.silu(z)


def _gains(call: Norm) -> Any:
    if call.weight is None:
        return 1.0
    (weight,), offset = widened(wide(call.x.dtype), call.weight), call.options.offset
    return weight + offset if offset else weight


def _blocks(x: Tensor, *others: Tensor | None) -> Iterator[tuple[Any, ...]]:
    """Some rows, and each tensor's values in them, widened."""
    flat = [None if v is None else as_rows(v) for v in (x, *others)]
    for rows in runs(0, x.shape[:-1].numel(), BLOCK // max(x.shape[-1], 1) + 1):
        yield rows, *(None if v is None else v[rows].to(wide(x.dtype)) for v in flat)


def _groups(call: Norm, x: Tensor) -> Tensor:
    return x.unflatten(-1, (x.shape[-1] // call.size, call.size))


def _normed(call: Norm, x: Tensor) -> tuple[Tensor, Tensor]:
    if call.size == x.shape[-1]:
        return unit_rms(x, call.options.eps)
    normed, scale = unit_rms(_groups(call, x), call.options.eps)
    return normed.flatten(-2), scale
