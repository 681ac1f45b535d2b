"""The norms' registered ops, and their autograd."""

import functools
from typing import Any

from torch import Tensor

from mixkern._core.autograd import Needs, Tensors, differentiable, empty_gradients, needed
from mixkern._core.backends import use_kernels
from mixkern._core.ops import define_op
from mixkern.ops.norm import portable
from mixkern.ops.norm.inputs import Norm, Options

MAX_GROUP = 32768  # the kernels keep a whole group in registers


def _steps(call: Norm, backend: str) -> Any:
    """The module whose `forward` and `backward` take this call."""
    if call.options.group_size is None:
        fits = use_kernels("rms_norm", backend, call.x, {"width": call.size})
    else:
        fits = use_kernels("gated_rms_norm", backend, call.x, {"group_size": call.size})
    if not fits or call.x.numel() == 0:
        return portable
    return _kernels()


@functools.cache
def _kernels() -> Any:
    from mixkern.ops.norm.kernels import norm

    return norm


def _blank(call: Norm, *_: Any) -> Tensor:
    return call.x.new_empty(call.x.shape)


@define_op("norm", fake=_blank, serves=["gated_rms_norm"], limits={"group_size": MAX_GROUP})
def _forward(call: Norm, backend: str) -> Tensor:
    return _steps(call, backend).forward(call, None)[0]


@define_op(
    "residual_norm",
    fake=lambda call, *_: (_blank(call), _blank(call)),
    serves=["rms_norm"],
    limits={"width": MAX_GROUP},
)
def _forward_of_sum(call: Norm, residual: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return _steps(call, backend).forward(call, residual)


@define_op("norm_backward", fake=empty_gradients)
def _backward(
    call: Norm, backend: str, needs: Needs, dy: Tensor, dtotal: Tensor | None
) -> list[Tensor]:
    return needed(_steps(call, backend).backward(call, needs[1], dy, dtotal), call.inputs, needs)


def _gradients(
    options: Options,
    backend: str,
    needs: Needs,
    x: Tensor,
    weight: Tensor | None,
    z: Tensor | None,
    dy: Tensor,
    dtotal: Tensor | None = None,
) -> list[Tensor]:
    """The residual and x share one gradient, which an op could not return twice."""
    wanted = needs[0] or needs[1], needs[2], needs[3]
    found = _backward(Norm(x, weight, z, options), backend, wanted, dy, dtotal)
    return [found[0], *found] if needs[0] and needs[1] else found


@differentiable(_gradients)
def _normalize(
    options: Options, backend: str, call: Norm, residual: Tensor | None
) -> tuple[Any, Tensors]:
    if residual is None:
        return _forward(call, backend), call.inputs
    y, total = _forward_of_sum(call, residual, backend)
    return (y, total), (total, call.weight, call.z)  # the sum is kept, and neither of its terms


def normalize(
    x: Tensor,
    weight: Tensor | None,
    z: Tensor | None,
    residual: Tensor | None,
    options: Options,
    backend: str,
) -> Any:
    call = Norm(x, weight, z, options)
    return _normalize((residual, x, weight, z), options, backend, call, residual)
