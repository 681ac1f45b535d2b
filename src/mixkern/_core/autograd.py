"""Joining an op to its backward pass, at a third of the host time of `custom_op`'s way."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from mixkern._core.records import Flattening
from mixkern._core.replay import replayed
from mixkern._core.tracing import Trace, active, tensors_in
from mixkern._versions.torch import bare_apply, is_plain_eager

P = ParamSpec("P")
R = TypeVar("R")
Tensors = Sequence[Tensor | None]
Gradients = tuple[Tensor | None, ...]  # of a call's inputs, in their order
Needs = Sequence[bool]  # whether each input needs its gradient


def differentiable(
    backward: Callable[..., list[Tensor]],
) -> Callable[[Callable[P, tuple[R, Tensors]]], Callable[Concatenate[Tensors, P], R]]:
    """Give gradients to a function that returns its results, and the tensors to keep for them.

    The new function takes the inputs that get gradients, then the same arguments, and returns the
    results. `backward` takes as many of the first arguments as it uses, which are saved; then
    `needs`, the kept tensors and the results' gradients. It returns only the needed gradients.
    """
    signature = inspect.signature(backward)
    used = list(signature.parameters).index("needs")
    flat = Flattening(list(signature.parameters.values())[:used])
    flatten, rebuild = flat.taking_records(_tuple), flat.taking_leaves(_tuple)
    count = flat.tensor_count

    def decorate(forward: Callable[..., tuple[R, Tensors]]) -> Any:
        def work(*args: Any) -> tuple[R, Tensors, Any]:
            results, kept = forward(*args)
            leaves = flatten(*args[:used])
            return results, (*leaves[:count], *kept), leaves[count:]

        def record(ctx: Any, args: tuple[Any, ...], *inputs: Tensor | None) -> R:
            results, saved, ctx.options = work(*args)
            ctx.save_for_backward(*saved)
            return results

        def gradients(saved: Tensors, options: Any, needs: Needs, grads: Tensors) -> Any:
            found = iter(
                backward(*rebuild(*saved[:count], *options), needs, *saved[count:], *grads)
            )
            return None, *[next(found) if needed else None for needed in needs]

        def differentiate(ctx: Any, *grads: Tensor) -> Any:
            saved = ctx.saved_tensors  # a checkpoint unpacks only once
            given = saved, ctx.options, ctx.needs_input_grad[1:], grads
            if torch.compiler.is_compiling() or not torch.is_grad_enabled():
                return gradients(*given)
            return _FirstOrder.apply(lambda: gradients(*given), *grads, *saved)

        function = _function(forward.__name__, record, differentiate)
        apply, add_node = bare_apply(function), _tracer(forward.__name__, work, gradients)

        def call(inputs: Tensors, *args: Any) -> R:
            if not needs_grad(*inputs):
                return forward(*args)[0]
            if torch.compiler.is_compiling():  # it refuses one tensor passed twice
                inputs = [None if x is None else x.view_as(x) for x in inputs]
            elif is_plain_eager():
                return apply(args, *inputs)
            elif (trace := active.get()) is not None:
                return add_node(trace, inputs, args)
            return function.apply(args, *inputs)

        return call

    return decorate


def _function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), members)


def _tracer(
    name: str, work: Callable[..., Any], gradients: Callable[..., Any]
) -> Callable[[Trace, Tensors, tuple[Any, ...]], Any]:
    """A function that makes the node a step of a trace. Each of its passes gets its own program."""

    def record(ctx: Any, passes: tuple[Any, ...], *inputs: Tensor | None) -> Any:
        program, tensors, ctx.backward_pass = passes
        results, saved, ctx.options = program(*tensors)
        ctx.save_for_backward(*saved)
        return results

    def differentiate(ctx: Any, *grads: Tensor) -> Any:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            given = saved, ctx.options, needs, grads
            return _FirstOrder.apply(lambda: gradients(*given), *grads, *saved)
        return ctx.backward_pass(*saved, *grads, *needs)

    apply = bare_apply(_function(name, record, differentiate))

    def add_node(trace: Trace, inputs: Tensors, args: tuple[Any, ...]) -> Any:
        tensors, program, options = tensors_in(args), None, None
        kept, wanted = 0, len(inputs)

        def learn(*_: Tensor) -> Any:
            nonlocal program, options, kept
            found, program = Trace(tensors).run(work, *args)
            kept, options = len(found[1]), found[2]
            return found

        def backward_pass(*given: Any) -> Any:
            return gradients(given[:kept], options, given[-wanted:], given[kept:-wanted])

        again = replayed(backward_pass, patience=3)
        results = trace.unseen(apply, (learn, tensors, again), *inputs)
        trace.possible &= program is not None
        trace.add(apply, ((program, tensors, again), *inputs), {}, results)
        return results

    return add_node


def _tuple(*values: Any) -> tuple[Any, ...]:
    return values


class _FirstOrder(torch.autograd.Function):
    """Gradients that raise when they are differentiated.

    PyTorch's `once_differentiable` makes them constants whenever the incoming gradient is one.
    """

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *sources: Tensor | None) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError("mixkern has second derivatives only with backend='reference'")


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd is recording any of these."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def needed(gradients: Sequence[Any], inputs: Sequence[Any], needs: Needs) -> list[Tensor]:
    """A backward op's results, contiguous and in their inputs' dtypes. An op returns no None."""
    return [
        (gradient if gradient.dtype == x.dtype else gradient.to(x.dtype)).contiguous()
        for gradient, x, wanted in zip(gradients, inputs, needs, strict=True)
        if wanted
    ]


def empty_gradients(call: Any, backend: str, needs: Needs, *_: Any) -> list[Tensor]:
    """The fake of a backward op that returns `needed(..., call.inputs, needs)`."""
    return [x.new_empty(x.shape) for x, wanted in zip(call.inputs, needs, strict=True) if wanted]
