"""A hyper-connection's registered ops, and their autograd."""

from typing import Any

from torch import Tensor

from mixkern._core.autograd import Needs, Tensors, differentiable, empty_gradients, needed
from mixkern._core.backends import use_kernels
from mixkern._core.ops import define_op
from mixkern.ops.hyper import portable
from mixkern.ops.hyper.inputs import MAX_STREAMS, Collapse, Mix

_LIMITS = {"N": MAX_STREAMS}


def _steps(operation: str, streams: Tensor, backend: str) -> Any:
    """The module whose functions take this call."""
    fits = use_kernels(operation, backend, streams, {"N": streams.shape[-2]})
    if not fits or streams.numel() == 0:
        return portable
    from mixkern.ops.hyper.kernels import passes

    return passes


@define_op(
    "hyper_collapse",
    fake=lambda call, _: portable.blanks(call),
    serves=["hyper_collapse"],
    limits=_LIMITS,
)
def _collapse(call: Collapse, backend: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _steps("hyper_collapse", call.streams, backend).collapse(call)


@define_op("hyper_collapse_backward", fake=empty_gradients)
def _collapse_backward(
    call: Collapse,
    backend: str,
    needs: Needs,
    sums: Tensor,
    dpost: Tensor,
    dcomb: Tensor,
    dcollapsed: Tensor,
) -> list[Tensor]:
    steps = _steps("hyper_collapse", call.streams, backend)
    dx, dfn, *rest = steps.collapse_backward(call, needs[1], sums, dpost, dcomb, dcollapsed)
    return needed((dx, dfn.view(call.fn.shape) if needs[1] else None, *rest), call.inputs, needs)


@differentiable(_collapse_backward)
def collapse(call: Collapse, backend: str) -> tuple[tuple[Tensor, Tensor, Tensor], Tensors]:
    post, comb, collapsed, sums = _collapse(call, backend)
    return (post, comb, collapsed), (sums,)


@define_op(
    "hyper_mix",
    fake=lambda call, _: call.streams.new_empty(call.streams.shape),
    serves=["hyper_mix"],
    limits=_LIMITS,
)
def _mix(call: Mix, backend: str) -> Tensor:
    return _steps("hyper_mix", call.streams, backend).mix(call)


@define_op("hyper_mix_backward", fake=empty_gradients)
def _mix_backward(call: Mix, backend: str, needs: Needs, dout: Tensor) -> list[Tensor]:
    steps = _steps("hyper_mix", call.streams, backend)
    return needed(steps.mix_backward(call, dout), call.inputs, needs)


@differentiable(_mix_backward)
def mix(call: Mix, backend: str) -> tuple[Tensor, Tensors]:
    return _mix(call, backend), ()
