"""The arguments of one call, as they travel from the API through an op to a backend."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from mixkern._core.registry import register

R = TypeVar("R")
Gradients = tuple[Tensor | None, ...]  # of a call's float inputs, in their order


class Scan(NamedTuple):
    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    dt_bias: Tensor | None
    initial: Tensor | None
    cu_seqlens: Tensor | None
    seq_idx: Tensor | None
    softplus: bool
    low: float
    high: float


class Convolution(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    initial: Tensor | None
    cu_seqlens: Tensor | None
    seq_idx: Tensor | None
    silu: bool


class Norm(NamedTuple):
    x: Tensor  # (rows, width), as z is
    weight: Tensor
    z: Tensor | None
    eps: float
    size: int
    norm_before_gate: bool


def register_call(
    name: str, *, fake: Callable[..., Any], mutates: tuple[str, ...] = ()
) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """`register` a function of (call, *rest) as an op of (*call, *rest). Ops take no tuples."""

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        signature = inspect.signature(function)
        first, *rest = signature.parameters.values()
        kind = first.annotation
        fields = inspect.signature(kind).parameters.values()

        def spread(inner: Callable[..., Any]) -> Any:
            return lambda *args: inner(kind(*args[: len(fields)]), *args[len(fields) :])

        flat = spread(function)
        flat.__signature__ = signature.replace(parameters=[*fields, *rest])
        return register(name, fake=spread(fake), mutates=mutates)(flat)

    return decorate


def present(gradients: Gradients, inputs: tuple[Any, ...]) -> list[Tensor]:
    """The gradients of the inputs that were given, in their dtypes. Ops return no None."""
    return [
        (gradient if gradient.dtype == x.dtype else gradient.to(x.dtype)).contiguous()
        for gradient, x in zip(gradients, inputs, strict=False)
        if x is not None and gradient is not None
    ]


def restored(gradients: list[Tensor], inputs: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    """The inverse of `present`."""
    remaining = iter(gradients)
    return [None if x is None else next(remaining) for x in inputs]


def empty_gradients(inputs: tuple[Any, ...]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs if isinstance(x, Tensor) and x.is_floating_point()]
