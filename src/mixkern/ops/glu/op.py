"""The gate's registered ops, and its autograd. The projection is PyTorch's on every backend."""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mixkern._core.autograd import Needs, Tensors, differentiable, empty_gradients, needed
from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.ops import define_op
from mixkern._core.portable import as_rows
from mixkern.ops.glu import portable
from mixkern.ops.glu.inputs import Glu


def _steps(call: Glu, backend: str) -> Any:
    """The module whose `forward` and `backward` take this call."""
    if not use_kernels("glu", backend, call.gate) or call.gate.numel() == 0:
        return portable
    return _kernels()


@functools.cache
def _kernels() -> Any:
    from mixkern.ops.glu.kernels import glu

    return glu


def _blank(call: Glu, backend: str) -> Tensor:
    width = call.gate.shape[-1] if call.weight is None else call.weight.shape[0]
    return call.gate.new_empty(*call.gate.shape[:-1], width)


@define_op("glu", fake=_blank, serves=["glu"])
def _forward(call: Glu, backend: str) -> Tensor:
    gate, up, weight, bias, activation = call
    inner = _steps(call, backend).forward(gate, up, activation)
    if weight is None:
        return inner
    # With a bias it is a view, which autograd would not let the caller change in place.
    return F.linear(inner, weight, None if bias is None else bias.to(inner.dtype)).detach()


@define_op("glu_backward", fake=empty_gradients)
def _backward(call: Glu, backend: str, needs: Needs, dy: Tensor) -> list[Tensor]:
    (gate, up, weight, _, activation), steps = call, _steps(call, backend)
    dgate = dup = dweight = dbias = None
    if needs[0] or needs[1]:
        # The projection's input takes the place of its gradient, which is our own buffer.
        inner = dy if weight is None else dy @ weight
        dgate, dup = steps.backward(gate, up, activation, inner, needs[2])
    elif needs[2]:
        inner = steps.forward(gate, up, activation)
    if needs[2]:
        dweight = as_rows(dy).T @ as_rows(inner)
    if needs[3]:
        dbias = as_rows(dy).sum(0, dtype=wide(dy.dtype))
    return needed((dgate, dup, dweight, dbias), call.inputs, needs)


@differentiable(_backward)
def gated(call: Glu, backend: str) -> tuple[Tensor, Tensors]:
    return _forward(call, backend), ()
