"""The projections as separate steps, with PyTorch's products."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.backends import Backend
from mixkern._core.checks import wide
from mixkern._core.portable import widened
from mixkern.ops.glu import glu
from mixkern.ops.linear_step.inputs import Linear
from mixkern.ops.norm import rms_norm
from mixkern.ops.quant.operands import Operand
from mixkern.ops.quant.portable_operands import bands

Multiply = Callable[[Tensor, Operand, Tensor | None], Tensor]


def forward(call: Linear, backend: Backend, multiply: Multiply | None = None) -> Tensor:
    """`backend` is that of the norm and the gate, and `multiply` takes each packed weight."""
    x = normed(call, backend)
    biases = widened(x.dtype, *call.biases)
    if call.format.scaling:
        pairs = zip(call.packed, biases, strict=True)
        parts = [(multiply or _in_bands)(x, w, bias) for w, bias in pairs]
    else:
        parts = [F.linear(x, w, bias) for w, bias in zip(call.weights, biases, strict=True)]
    if call.activation:
        out = glu(parts[0], parts[1], activation=call.activation, backend=backend)
    else:
        out = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
    return out if call.residual is None else out.add_(call.residual)


def normed(call: Linear, backend: Backend) -> Tensor:
    if call.norm_weight is None:
        return call.x
    return rms_norm(call.x, call.norm_weight, eps=call.eps, offset=call.offset, backend=backend)


def _in_bands(x: Tensor, w: Operand, bias: Tensor | None) -> Tensor:
    rows = x.to(wide(x.dtype))
    out = rows.new_zeros(*x.shape[:-1], len(w.data))
    for band, values in bands(w):
        out[..., band] = F.linear(rows, values.to(rows.dtype))
    return (out if bias is None else out.add_(bias)).to(x.dtype)
