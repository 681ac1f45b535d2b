"""The accuracy that every operation promises, and how it is measured."""

import math

import torch
from torch import Tensor

# The bounds on results from 16-bit inputs. The delta rule rounds more products on the way.
BOUND_16, DELTA_RULE_BOUND_16 = 6e-3, 1e-2


def error_bound(dtype: torch.dtype, gradient: bool = False, bound_16: float = BOUND_16) -> float:
    """The largest relative error allowed for main inputs of this dtype."""
    if dtype == torch.float64:
        return 1e-10
    if dtype == torch.float32:
        return 1e-4 if gradient else 2e-5
    return 2e-2 if gradient else bound_16


def relative_error(out: Tensor, expected: Tensor) -> float:
    """‖out − expected‖ / ‖expected‖ over finite entries; infinite unless the others match exactly.

    Where all of `expected` is zero or underflows out's dtype, the error is 0 if `out` is within
    1e-6 of it and infinite if not.
    """
    if out.shape != expected.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it needs {tuple(expected.shape)}")
    tiny = torch.finfo(out.dtype).tiny
    out, expected = out.detach().to(expected.device).double(), expected.detach().double()
    finite = expected.isfinite()
    same = (out == expected) | (out.isnan() & expected.isnan())
    if not torch.where(finite, out.isfinite(), same).all():
        return math.inf
    gap, expected = torch.where(finite, out - expected, 0), torch.where(finite, expected, 0)
    if (expected.abs() < tiny).all():
        return 0.0 if (gap.abs() <= 1e-6).all() else math.inf
    return float(gap.norm() / expected.norm())
