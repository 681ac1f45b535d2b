"""Whose code a model runs. A replay runs no Python, so a graph suits only code with no state."""

import functools
import inspect
import sys
from typing import Any

from torch import nn

from mixkern._versions.torch import (
    forward_hooks,
    has_global_hooks,
    is_compiled,
    is_sharded,
    own_modules,
)
from mixkern._versions.transformers import is_idle_hook, runs_hub_kernel
from mixkern.hf.patching.models import models_in
from mixkern.hf.refusals import Obstacle

_LAYERS = ("transformers.", "torch.nn.", "peft.", "mixkern.")
# Their code may also call, or be decorated by, that of these packages.
_TRUSTED = {"transformers", "kernels", "torch", "peft", "mixkern", *sys.stdlib_module_names}
_FOREIGN = "{} runs code from outside transformers"
_INPUTS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def check_model(model: nn.Module) -> None:
    """Raises `Obstacle` for a model that runs code which a graph might leave out."""
    if has_global_hooks():
        raise Obstacle("there are hooks on all modules")
    for name in _INPUTS:
        if _packages_of(getattr(model, name)) - {"torch"} != {"transformers"}:
            raise Obstacle(f"the model has a {name} of its own")
    modules, patched = modules_of(model), vars(models_in(model)[-1])["_mixkern"]
    if patched.wrapper is not None:
        raise Obstacle("its decoder has its own forward, as with offloading")
    # The stock code of replaced layers never runs, and names other libraries' kernels.
    kinds = {x for x in set(map(type, modules)) if not issubclass(x, patched.replaced)}
    names = {kind: {*_innermost(kind).__code__.co_names} - {"forward"} for kind in kinds}
    for kind in kinds:
        if not (_innermost(kind).__module__ or "").startswith(_LAYERS):
            raise Obstacle(_FOREIGN.format(kind.__name__))
        _check_code(kind, functions_of(kind))
    for module in modules:
        kind, state = type(module), vars(module)
        own = state.get("forward")
        is_usual = own is None or getattr(own, "__func__", None) is kind.forward
        if not (is_usual or runs_hub_kernel(module) or module is model):  # see `autocast_of`
            raise Obstacle(f"a {kind.__name__} has its own forward, as with offloading")
        if not all(map(is_idle_hook, forward_hooks(module))):
            raise Obstacle(f"a {kind.__name__} has a hook")
        if is_compiled(module) or is_sharded(module):
            raise Obstacle(f"a {kind.__name__} is compiled or sharded")
        _check_code(kind, filter(callable, map(state.get, state.keys() & names.get(kind, ()))))


def modules_of(model: nn.Module) -> list[nn.Module]:
    """Quicker than `modules`, which makes a name for each."""
    modules = [model]
    for module in modules:
        modules += [x for x in own_modules(module).values() if x is not None]
    return modules


def functions_of(kind: type) -> tuple[Any, ...]:
    """Its `forward`, and the global functions which that names."""
    function = _innermost(kind)
    called = map(function.__globals__.get, function.__code__.co_names)
    return _forward_of(kind), *filter(inspect.isfunction, called)


def _forward_of(kind: Any) -> Any:
    return getattr(kind, "_mixkern_stock", kind).forward


def _innermost(kind: type) -> Any:
    function = inspect.unwrap(_forward_of(kind))
    if not inspect.isfunction(function):
        raise Obstacle(_FOREIGN.format(kind.__name__))
    return function


def _check_code(kind: type, functions: Any) -> None:
    if not all(_packages_of(function) <= _TRUSTED for function in functions):
        raise Obstacle(_FOREIGN.format(kind.__name__))


def _packages_of(function: Any) -> set[str]:
    """Its own, and those of what it wraps. `functools.wraps` copies `__module__`, not globals."""
    function = getattr(function, "__func__", function)
    if isinstance(function, functools.partial):
        return _packages_of(function.func)
    if inspect.isfunction(function):
        name = function.__globals__.get("__name__", "")
    else:
        name = getattr(function, "__module__", None) or type(function).__module__
    inner = getattr(function, "__wrapped__", None)
    return {name.partition(".")[0]} | (set() if inner is None else _packages_of(inner))
