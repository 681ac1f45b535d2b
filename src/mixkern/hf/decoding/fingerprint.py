"""All that a graph has taken for granted about a model: its code, settings and addresses.

The values of weights are not among them, since a graph reads those where they lie.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from mixkern._versions.torch import (
    forward_hooks,
    has_global_hooks,
    is_compiled,
    is_sharded,
    own_buffers,
    own_modules,
    own_parameters,
)
from mixkern._versions.transformers import is_idle_hook, runs_hub_kernel
from mixkern.hf.refusals import Obstacle

_TRUSTED = ("transformers.", "torch.nn.", "peft.", "mixkern.")
_VALUES = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_IGNORED = frozenset(vars(nn.Module())) - {"training"}
# Only `generate` reads these, and each prompt or call may change them.
_IGNORED |= {"generation_config", "rope_deltas", "_output_capturing_hooks_installed"}
_IGNORED |= {"_mixkern_state"}  # it changes only with `patch`, which drops all graphs
_INPUTS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


class Fingerprint(NamedTuple):
    facts: list[Any]
    storages: list[torch.UntypedStorage]  # whoever holds these keeps the addresses valid


def check_model(model: nn.Module) -> None:
    """Raises `Obstacle` for a model that runs code which a graph might leave out."""
    if has_global_hooks():
        raise Obstacle("there are hooks on all modules")
    for name in _INPUTS:
        if not _origin(getattr(model, name)).startswith("transformers."):
            raise Obstacle(f"the model has a {name} of its own")
    modules = _modules_of(model)
    for kind in set(map(type, modules)):
        forward = _forward_of(kind)
        if not all(_origin(x).startswith(_TRUSTED) for x in (forward, inspect.unwrap(forward))):
            raise Obstacle(f"{kind.__name__} runs code from outside transformers")
    for module in modules:
        own = vars(module).get("forward")
        is_usual = own is None or getattr(own, "__func__", None) is type(module).forward
        if not (is_usual or runs_hub_kernel(module) or module is model):  # see `autocast_of`
            raise Obstacle(f"a {type(module).__name__} has its own forward, as with offloading")
        if not all(map(is_idle_hook, forward_hooks(module))):
            raise Obstacle(f"a {type(module).__name__} has a hook")
        if is_compiled(module) or is_sharded(module):
            raise Obstacle(f"a {type(module).__name__} is compiled or sharded")


def fingerprint(model: nn.Module) -> Fingerprint:
    found, seen, modules = Fingerprint([], []), set[int](), _modules_of(model)
    for kind in dict.fromkeys(map(type, modules)):
        function = inspect.unwrap(forward := _forward_of(kind))
        called = map(function.__globals__.get, function.__code__.co_names)
        found.facts.append((forward, *filter(inspect.isfunction, called)))
    for module in modules:
        state, weights, buffers = vars(module), own_parameters(module), own_buffers(module)
        names = [name for name in state if name not in _IGNORED]
        found.facts.append(
            (id(module), type(module), *own_modules(module), *weights, *buffers, *names)
        )
        for x in *weights.values(), *buffers.values(), *map(state.get, names):
            _note(x, found, seen)
    return found


def _modules_of(model: nn.Module) -> list[nn.Module]:
    """Quicker than `modules`, which makes a name for each."""
    modules = [model]
    for module in modules:
        modules += [x for x in own_modules(module).values() if x is not None]
    return modules


def _forward_of(kind: Any) -> Any:
    return getattr(kind, "_mixkern_stock", kind).forward


def _origin(function: Any) -> str:
    return getattr(function, "__module__", None) or ""


def _note(x: Any, found: Fingerprint, seen: set[int]) -> None:
    kind = type(x)
    if kind in _VALUES:
        found.facts.append(x)
    elif kind is nn.Parameter or kind is Tensor:
        found.storages.append(x.untyped_storage())
        # A kernel takes a number on the host as one of its arguments.
        place = x.item() if x.is_cpu and not x.ndim else x.data_ptr()
        found.facts.append((place, x.shape, x.stride(), x.dtype, x.get_device()))
    elif isinstance(x, Tensor):
        raise Obstacle(f"the model holds a {kind.__name__}")
    elif isinstance(x, (list, tuple, set, dict)):
        if type(x) is dict and _VALUES.issuperset(map(type, x.values())):
            found.facts.append(x.copy())
            return
        found.facts.append(len(x))
        for part in x.items() if isinstance(x, dict) else x:
            _note(part, found, seen)
    elif not isinstance(x, PreTrainedConfig):
        found.facts.append(id(getattr(x, "__func__", x)))
    elif id(x) not in seen:
        seen.add(id(x))
        _note(vars(x), found, seen)
