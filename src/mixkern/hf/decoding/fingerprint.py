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
from mixkern._versions.transformers import is_idle_hook
from mixkern.hf.refusals import Obstacle

_TRUSTED = ("transformers.", "torch.nn.", "peft.", "mixkern.")
_VALUES = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_IGNORED = frozenset(vars(nn.Module())) - {"training"}
# Only `generate` reads these, and each prompt or call may change them.
_IGNORED |= {"generation_config", "rope_deltas", "_output_capturing_hooks_installed"}
_INPUTS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


class Fingerprint(NamedTuple):
    facts: list[Any]
    tensors: list[Tensor]


def fingerprint(model: nn.Module, device: torch.device) -> Fingerprint:
    """Raises `Obstacle` for a model that runs code which a graph might leave out."""
    if has_global_hooks():
        raise Obstacle("there are hooks on all modules")
    for name in _INPUTS:
        if not getattr(model, name).__module__.startswith("transformers."):
            raise Obstacle(f"the model has a {name} of its own")
    found, seen, modules = Fingerprint([], []), set[int](), [model]
    for module in modules:
        kind, state = type(module), vars(module)
        if id(kind) not in seen:
            seen.add(id(kind))
            found.facts.append(_code_of(kind))
        _check_plain(module)
        children = own_modules(module)
        modules += filter(_exists, children.values())
        found.facts.append((kind, *children, *map(id, children.values())))
        for weight in filter(_exists, own_parameters(module).values()):
            if weight.device != device:
                raise Obstacle("the model is not all on one GPU")
        for holder in own_parameters(module), own_buffers(module):
            for name, x in holder.items():
                found.facts.append(name)
                _note(x, found, seen)
        for name in state.keys() - _IGNORED:
            found.facts.append(name)
            _note(state[name], found, seen)
    return found


def _exists(x: Any) -> bool:
    return x is not None


def _code_of(kind: Any) -> Any:
    forward = getattr(kind, "_mixkern_stock", kind).forward
    for function in forward, inspect.unwrap(forward):
        if not function.__module__.startswith(_TRUSTED):
            raise Obstacle(f"{kind.__name__} runs code from outside transformers")
    return forward


def _check_plain(module: nn.Module) -> None:
    own = vars(module).get("forward")
    if own is not None and getattr(own, "__func__", None) is not type(module).forward:
        raise Obstacle(f"a {type(module).__name__} has a forward of its own, as with offloading")
    if not all(map(is_idle_hook, forward_hooks(module))):
        raise Obstacle(f"a {type(module).__name__} has a hook")
    if is_compiled(module) or is_sharded(module):
        raise Obstacle(f"a {type(module).__name__} is compiled or sharded")


def _note(x: Any, found: Fingerprint, seen: set[int]) -> None:
    kind = type(x)
    if kind in _VALUES:
        found.facts.append(x)
    elif kind is nn.Parameter or kind is Tensor:
        found.tensors.append(x)
        # A kernel takes a number on the host as one of its arguments.
        place = x.item() if x.is_cpu and not x.ndim else x.data_ptr()
        found.facts.append((place, x.shape, x.stride(), x.dtype))
    elif isinstance(x, Tensor):
        raise Obstacle(f"the model holds a {kind.__name__}")
    elif isinstance(x, (list, tuple, set, dict)):
        if kind is dict and _VALUES.issuperset(map(type, x.values())):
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
