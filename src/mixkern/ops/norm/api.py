"""The gated RMS norm."""

import math

from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import FLOATS, Arguments, check_flag, check_float, check_int
from mixkern.ops.norm import op, reference
from mixkern.ops.norm.inputs import Norm


def gated_rms_norm(
    x: Tensor,
    weight: Tensor,
    z: Tensor | None = None,
    *,
    eps: float = 1e-5,
    group_size: int | None = None,
    norm_before_gate: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """norm(x · silu(z)) · weight, or with `norm_before_gate` norm(x) · weight · silu(z).

    Args:
        x, z: (..., width).
        weight: (width,).
        group_size: the length of the runs that are normalised apart; the whole width by default.
    """
    check_backend(backend)
    check_flag("norm_before_gate", norm_before_gate)
    eps = check_float("eps", eps, 0.0)
    args = Arguments()
    x = args.main("x", x, None)
    if x.ndim == 0:
        raise ValueError("x has shape (); it needs (..., width)")
    width = args.sizes["width"] = x.shape[-1]
    args.tensor("weight", weight, "width", FLOATS)
    z = None if z is None else args.main("z", z, None)
    if z is not None and z.shape != x.shape:
        raise ValueError(f"z has shape {tuple(z.shape)}; it needs {tuple(x.shape)}, as x has")
    size = max(width, 1) if group_size is None else check_int("group_size", group_size, 1)
    if width % size:
        raise ValueError(f"group_size is {size}; it needs to divide x's width of {width}")
    if backend == "reference":
        return reference.gated_rms_norm(x, weight, z, eps, size, norm_before_gate).to(x.dtype)
    flat = (math.prod(x.shape[:-1]), width)
    call = Norm(
        x.reshape(flat), weight, z if z is None else z.reshape(flat), eps, size, norm_before_gate
    )
    return op.normalize(call.inputs, call, backend).view(x.shape)
