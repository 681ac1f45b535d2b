"""The registered ops of a step's projections, and of a packed weight's gradients."""

from torch import Tensor

from mixkern._core.autograd import Needs, Tensors, differentiable
from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.ops import define_op
from mixkern.ops.linear_step import portable
from mixkern.ops.linear_step.inputs import Linear
from mixkern.ops.quant.op import expand
from mixkern.ops.quant.operands import Operand


def _blank(call: Linear, backend: str) -> Tensor:
    return call.x.new_empty(call.shape)


@define_op("linear_step", fake=_blank, serves=["linear_step", "packed_linear"])
def project(call: Linear, backend: str) -> Tensor:
    if not use_kernels("linear_step", backend, call.x):
        return portable.forward(call, "torch")
    from mixkern.ops.linear_step.kernels import launch

    return launch.forward(call)


def _empty_gradients(w: Operand, backend: str, needs: Needs, dout: Tensor) -> list[Tensor]:
    dx = dout.new_empty(*dout.shape[:-1], w.columns)
    dbias = dout.new_empty(dout.shape[-1], dtype=wide(dout.dtype))
    return [gradient for gradient, wanted in zip((dx, dbias), needs, strict=True) if wanted]


@define_op("packed_linear_backward", fake=_empty_gradients)
def _backward(w: Operand, backend: str, needs: Needs, dout: Tensor) -> list[Tensor]:
    rows, gradients = dout.reshape(dout.shape[:-1].numel(), dout.shape[-1]), []
    if needs[0]:
        dx = rows @ expand(w, dout.dtype, backend)
        gradients.append(dx.view(*dout.shape[:-1], w.columns))
    if needs[1]:  # autograd casts it to the bias's dtype
        gradients.append(rows.sum(0, dtype=wide(dout.dtype)))
    return gradients


@differentiable(_backward)
def project_packed(
    w: Operand, backend: str, x: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensors]:
    packing = w.format, [w.scales], [w.factors]
    return project(Linear(x, [w.data], [bias], None, 0.0, 0.0, None, None, *packing), backend), ()
