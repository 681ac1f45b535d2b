"""The Mamba-2 functions of mamba-ssm 2.3 and causal-conv1d, with their signatures and layouts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.checks import FLOATS, DtypeError
from mixkern._core.ops import full_precision
from mixkern.compat.causal_conv1d import (
    causal_conv1d_fn,
    causal_conv1d_update,
    causal_conv1d_varlen_states,
)
from mixkern.ops.norm import gated_rms_norm
from mixkern.ops.ssd import ssd, ssd_step

__all__ = [
    "RMSNorm",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "causal_conv1d_varlen_states",
    "mamba_chunk_scan_combined",
    "mamba_split_conv1d_scan_combined",
    "rmsnorm_fn",
    "selective_state_update",
]


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """`mixkern.ssd`, with a `chunk_size` that is unused, since it does not change the result.

    `cu_seqlens` counts only with `return_varlen_states`, and then says where sequences start.
    `state_dtype` is the dtype of those states; between chunks, states are always float32.
    """
    _check_state_dtype(state_dtype)
    dtype, state_dtype = x.dtype, state_dtype or C.dtype
    x, B, C, z = _promoted(x, B, C, z)
    options: dict[str, Any] = {"D": D, "z": z, "dt_bias": dt_bias, "dt_limit": dt_limit}
    options["dt_softplus"] = bool(dt_softplus)
    if not return_varlen_states:
        options |= {"initial_states": initial_states, "seq_idx": seq_idx}
        keep = bool(return_final_states)
        result = _uncast(ssd, x, dt, A, B, C, **options, return_final_states=keep)
        return (result[0].to(dtype), result[1]) if keep else result.to(dtype)
    if cu_seqlens is None:
        raise ValueError("cu_seqlens is None; return_varlen_states needs it")
    if initial_states is not None:  # the row's state goes to its first sequence
        later = len(cu_seqlens) - 1 - len(initial_states)
        options["initial_states"] = F.pad(initial_states, (0, 0, 0, 0, 0, 0, 0, max(later, 0)))
    y, states = _uncast(
        ssd, x, dt, A, B, C, **options, cu_seqlens=cu_seqlens, return_final_states=True
    )
    y, each = y.to(dtype), states.to(state_dtype)
    return (y, states[-1:], each) if return_final_states else (y, each)


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """`ssd_step`, with dt, A and dt_bias expanded over each head's channels."""
    headless, dtype = state.ndim == 3, x.dtype
    x, B, C, z = _promoted(x, B, C, z)
    y = _uncast(
        ssd_step,
        state[:, None] if headless else state,
        _with_axis(x, 3, 1),
        _per_head("dt", _with_axis(dt, 3, 1), 2),
        _per_head("A", _with_axis(A, 3, 0), 1),
        _with_axis(B, 3, 1),
        _with_axis(C, 3, 1),
        D=None if D is None else _with_axis(D, 2, 0),
        z=None if z is None else _with_axis(z, 3, 1),
        dt_bias=None if dt_bias is None else _per_head("dt_bias", _with_axis(dt_bias, 2, 0), 1),
        dt_softplus=bool(dt_softplus),
        dt_limit=(-math.inf, math.inf),  # unlike its scan, mamba-ssm's step does not clamp
        state_indices=state_batch_indices,
    )
    if y.dtype != dtype:
        y = y.to(dtype)
    return y[:, 0] if headless else y


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """`gated_rms_norm`, with a bias that joins before a gate that comes last."""
    last = bool(norm_before_gate)
    if z is not None and z.dtype != x.dtype:
        wider = torch.promote_types(x.dtype, z.dtype)
        return rmsnorm_fn(x.to(wider), weight, bias, z.to(wider), eps, group_size, last).to(x.dtype)
    y = _uncast(gated_rms_norm, x, weight, z, eps=eps, group_size=group_size, norm_before_gate=last)
    if bias is None:
        return y
    return (y + (bias * F.silu(z) if last and z is not None else bias)).to(x.dtype)


