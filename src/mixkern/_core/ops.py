"""Registering a function as a PyTorch op, which torch.compile calls without tracing it."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, cast, get_args

import torch
from torch import Tensor

from mixkern._core.backends import LIMITS
from mixkern._core.checks import autocasting
from mixkern._core.records import Flattening
from mixkern._core.tracing import active, step
from mixkern._versions.torch import are_plain_values, current_device, is_plain_eager, pin_offset

P = ParamSpec("P")
R = TypeVar("R")

_library = torch.library.Library("mixkern", "DEF")


class _Thread(threading.local):
    """A new thread has no CUDA context until it launches something.

    A launcher needs one earlier, to make its tensor descriptors.
    """

    has_context = False

    def bind_context(self, device: torch.device) -> None:
        torch.ones(1, device=device)  # entering the device that is current already binds nothing
        self.has_context = True


thread = _Thread()


def define_op(
    name: str,
    *,
    fake: Callable[..., Any],
    mutates: Sequence[str] = (),
    serves: Sequence[str] = (),
    limits: Mapping[str, int] | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make calls of a function go through `torch.ops.mixkern.<name>`.

    Its annotations give the schema, and may be named tuples. It runs on the device of its first
    tensor, with autocast off.

    Args:
        fake: takes the same arguments, and returns empty results of the same shapes and strides.
        mutates: the tensors that it writes, such as "out" or "call.state".
        serves: the public operations whose kernels it runs, for `use_kernels` and `mixkern info`.
        limits: the most that those kernels take of each size.
    """
    LIMITS.update(dict.fromkeys(serves, limits or {}))

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)
        flat = Flattening(signature.parameters.values())
        call, call_fake = flat.taking_leaves(function), flat.taking_leaves(fake)
        names = [path.replace(".", "_") for path in mutates]
        written = [[p.name for p in flat.parameters].index(name) for name in names]

        def run(*args: Any) -> R:
            for position in written:  # autograd does not see a kernel's writes
                if (tensor := args[position]) is not None:
                    step(torch.autograd.graph.increment_version, tensor)
            first = args[0]
            elsewhere = first.is_cuda and first.get_device() != current_device()
            if not (thread.has_context or elsewhere) and first.is_cuda:
                thread.bind_context(first.device)
            if not (elsewhere or autocasting(first)):
                return call(*args)
            return step(guarded, elsewhere, *args)

        def guarded(elsewhere: bool, *args: Any) -> R:
            guard = torch.cuda.device(args[0].device) if elsewhere else contextlib.nullcontext()
            with guard, full_precision(args[0]):
                return call(*args)

        def trace(*args: Any) -> Any:
            for position in written:
                pin_offset(args[position])
            return call_fake(*args)

        vars(run)["__signature__"] = signature.replace(parameters=flat.parameters)
        _library.define(name + torch.library.infer_schema(run, mutates_args=names))
        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mixkern::{name}", trace, lib=_library)
        op, count = getattr(torch.ops.mixkern, name).default, flat.tensor_count
        lists = [
            i
            for i, p in enumerate(flat.parameters)
            if i >= count and Tensor in get_args(p.annotation)
        ]

        def enter(*args: Any) -> R:
            # The dispatcher takes a third of a short call's time, only to come back to `run`.
            if torch.compiler.is_compiling() or not (is_plain_eager() or active.get()):
                return op(*args)
            plain = are_plain_values(args[:count])
            for position in lists:
                plain = plain and are_plain_values(args[position])
            return run(*args) if plain else op(*args)

        typed = flat.taking_records(enter)
        vars(typed)["__signature__"] = signature
        return cast(Callable[P, R], typed)

    return decorate


def full_precision(x: Tensor) -> torch.autocast:
    """A context that keeps autocast from narrowing float32 sums on x's device."""
    return torch.autocast(x.device.type, enabled=False)
