"""All that a graph has taken for granted about a model: its code, settings and addresses.

The values of weights are not among them, since a graph reads those where they lie.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from mixkern._versions.torch import own_buffers, own_modules, own_parameters
from mixkern.hf.decoding.code import functions_of, modules_of
from mixkern.hf.refusals import Obstacle

_VALUES = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_IGNORED = frozenset(vars(nn.Module())) - {"training"}
# Only `generate` reads these, and each prompt or call may change them.
_IGNORED |= {"generation_config", "rope_deltas", "_output_capturing_hooks_installed"}
_IGNORED |= {"_cached_continuous_batching_manager"}
_IGNORED |= {"_mixkern_state"}  # it changes only with `patch`, which drops all graphs


class Fingerprint(NamedTuple):
    facts: list[Any]
    storages: list[torch.UntypedStorage]  # whoever holds these keeps the addresses valid


def fingerprint(model: nn.Module) -> Fingerprint:
    found, seen, modules = Fingerprint([], []), set[int](), modules_of(model)
    found.facts.extend(map(functions_of, dict.fromkeys(map(type, modules))))
    for module in modules:
        state, weights, buffers = vars(module), own_parameters(module), own_buffers(module)
        names = [name for name in state if name not in _IGNORED]
        found.facts.append(
            (id(module), type(module), *own_modules(module), *weights, *buffers, *names)
        )
        for x in *weights.values(), *buffers.values(), *map(state.get, names):
            _note(x, found, seen)
    return found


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
