"""The rotation's registered ops, and its autograd."""

import functools
from typing import Any

from torch import Tensor

from mixkern._core.autograd import Needs, Tensors, differentiable, empty_gradients, needed
from mixkern._core.backends import use_kernels
from mixkern._core.ops import define_op
from mixkern.ops.rotary import portable
from mixkern.ops.rotary.inputs import Rotary, Turn

MAX_HEAD = 2048  # the kernels keep a whole head in registers


def _steps(call: Rotary, backend: str) -> Any:
    """The module whose `forward` and `backward` take this call."""
    fits = use_kernels("rotary", backend, call.q, {"D": call.q.shape[-1]})
    if not (fits and call.q.numel() and call.k.numel()):
        return portable
    return _kernels()


@functools.cache
def _kernels() -> Any:
    from mixkern.ops.rotary.kernels import rotary

    return rotary


@define_op(
    "rotary",
    fake=lambda call, _: (call.q.new_empty(call.q.shape), call.k.new_empty(call.k.shape)),
    serves=["rotary"],
    limits={"D": MAX_HEAD},
)
def _forward(call: Rotary, backend: str) -> tuple[Tensor, Tensor]:
    return _steps(call, backend).forward(call)


@define_op("rotary_backward", fake=empty_gradients)
def _backward(
    call: Rotary, backend: str, needs: Needs, q: Tensor | None, k: Tensor | None
) -> list[Tensor]:
    found = _steps(call, backend).backward(call, q, k, needs[2], needs[3])
    return needed(found, call.inputs, needs)


def _gradients(
    turn: Turn,
    backend: str,
    needs: Needs,
    q: Tensor | None,
    k: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    dq: Tensor,
    dk: Tensor,
) -> list[Tensor]:
    return _backward(Rotary(dq, dk, q_weight, k_weight, turn), backend, needs, q, k)


@differentiable(_gradients)
def rotate(turn: Turn, backend: str, call: Rotary) -> tuple[tuple[Tensor, Tensor], Tensors]:
    # Only a norm needs its input again.
    q, k = None if call.q_weight is None else call.q, None if call.k_weight is None else call.k
    return _forward(call, backend), (q, k, call.q_weight, call.k_weight)
