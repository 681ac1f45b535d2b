"""The RMS norm of a few tokens on the CPU, where `rms_norm`'s checks outlast its work."""

import functools

import torch
from torch import Tensor


def normalize_step(x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0) -> Tensor:
    """In float32, and in fewer calls than `torch.rms_norm` makes on a CPU."""
    x = x.float()
    length = torch.linalg.vector_norm(x, 2, -1, True)
    y = x * torch.addcmul(_scalar(eps), length, length, value=1 / (x.shape[-1] or 1)).rsqrt_()
    if weight is None:
        return y
    if offset == 1:
        return y.addcmul_(y, weight)
    return y.mul_(weight.float() + offset if offset else weight)


@functools.lru_cache(maxsize=16)
def _scalar(value: float) -> Tensor:
    """PyTorch would make this of a number at every call."""
    return torch.tensor(value, dtype=torch.float32, device="cpu")
