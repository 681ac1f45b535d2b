"""What the torch backends share. They work a block at a time."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def block_elements(x: Tensor) -> int:
    """The size of a temporary: a CPU wants it in cache, a GPU wants few launches."""
    return 1 << 21 if x.is_cpu else 1 << 24


def runs(start: int, end: int, step: int) -> Iterator[slice]:
    """Cut start..end into slices of `step`, or of one where that is 0."""
    step = max(step, 1)
    return (slice(i, min(i + step, end)) for i in range(start, end, step))


def as_rows(x: Tensor, kept: int = 1) -> Tensor:
    """x with all but its last `kept` axes joined into one."""
    return x.reshape(math.prod(x.shape[:-kept]), *x.shape[-kept:])


def widened(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    """Each in this dtype. A `to` that changes nothing takes as long as a small product."""
    return [x if x is None or x.dtype == dtype else x.to(dtype) for x in tensors]


def in_window(start: Tensor | None, end: Tensor | None, rows: slice, keys: Tensor) -> Tensor:
    """Which of the positions `keys` each of these rows sees."""
    seen = torch.ones(rows.stop - rows.start, len(keys), dtype=torch.bool, device=keys.device)
    if start is not None:
        seen &= keys >= start[rows, None]
    if end is not None:
        seen &= keys < end[rows, None]
    return seen


def span(
    start: Tensor | None, end: Tensor | None, rows: slice, length: int
) -> tuple[int, int, bool]:
    """The shortest run of keys that holds these rows' windows, and whether those differ."""
    starts = {0} if start is None else set(start[rows].tolist())
    ends = {length} if end is None else set(end[rows].tolist())
    return max(min(starts), 0), min(max(ends), length), len(starts) + len(ends) > 2


def silu_slope(x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x * (1 - sigmoid))


def activated(x: Tensor, activation: str) -> Tensor:
    """A gate's activation: "silu", "gelu" or "gelu_tanh"."""
    if activation == "silu":
        return F.silu(x)
    return F.gelu(x, approximate="none" if activation == "gelu" else "tanh")


def through_activation(dout: Tensor, x: Tensor, activation: str) -> Tensor:
    """The gradient of x, from that of `activated(x, activation)`."""
    if activation == "silu":
        return dout * silu_slope(x)
    approximate = "none" if activation == "gelu" else "tanh"
    return torch.ops.aten.gelu_backward(dout, x, approximate=approximate)


def unit_rms(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """x over its root mean square along the last axis, and the factor that does that."""
    scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * scale, scale


def through_unit_rms(dnormed: Tensor, normed: Tensor, scale: Tensor) -> Tensor:
    """The gradient of `unit_rms`'s input, from its results and the first one's gradient."""
    return (dnormed - normed * (dnormed * normed).mean(-1, keepdim=True)) * scale
