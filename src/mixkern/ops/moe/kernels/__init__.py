"""The steps of `portable`, as kernels. Nothing here reads a size on the host."""

from mixkern.ops.moe.kernels.activations import activation_gradient
from mixkern.ops.moe.kernels.few_tokens import for_few_tokens
from mixkern.ops.moe.kernels.gradients import bias_gradient, input_gradient, weight_gradient
from mixkern.ops.moe.kernels.product import activated_matmul, matmul
from mixkern.ops.moe.kernels.routing import combine, route
from mixkern.ops.moe.kernels.rows import decode_rows

__all__ = [
    "activated_matmul",
    "activation_gradient",
    "bias_gradient",
    "combine",
    "decode_rows",
    "for_few_tokens",
    "input_gradient",
    "matmul",
    "route",
    "weight_gradient",
]
