"""Choosing between the GPU kernels and the torch backend."""

import functools
import importlib.util
import warnings
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from mixkern._core.checks import check_choice

Backend = Literal["auto", "triton", "torch", "reference"]
BACKENDS = ("auto", "triton", "torch", "reference")

# For each operation that has kernels, the most that they take of each size. `define_op` fills it.
LIMITS: dict[str, Mapping[str, int]] = {}

_warned: set[tuple[str, str]] = set()


def check_backend(backend: str) -> None:
    if not isinstance(backend, str):
        raise TypeError(f"backend is {backend!r}; it needs to be one of {BACKENDS}")
    check_choice("backend", backend, BACKENDS)


def use_kernels(
    operation: str, backend: str, x: Tensor, sizes: Mapping[str, int] | None = None
) -> bool:
    """Whether a call whose main input is `x` runs on the kernels.

    `sizes` has this call's value of each of the operation's `LIMITS`.
    Call it inside a registered op, where torch.compile does not trace the warning.
    """
    if backend != "triton" and not (backend == "auto" and x.is_cuda):
        return False
    reason = missing_kernels(x.device)
    if sizes and not reason:
        limits = LIMITS[operation]
        for name, size in sizes.items():
            if size > limits[name]:
                reason = f"{name} is {size}; the kernels take at most {limits[name]}"
                break
    if x.dtype == torch.float64:
        reason = "the kernels do not compute in float64"
    if reason is None:
        return True
    if backend == "triton":
        raise ValueError(f"backend='triton' cannot run {operation}: {reason}")
    if (operation, reason) not in _warned:
        _warned.add((operation, reason))
        warnings.warn(f"mixkern.{operation} uses the slower torch backend: {reason}", stacklevel=2)
    return False


@functools.cache
def missing_kernels(device: torch.device) -> str | None:
    """Why no kernel runs on this device, or None if they do."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type != "cuda":
        from mixkern._versions.triton import INTERPRETED

        if device.type == "cpu" and INTERPRETED:
            return None
        return f"the tensors are on {device}; it needs a CUDA GPU, or TRITON_INTERPRET=1 on the CPU"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return f"it needs an NVIDIA GPU of sm_80 or newer, not {torch.cuda.get_device_name(device)}"
    return None
