"""The gated RMS norm."""

import math
from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend, use_kernels
from mixkern._core.checks import FLOATS, Arguments, check_flag, check_float, check_int
from mixkern._core.ops import (
    distinct,
    empty_gradients,
    first_order,
    needs_grad,
    present,
    register_call,
    restored,
)
from mixkern.ops.norm import portable, reference
from mixkern.ops.norm.inputs import Norm

MAX_GROUP = 32768  # the kernels keep a whole group in registers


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
    run = _Norm.apply if needs_grad(x, weight, z) else _forward
    return run(*distinct(*call), backend).view(x.shape)


def _on_kernels(call: Norm, backend: str) -> bool:
    too_wide = f"a group has {call.size} entries; the kernels take at most {MAX_GROUP}"
    limit = too_wide if call.size > MAX_GROUP else None
    return use_kernels("gated_rms_norm", backend, call.x, limit) and call.x.numel() > 0


@register_call("gated_rms_norm", fake=lambda call, _: call.x.new_empty(call.x.shape))
def _forward(call: Norm, backend: str) -> Tensor:
    if not _on_kernels(call, backend):
        return portable.forward(call)
    from mixkern.ops.norm.kernels import norm

    return norm.forward(call)


@register_call("gated_rms_norm_backward", fake=lambda call, *_: empty_gradients(call))
def _backward(call: Norm, dy: Tensor, backend: str) -> list[Tensor]:
    if not _on_kernels(call, backend):
        return present(portable.backward(call, dy), call)
    from mixkern.ops.norm.kernels import norm

    return present(norm.backward(call, dy), call)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.save_for_backward(*args[:3])
        ctx.options, ctx.backend = args[3:-1], args[-1]
        return _forward(*args)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        return *restored(_backward(*tensors, *ctx.options, dy, ctx.backend), tensors), *[None] * 4
