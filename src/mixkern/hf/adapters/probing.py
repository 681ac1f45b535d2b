"""Finding out what a layer computes, by running its class's code on small stand-ins on the CPU.

The layer's own weights are never read: they may be sharded, offloaded or not yet loaded.
"""

import dis
import functools
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixkern.hf.patching.classes import stock_class

P = ParamSpec("P")
R = TypeVar("R")
Settings = tuple[tuple[str, Any], ...]

PRIME_WIDTH = 61  # which a norm over groups cannot divide
OWN_FORWARD = "it has a forward of its own, such as a kernel from the hub"
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
    "identity": lambda x: x,
}
_SIMPLE = (bool, int, float, str, type(None))
_MODULE_STATE = frozenset(vars(nn.Module()))


def probe(function: Callable[P, R]) -> Callable[P, R | None]:
    """Make a function give None if the code that it tries fails, or draws random numbers."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R | None:
        before = torch.get_rng_state()
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                found = function(*args, **kwargs)
        except Exception:  # a layer of another kind fails on these inputs in any way
            found = None
        if torch.equal(before, torch.get_rng_state()):
            return found
        torch.set_rng_state(before)
        return None

    return run


def is_from_transformers(module: nn.Module) -> bool:
    return stock_class(module).__module__.startswith("transformers.")


def is_projection(module: nn.Module) -> bool:
    """Whether it is a linear layer, also a quantized one or one that PEFT has wrapped."""
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def attributes(module: nn.Module) -> dict[str, Any]:
    """All that its class has put on it, apart from weights and submodules."""
    return {name: x for name, x in vars(module).items() if name not in _MODULE_STATE}


def settings_of(module: nn.Module) -> Settings:
    """Its numbers, flags and names. A stand-in with only these gives an answer that can be kept."""
    return tuple((name, x) for name, x in attributes(module).items() if isinstance(x, _SIMPLE))


def read_by(forward: Any, settings: Settings) -> dict[str, Any]:
    """Those of the settings that this function names."""
    names = inspect.unwrap(forward).__code__.co_names
    return {name: value for name, value in settings if name in names}


def deciding(forward: Any, settings: Settings) -> dict[str, Any] | None:
    """The settings that choose this function's branches, or None if anything else does.

    One run of it speaks for all calls only while those keep their values.
    """
    values, found = dict(settings), {}
    code = dis.get_instructions(inspect.unwrap(forward))
    steps = [x for x in code if x.opname not in ("TO_BOOL", "EXTENDED_ARG") or x.is_jump_target]
    for end, step in enumerate(steps):
        if "JUMP" not in step.opname or step.opname == "JUMP_FORWARD":
            continue
        # The test has to be `self.name`, or its comparison with a constant.
        compares = [x.opname for x in steps[end - 2 : end]] == ["LOAD_CONST", "COMPARE_OP"]
        start = end - 3 if compares else end - 1
        owner, read = steps[start - 1], steps[start]
        is_own = owner.opname.startswith("LOAD_FAST") and owner.argval == "self"
        is_setting = is_own and read.opname == "LOAD_ATTR" and read.argval in values
        if not is_setting or any(x.is_jump_target for x in steps[start : end + 1]):
            return None
        found[read.argval] = values[read.argval]
    return found


def stand_in(cls: type, members: Iterable[tuple[str, Any]], **more: Any) -> Any:
    """An instance in training mode, in which dropout shows."""
    module: Any = object.__new__(cls)
    vars(module).update(vars(nn.Module()) | dict(members) | more)
    return module


def waves(*shape: int, phase: float = 0.0) -> Tensor:
    """Irregular float32 values between −1 and 1, from no generator."""
    steps = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu")
    return (steps.square() * 0.37 + phase + 1).sin().float().view(shape)


def wide_ranging(*shape: int, phase: float = 0.0) -> Tensor:
    """Values of both signs, most of them small, and some so large that any clamp shows."""
    return waves(*shape, phase=phase) * 10 ** (15 * waves(*shape, phase=phase + 0.7) ** 8)


def agree(found: Any, expected: Tensor, atol: float = 0.0) -> bool:
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    return found.dtype == expected.dtype and torch.allclose(found, expected, 1e-5, atol)


@probe
def activation_of(module: nn.Module) -> str | None:
    """Which of `ACTIVATIONS` a module without weights computes."""
    cls: Any = type(module)
    if not cls.__module__.startswith(("transformers.", "torch.nn.")):
        return None
    x, results = _activated()
    found = cls.forward(stand_in(cls, attributes(module).items()), x.clone())
    return next((name for name, y in results.items() if agree(found, y, 1e-8)), None)


@functools.cache
def _activated() -> tuple[Tensor, dict[str, Tensor]]:
    x = wide_ranging(256).double()
    return x, {name: function(x) for name, function in ACTIVATIONS.items()}
