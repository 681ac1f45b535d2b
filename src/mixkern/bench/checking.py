"""Checking a sample of a result against the reference."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from mixkern._core.accuracy import BOUND_16, error_bound, relative_error
from mixkern.bench.case import Call, Check, Error


def spread(length: int, count: int) -> list[int]:
    """Up to `count` positions at even steps, the first and the last among them."""
    return sorted({i * (length - 1) // (count - 1) for i in range(count)})


def spans(length: int, count: int, width: int) -> list[slice]:
    """Up to `count` separate runs of positions at even steps, from the first to the last."""
    if length <= count * width:
        return [slice(0, length)]
    return [slice(start, start + width) for start in spread(length - width + 1, count)]


def mismatch(out: Tensor, expected: Tensor) -> float:
    """The share of entries that differ, for results that have to be exact."""
    if out.shape != expected.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it needs {tuple(expected.shape)}")
    return int((out != expected).sum()) / expected.numel()


def typical_error(logits: Tensor, expected: Tensor) -> float:
    """The median token's: in 16 bits a few tokens choose other experts or keys, in stock too."""
    if not logits.isfinite().all():
        return torch.inf
    gaps = (logits.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    typical = int(gaps.argsort()[len(gaps) // 2])
    return relative_error(logits[typical], expected[typical])


def sampled(
    inputs: Mapping[str, Tensor],
    pick: Callable[[Tensor], Tensor],
    exact: Callable[..., Tensor],
    bound_16: float = BOUND_16,
) -> Check:
    """Check `pick(result)` against `exact(**inputs)`, which computes only that sample, in float64.

    If the inputs need gradients, a random gradient is sent back from the sample on both sides,
    and the whole of every input's gradient is compared. The first input's dtype sets the bounds.
    """
    leaves = list(inputs.values())
    dtype = leaves[0].dtype

    @functools.cache
    def expected() -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        if not leaves[0].requires_grad:
            out = exact(**inputs)
            return out, out, ()
        # Float32 holds the inputs exactly, and their gradients far within any bound.
        wide = {name: x.detach().float().requires_grad_() for name, x in inputs.items()}
        out = exact(**wide)
        seed = torch.randn_like(out).to(dtype)
        return out.detach(), seed, torch.autograd.grad(out, list(wide.values()), seed.double())

    def check(call: Call) -> list[Error]:
        wanted, seed, wanted_grads = expected()
        out = pick(call())
        errors = [Error("output", relative_error(out, wanted), error_bound(dtype, False, bound_16))]
        if wanted_grads:
            grads = torch.autograd.grad(out, leaves, seed.to(out.dtype))
            for name, grad, want in zip(inputs, grads, wanted_grads, strict=True):
                error = _sparse_error(grad.flatten(), want.flatten())
                errors.append(Error(f"gradient of {name}", error, error_bound(dtype, True)))
        return errors

    return check


def _sparse_error(out: Tensor, expected: Tensor) -> float:
    """`relative_error`, without gigabytes of float64 for the entries that are zero in both."""
    live = (out != 0) | (expected != 0)
    return relative_error(out[live], expected[live])
