"""The registered op of a step's projections."""

from torch import Tensor

from mixkern._core.backends import use_kernels
from mixkern._core.ops import define_op
from mixkern.ops.linear_step import portable
from mixkern.ops.linear_step.inputs import Linear


def _blank(call: Linear, backend: str) -> Tensor:
    return call.x.new_empty(call.shape)


@define_op("linear_step", fake=_blank, serves=["linear_step"])
def project(call: Linear, backend: str) -> Tensor:
    if not use_kernels("linear_step", backend, call.x):
        return portable.forward(call, "torch")
    from mixkern.ops.linear_step.kernels import launch

    return launch.forward(call)
