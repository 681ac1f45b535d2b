"""The norm's registered ops, and its autograd."""

from torch import Tensor

from mixkern._core.autograd import (
    Needs,
    Tensors,
    differentiable,
    empty_gradients,
    needed,
)
from mixkern._core.backends import use_kernels
from mixkern._core.ops import define_op
from mixkern.ops.norm import portable
from mixkern.ops.norm.inputs import Norm

MAX_GROUP = 32768  # the kernels keep a whole group in registers


def _on_kernels(call: Norm, backend: str) -> bool:
    sizes = {"group_size": call.size}
    return use_kernels("gated_rms_norm", backend, call.x, sizes) and call.x.numel() > 0


@define_op(
    "gated_rms_norm",
    fake=lambda call, _: call.x.new_empty(call.x.shape),
    serves=["gated_rms_norm"],
    limits={"group_size": MAX_GROUP},
)
def _forward(call: Norm, backend: str) -> Tensor:
    if not _on_kernels(call, backend):
        return portable.forward(call)
    from mixkern.ops.norm.kernels import norm

    return norm.forward(call)


@define_op("gated_rms_norm_backward", fake=empty_gradients)
def _backward(call: Norm, backend: str, needs: Needs, dy: Tensor) -> list[Tensor]:
    if not _on_kernels(call, backend):
        return needed(portable.backward(call, dy), call.inputs, needs)
    from mixkern.ops.norm.kernels import norm

    return needed(norm.backward(call, dy), call.inputs, needs)


@differentiable(_backward)
def normalize(call: Norm, backend: str) -> tuple[Tensor, Tensors]:
    return _forward(call, backend), ()
