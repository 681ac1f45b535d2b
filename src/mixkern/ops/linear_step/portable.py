"""The projections as separate steps, with PyTorch's products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.backends import Backend
from mixkern.ops.glu import glu
from mixkern.ops.linear_step.inputs import Linear
from mixkern.ops.norm import rms_norm


def forward(call: Linear, backend: Backend) -> Tensor:
    """`backend` is that of the norm and the gate."""
    x = normed(call, backend)
    parts = [
        F.linear(x, weight, None if bias is None else bias.to(x.dtype))
        for weight, bias in zip(call.weights, call.biases, strict=True)
    ]
    if call.activation:
        out = glu(parts[0], parts[1], activation=call.activation, backend=backend)
    else:
        out = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
    return out if call.residual is None else out.add_(call.residual)


def normed(call: Linear, backend: Backend) -> Tensor:
    if call.norm_weight is None:
        return call.x
    return rms_norm(call.x, call.norm_weight, eps=call.eps, offset=call.offset, backend=backend)
