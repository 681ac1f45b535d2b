"""The public function, and the checks of its arguments."""

import math

from torch import Tensor

from mixkern._core.autograd import needs_grad
from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import FLOATS, Arguments, DtypeError, autocast_dtype, check_rows
from mixkern.ops.fp8_linear import op, reference
from mixkern.ops.fp8_linear.inputs import Layer
from mixkern.ops.quant.cache import Float8Cache, borrow, shared_input, usable
from mixkern.ops.quant.copies import Copy
from mixkern.ops.quant.recipe import SQUARES


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cache: Float8Cache | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """x · weightᵀ + bias, with this product and both of its gradients in block-scaled E4M3.

    Results differ from the unrounded layer's by about 4%. The backward pass keeps one byte for each
    element of x, and none if `weight` is frozen.

    Args:
        x: (..., K).
        weight: (N, K).
        bias: (N,).
        cache: keeps `weight` quantized between calls. Without it, each pass quantizes `weight`.
        backend: "auto", "triton", "torch" or "reference", which rounds in the same way.

    Returns:
        (..., N), in x's dtype.
    """
    check_backend(backend)
    args = Arguments()
    args.tensor("x", x, None, FLOATS)
    if x.ndim == 0:
        raise ValueError("x has shape (); it needs (..., K)")
    T, K = math.prod(x.shape[:-1]), x.shape[-1]
    args.sizes["K"] = K
    args.tensor("weight", weight, "N K", FLOATS)
    args.small("bias", bias, "N")
    check_rows("x", T)
    cache, dtype = usable(cache, x), autocast_dtype(x)  # the quantizer casts, as it reads
    if autocast_dtype(weight) != dtype:
        raise DtypeError(f"weight has dtype {weight.dtype}; it needs {dtype}, as x has")
    rows, shape = x.reshape(T, K), (*x.shape[:-1], weight.shape[0])
    if backend == "reference":
        return reference.fp8_linear(rows.to(dtype), weight.to(dtype), bias).to(dtype).view(shape)

    keep = needs_grad(weight)

    def quantize() -> list[Tensor]:
        return op.quantize_input(rows.detach(), dtype, keep, backend)

    if cache is None:
        parts, loan = quantize(), None
    else:
        parts = shared_input(cache, x, weight, (dtype, keep, backend), quantize)
        loan = borrow(cache, weight, dtype, SQUARES, "fp8_linear", backend)
    layer = Layer(weight, None if loan is None else loan.copies, dtype)
    out = op.project((rows, weight, bias), layer, backend, Copy(*parts[:2]), bias, parts[2:])
    if loan is not None:
        loan.extend_to(out)
    return out.view(shape)
