"""Registering a function as a PyTorch op, which torch.compile calls without tracing it."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from mixkern._core.checks import autocasting
from mixkern._versions.torch import pin_offset

P = ParamSpec("P")
R = TypeVar("R")
Gradients = tuple[Tensor | None, ...]  # of a call's float inputs, in their order

_library = torch.library.Library("mixkern", "DEF")


class _Thread(threading.local):
    """A new thread has no CUDA context until it launches something.

    A launcher needs one earlier, to make its tensor descriptors.
    """

    has_context = False

    def bind_context(self, device: torch.device) -> None:
        torch.ones(1, device=device)  # entering the device that is current already binds nothing
        self.has_context = True


_thread = _Thread()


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
            if not (_thread.has_context or elsewhere) and first.is_cuda:
                _thread.bind_context(first.device)
            if not (elsewhere or autocasting(first)):
                return call(first, *rest)
            guard = torch.cuda.device(first.device) if elsewhere else contextlib.nullcontext()
            with guard, full_precision(first):
                return call(first, *rest)

        def trace(*args: Any) -> Any:
            for position in written:
                pin_offset(args[position])
            return fake(*args)

        _library.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mixkern::{name}", trace, lib=_library)
        return cast(Callable[P, R], getattr(torch.ops.mixkern, name).default)

    return decorate


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a Function's `backward`, so that differentiating its results raises.

    PyTorch's `once_differentiable` makes them constants whenever the incoming gradient is one.
    """

    @functools.wraps(backward)
    def guarded(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return backward(ctx, *grads)
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad  # a checkpoint unpacks only once
        view = SimpleNamespace(**vars(ctx), saved_tensors=saved, needs_input_grad=wanted)
        return _Gradients.apply(lambda: backward(view, *grads), *grads, *saved)

    return guarded


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *sources: Tensor | None) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError("mixkern has second derivatives only with backend='reference'")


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
