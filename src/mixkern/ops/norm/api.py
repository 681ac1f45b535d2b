"""The RMS norms."""

from typing import Any, Literal

from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import FLOATS, Arguments, check_choice, check_flag, check_float, check_int
from mixkern._core.replay import replayed
from mixkern.ops.norm import op, reference
from mixkern.ops.norm.inputs import Options


@replayed
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: Tensor | None = None,
    backend: Backend = "auto",
) -> Any:
    """x / sqrt(mean(x²) + eps) · (offset + weight), over the last axis.

    Args:
        x: (..., width).
        weight: (width,). Without it there is no gain, and `offset` is not used.
        residual: like x. It is added to x first.

    Returns:
        y, or with `residual` the pair (y, x + residual).
    """
    check_backend(backend)
    options = Options(check_float("eps", eps, 0.0), check_float("offset", offset))
    args = Arguments()
    x = args.rows("x", x)
    args.small("weight", weight, "width")
    if residual is not None:
        residual = args.like("residual", residual, x)
    if backend == "reference":
        y, total = reference.rms_norm(x, weight, residual, options.eps, options.offset)
        return y.to(x.dtype) if residual is None else (y.to(x.dtype), total.to(x.dtype))
    if residual is None and _heads_first(x):
        # y and x's gradient keep x's order in memory, so the projections around need no copy.
        return op.normalize(x.transpose(1, 2), weight, None, None, options, backend).transpose(1, 2)
    return op.normalize(x, weight, None, residual, options, backend)


def _heads_first(x: Tensor) -> bool:
    """Whether x is a (B, H, T, D) view of (B, T, H, D)."""
    return x.ndim == 4 and not x.is_contiguous() and x.stride(1) < x.stride(2)


@replayed
def gated_rms_norm(
    x: Tensor,
    weight: Tensor,
    z: Tensor | None = None,
    *,
    eps: float = 1e-5,
    group_size: int | None = None,
    norm_before_gate: bool = False,
    activation: Literal["silu", "sigmoid"] = "silu",
    backend: Backend = "auto",
) -> Tensor:
    """norm(x · silu(z)) · weight, or with `norm_before_gate` norm(x) · weight · silu(z).

    Args:
        x, z: (..., width).
        weight: (width,).
        group_size: the length of the runs that are normalised apart; the whole width by default.
        activation: "sigmoid" puts sigmoid(z) in place of silu(z).
    """
    check_backend(backend)
    check_flag("norm_before_gate", norm_before_gate)
    check_choice("activation", activation, ("silu", "sigmoid"))
    eps = check_float("eps", eps, 0.0)
    args = Arguments()
    x = args.rows("x", x)
    width = x.shape[-1]
    args.tensor("weight", weight, "width", FLOATS)
    if z is not None:
        z = args.like("z", z, x)
    size = max(width, 1) if group_size is None else check_int("group_size", group_size, 1)
    if width % size:
        raise ValueError(f"group_size is {size}; it needs to divide x's width of {width}")
    gating = norm_before_gate, activation == "sigmoid"
    if backend == "reference":
        return reference.gated_rms_norm(x, weight, z, eps, size, *gating).to(x.dtype)
    return op.normalize(x, weight, z, None, Options(eps, 0.0, size, *gating), backend)