class RMSNorm(torch.nn.Module):
    """`rmsnorm_fn` as a module, with a learned weight and no bias."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.bias: Tensor | None = None

    def reset_parameters(self) -> None:
        """Set the weight to ones."""
        torch.nn.init.ones_(self.weight)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        """Normalise x (..., hidden_size), and gate it by z if that is given."""
        options = self.eps, self.group_size, self.norm_before_gate
        return rmsnorm_fn(x, self.weight, self.bias, z, *options)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """A whole mixer after its input projection: convolution, scan, gate, norm and projection."""
    _check_state_dtype(state_dtype)
    H, P = len(D), D.shape[1] if D.ndim == 2 else headdim
    if P is None:
        raise ValueError("headdim is None; with a D of shape (nheads,) it needs to be given")
    if outproj_weight is None and outproj_bias is not None:
        raise ValueError("outproj_weight is None; outproj_bias needs it")
    width, convolved = H * P, len(conv1d_weight)
    mlp, least = zxbcdt.shape[-1] - (width + convolved + H), width + convolved + H
    if mlp < 0 or mlp % 2:
        raise ValueError(f"zxbcdt is {zxbcdt.shape[-1]} wide; it needs {least}, plus an MLP's pair")
    gate, up, z, xBC, dt = zxbcdt.split([mlp // 2, mlp // 2, width, convolved, H], dim=-1)
    xBC = causal_conv1d_fn(xBC.mT, conv1d_weight, conv1d_bias, seq_idx, activation=activation).mT
    x, B, C = xBC.split([width, (convolved - width) // 2, (convolved - width) // 2], dim=-1)
    result = _uncast(
        ssd,
        *(x.unflatten(-1, (H, P)), dt, A),
        *(v.unflatten(-1, (ngroups, v.shape[-1] // ngroups)) for v in (B, C)),
        D=D,
        z=z.unflatten(-1, (H, P)) if rmsnorm_weight is None else None,
        dt_bias=dt_bias,
        dt_softplus=True,
        dt_limit=dt_limit,
        initial_states=initial_states,
        seq_idx=seq_idx,
        return_final_states=bool(return_final_states),
    )
    y = (result[0] if return_final_states else result).flatten(2)
    if rmsnorm_weight is not None:
        y = rmsnorm_fn(y, rmsnorm_weight, None, z, rmsnorm_eps, width // ngroups, norm_before_gate)
    if mlp:
        y = torch.cat([F.silu(gate) * up, y], dim=-1)
    if outproj_weight is not None:
        y = F.linear(y, outproj_weight, outproj_bias)
    return (y, result[1]) if return_final_states else y


def _uncast(function: Callable[..., Any], first: Tensor, *args: Any, **options: Any) -> Any:
    """mamba-ssm's kernels keep their inputs' dtype under autocast."""
    with full_precision(first):
        return function(first, *args, **options)


def _promoted(x: Tensor, B: Tensor, C: Tensor, z: Tensor | None) -> tuple[Any, ...]:
    """In one dtype that rounds none of them. mamba-ssm's kernels read each in its own."""
    if x.dtype == B.dtype == C.dtype and (z is None or z.dtype == x.dtype):
        return x, B, C, z
    dtypes = [v.dtype for v in (x, B, C, z) if v is not None]
    if not all(dtype in FLOATS for dtype in dtypes):
        raise DtypeError(f"x, B, C and z have dtypes {dtypes}; each needs to be one of {FLOATS}")
    dtype = functools.reduce(torch.promote_types, dtypes)
    return tuple(v if v is None else v.to(dtype) for v in (x, B, C, z))


def _check_state_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in FLOATS:
        raise DtypeError(f"state_dtype is {dtype!r}; it needs to be None or one of {FLOATS}")


def _with_axis(x: Tensor, ndim: int, axis: int) -> Tensor:
    return x if x.ndim == ndim else x.unsqueeze(axis)


def _per_head(name: str, x: Tensor, axes: int) -> Tensor:
    """x without its axes after the first `axes`, along which it must be constant."""
    first = x[(slice(None),) * axes + (slice(1),) * (x.ndim - axes)]
    expanded = all(x.stride(i) == 0 or x.shape[i] == 1 for i in range(axes, x.ndim))
    if not expanded and not torch.equal(x, first.expand_as(x)):
        raise ValueError(
            f"{name} varies within a head, as in Mamba-1; it needs one value a head, as in Mamba-2"
        )
    return first.flatten(axes - 1)
