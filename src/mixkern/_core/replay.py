"""Repeating a whole call without its checks and choices, once it has come often enough.

A launch plan spares a call its launcher. This spares it the Python between the public function
and the plans. Programs live in the host cache, and are off when it is.
"""

import functools
import operator
from collections.abc import Callable
from itertools import compress
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from mixkern._core.cache import Entry, entry
from mixkern._core.ops import thread
from mixkern._core.tracing import SCALARS, Trace, autocast_state
from mixkern._versions.torch import current_device, guard_of, is_plain_eager, is_watched, untraced

Function = TypeVar("Function", bound=Callable[..., Any])

# A trace takes as long as this many replays save. A step of decoding has new shapes, and so
# pays for none unless the model is very deep.
PATIENCE = 64
VARIANTS = 8  # of shapes, strides and dtypes, for the same settings and numbers of elements
# After so many calls in a row without a replay, only one in STRIDE looks for its program. Looking
# takes a tenth of a short call's time, which ever new shapes would never get back.
MISSES, STRIDE = 512, 13
_TENSORS = frozenset({Tensor, nn.Parameter})


def replayed(function: Function, patience: int | None = None) -> Function:
    """Replay a function's calls on a GPU, where their arguments are plain tensors and scalars.

    Besides those, it may depend only on the grad mode, autocast and the deterministic mode.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_watched():
            return function(*args, **kwargs)
        misses = entry(function)
        misses.calls += 1
        if misses.calls > MISSES and misses.calls % STRIDE:
            return function(*args, **kwargs)
        values = (*args, *kwargs.values())
        if (layout := _layout(*map(type, values))) is None:
            return function(*args, **kwargs)
        tensors = [*compress(values, layout.tensors)]
        if not _can_launch(tensors[0]):
            return function(*args, **kwargs)
        known = entry(
            function,
            layout,
            torch.is_grad_enabled(),
            autocast_state(),
            torch.are_deterministic_algorithms_enabled(),
            *kwargs,
            *compress(values, layout.scalars),
            *map(Tensor.numel, tensors),
        )
        for fits, program in known.value or ():
            if fits(*tensors):
                if program and _are_aligned(tensors):
                    misses.calls = 0
                    return program(*tensors)
                return function(*args, **kwargs)
        known.calls += 1
        if known.calls < (patience or PATIENCE):
            return function(*args, **kwargs)
        return _learn(known, tensors, function, args, kwargs)

    # torch.compile counts its recompilations for each code object.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))


class _Layout:
    """Which arguments are which. It stands for their types in a key, where 1 equals True."""

    def __init__(self, kinds: tuple[type, ...]) -> None:
        self.tensors = [kind in _TENSORS for kind in kinds]
        self.scalars = [kind in SCALARS for kind in kinds]


@functools.lru_cache(maxsize=1024)
def _layout(*kinds: type) -> _Layout | None:
    is_plain = (_TENSORS | SCALARS).issuperset(kinds) and not _TENSORS.isdisjoint(kinds)
    return _Layout(kinds) if is_plain else None


def _can_launch(x: Tensor) -> bool:
    """Whether an op would run on x with no change of device or context."""
    return x.is_cuda and thread.has_context and x.get_device() == current_device()


def _are_aligned(tensors: list[Tensor]) -> bool:
    return not functools.reduce(operator.or_, map(Tensor.data_ptr, tensors)) % 16


@untraced
def _learn(
    known: Entry, tensors: list[Tensor], function: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    variants = known.value or ()
    distinct = len(set(map(id, tensors))) == len(tensors)  # or a trace could not tell them apart
    if not (len(variants) < VARIANTS and distinct and is_plain_eager() and _are_aligned(tensors)):
        known.calls = 0
        return function(*args, **kwargs)
    fits = guard_of(tensors)
    # A checkpoint ends its second pass with an exception. The next call then tries again.
    results, program = Trace(tensors).run(function, *args, **kwargs)
    known.calls, known.value = 0, (*variants, (fits, program))
    return results
