"""The gated norm in plain PyTorch, a block of rows at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.autograd import Gradients
from mixkern._core.checks import wide
from mixkern._core.portable import silu_slope
from mixkern.ops.norm.inputs import Norm

BLOCK = 1 << 20  # elements


def forward(call: Norm) -> Tensor:
    y, weight = call.x.new_empty(call.x.shape), call.weight.to(wide(call.x.dtype))
    for rows, x, z in _blocks(call):
        if z is None:
            y[rows] = _normed(call, x)[0] * weight
        elif call.norm_before_gate:
            y[rows] = _normed(call, x)[0] * weight * F.silu(z)
        else:
            y[rows] = _normed(call, x * F.silu(z))[0] * weight
    return y


def backward(call: Norm, dy: Tensor) -> Gradients:
    weight = call.weight.to(wide(call.x.dtype))
    dx, dweight = call.x.new_empty(call.x.shape), torch.zeros_like(weight)
    dz = None if call.z is None else torch.empty_like(dx)
    for rows, x, z in _blocks(call):
        gate = 1.0 if z is None else F.silu(z)
        before, after = (1.0, gate) if call.norm_before_gate else (gate, 1.0)
        grad, (normed, scale) = dy[rows].to(x.dtype), _normed(call, x * before)
        dweight += (grad * after * normed).sum(0)
        dnormed, groups = (_groups(call, v) for v in (grad * after * weight, normed))
        dgated = ((dnormed - groups * (dnormed * groups).mean(-1, keepdim=True)) * scale).flatten(1)
        dx[rows] = dgated * before
        if z is not None and dz is not None:
            dgate = grad * normed * weight if call.norm_before_gate else dgated * x
            dz[rows] = dgate * silu_slope(z)
    return dx, dweight, dz


def _blocks(call: Norm) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    (count, width), dtype = call.x.shape, wide(call.x.dtype)
    step = BLOCK // max(width, 1) + 1
    for start in range(0, count, step):
        rows = slice(start, start + step)
        yield rows, call.x[rows].to(dtype), None if call.z is None else call.z[rows].to(dtype)


def _groups(call: Norm, x: Tensor) -> Tensor:
    return x.unflatten(1, (x.shape[1] // call.size, call.size))


def _normed(call: Norm, x: Tensor) -> tuple[Tensor, Tensor]:
    groups = _groups(call, x)
    scale = (groups.square().mean(-1, keepdim=True) + call.eps).rsqrt()
    return (groups * scale).flatten(1), scale
