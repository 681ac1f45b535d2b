"""Registering a function as a PyTorch op, which torch.compile calls without tracing it."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from mixkern._core.checks import autocasting

P = ParamSpec("P")
R = TypeVar("R")

_library = torch.library.Library("mixkern", "DEF")


def register(
    name: str, *, fake: Callable[..., Any], mutates: tuple[str, ...] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function `torch.ops.mixkern.<name>`, with a schema read from its annotations.

    The function runs on the device of its first argument, with autocast off. `fake` takes the
    same arguments and returns empty results with the same shapes, strides and dtypes. Gradients
    come from a plain `autograd.Function` around the op, which costs a third of `custom_op`'s time.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        call = cast(Callable[..., R], function)

        written = [list(inspect.signature(function).parameters).index(name) for name in mutates]

        def run(first: Tensor, *rest: Any) -> R:
            for position in written:  # autograd does not see a kernel's writes
                if (tensor := rest[position - 1] if position else first) is not None:
                    torch.autograd.graph.increment_version(tensor)
            elsewhere = first.is_cuda and first.get_device() != torch.cuda.current_device()
            if not (elsewhere or autocasting(first)):
                return call(first, *rest)
            guard = torch.cuda.device(first.device) if elsewhere else contextlib.nullcontext()
            with guard, full_precision(first):
                return call(first, *rest)

        _library.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mixkern::{name}", fake, lib=_library)
        return cast(Callable[P, R], getattr(torch.ops.mixkern, name).default)

    return decorate


def full_precision(x: Tensor) -> torch.autocast:
    """A context that keeps autocast from narrowing float32 sums on x's device."""
    return torch.autocast(x.device.type, enabled=False)


def distinct(*args: Any) -> tuple[Any, ...]:
    """Arguments for a Function's `apply`. torch.compile refuses one tensor passed twice."""
    if not torch.compiler.is_compiling():
        return args
    return tuple(x.view_as(x) if isinstance(x, Tensor) else x for x in args)


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd is recording any of these. If not, a call can skip its Function."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False
