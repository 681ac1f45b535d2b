"""Turning one run of a function into a program of the steps that did its work.

A step is a launch plan, an autograd node or one of a few torch calls. Everything else that the
function did must follow from its tensors' shapes, strides, dtypes and alignment, so a torch call
that is not listed here, or a tensor that no step made, leaves the run without a program.
"""

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Program = Callable[..., Any]  # from the function's tensors to its results

SCALARS = frozenset({NoneType, bool, int, float, str})
_CONSTANTS = SCALARS | {torch.dtype, torch.device, torch.Size, slice, EllipsisType}
_CONSTANTS |= {FunctionType, ModuleType}
# Calls that tell only what a replay is checked for. `add` minds the grad mode.
_QUESTIONS = frozenset({
    "shape", "ndim", "numel", "__len__", "stride", "is_contiguous", "dtype", "element_size",
    "device", "get_device", "is_cuda", "is_cpu", "is_meta", "requires_grad", "is_neg",
    "_is_zerotensor", "_set_grad_enabled",
})  # fmt: skip
# Calls whose results' shapes and strides do not depend on values.
_STEPS = frozenset({
    "new_empty", "new_zeros", "contiguous", "to", "detach", "view", "reshape", "flatten",
    "unflatten", "squeeze", "transpose", "t", "T", "__getitem__", "sum", "linear", "matmul",
    "mm", "addmm_",
})  # fmt: skip

active: ContextVar["Trace | None"] = ContextVar("trace", default=None)


def step(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which a program repeats as a whole."""
    trace = active.get()
    return function(*args) if trace is None else trace.step(function, args, {})


def autocast_state() -> torch.dtype | None:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (tuple, list)):
        return [x for part in value for x in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []


class Trace(TorchFunctionMode):
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.possible = True
        self._names: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self._scope: dict[str, Any] = {}
        self._lines: list[str] = []
        self._last_uses: dict[str, int] = {}
        self._parameters = [self._target(x) for x in tensors]
        self._grad_mode, self._autocast = torch.is_grad_enabled(), autocast_state()

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The function's results, and its program or None."""
        token = active.set(self)
        try:
            with self:
                results = function(*args, **kwargs)
        finally:
            active.reset(token)
        self._lines.append(f"return {self._source(results)}")
        if not self.possible:
            return results, None
        for name, line in self._last_uses.items():  # a temporary is freed after its last use
            if name not in self._parameters:
                self._lines[line] += f"; del {name}"
        head = f"def program({', '.join(self._parameters)}):"
        exec("\n    ".join([head, *self._lines]), self._scope)
        return results, self._scope["program"]

    def step(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        results = self.unseen(function, *args, **kwargs)
        self.add(function, args, kwargs, results)
        return results

    def unseen(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = active.set(None)
        try:
            return function(*args, **kwargs)
        finally:
            active.reset(token)

    def add(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Any) -> None:
        self.possible &= autocast_state() == self._autocast
        if torch.is_grad_enabled() != self._grad_mode:
            self.possible &= not any(x.requires_grad for x in tensors_in([args, *kwargs.values()]))
        given = [*map(self._source, args), *(f"{k}={self._source(x)}" for k, x in kwargs.items())]
        call = f"{self._constant(function)}({', '.join(given)})"
        self._lines.append(f"{self._target(results)} = {call}")

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if active.get() is not self:
            return function(*args, **kwargs)
        results = self.unseen(function, *args, **kwargs)
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        if name in _QUESTIONS or (name in ("contiguous", "to") and results is args[0]):
            return results
        self.possible &= name in _STEPS and not (name == "__getitem__" and tensors_in(args[1]))
        if self.possible:
            self.add(function, args, kwargs, results)
        return results

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self._scope)}"
        self._scope[name] = value
        return name

    def _source(self, value: Any) -> str:
        if isinstance(value, Tensor):
            known, name = self._names.get(id(value), (NoneType, ""))
            self.possible &= known() is value
            self._last_uses[name] = len(self._lines)
            return name
        if type(value) in _CONSTANTS or not isinstance(value, (tuple, list)):
            self.possible &= type(value) in _CONSTANTS
            return self._constant(value)
        parts = "".join(f"{self._source(part)}, " for part in value)
        if type(value) is list:
            return f"[{parts}]"
        if not tensors_in(value):
            return self._constant(value)
        return f"({parts})" if type(value) is tuple else f"{self._constant(type(value))}({parts})"

    def _target(self, value: Any) -> str:
        if isinstance(value, (tuple, list)):
            return f"({''.join(f'{self._target(part)}, ' for part in value)})"
        if not isinstance(value, Tensor):
            self.possible &= value is None
            return "_"
        name = f"tensor{len(self._last_uses)}"
        self._names[id(value)], self._last_uses[name] = (weakref.ref(value), name), len(self._lines)
        return name
