"""Handing a call to a kernel, or to cuBLAS."""

from typing import Any

from torch import Tensor

from mixkern._device.gpu import gpu_of
from mixkern.ops.linear_step import portable
from mixkern.ops.linear_step.inputs import Linear
from mixkern.ops.linear_step.kernels import configs, product


def forward(call: Linear) -> Tensor:
    x, weights, biases, norm_weight, eps, offset, activation, residual = call[:8]
    if not (x.numel() and all(map(len, weights))) or call.format.scaling:
        return portable.forward(call, "triton")
    K, contiguous = x.shape[-1], all(weight.is_contiguous() for weight in weights)
    sizes = x.numel() // K, call.shape[-1], K
    problem = configs.Problem(*sizes, activation is not None, x.element_size(), contiguous)
    choice = configs.choose(problem, gpu_of(x))
    if choice is None:
        return portable.forward(call, "triton")
    if choice.kernel == "matrix":  # its tiles go from memory to the tensor cores unchanged
        x, norm_weight = portable.normed(call, "triton"), None
    tensors = _dense(x), tuple(weights), tuple(map(_dense, biases)), _dense(norm_weight)
    return product.forward(Linear(*tensors, eps, offset, activation, _dense(residual)), choice)


def _dense(x: Tensor | None) -> Any:
    return None if x is None else x.contiguous()
