"""What patching needs to know about one kind of layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

NAME = "mixkern"  # in transformers' registries

Forward = Callable[..., Any]  # stands in for a module's `forward`, and takes the module first


@dataclass(frozen=True, eq=False)
class Adapter:
    operation: str  # for the report
    # Each size of a layer that the kernels limit: its name, its value and the limit.
    sizes: Callable[[Any], list[tuple[str, int, int]]] = lambda _: []
    forward: Forward | None = None  # None if the layer's own reaches mixkern through a registry
    # For the layer's submodules, by the ends of their classes' names. The layer calls these and
    # does not read their weights, which wrappers, offloading and sharding bring in on a call.
    parts: Mapping[str, Forward] = field(default_factory=dict)


@dataclass(frozen=True)
class Layer:
    """A module that an adapter takes."""

    path: str
    module: nn.Module
    adapter: Adapter
    # What the adapter's `forward` needs to know of this module, which keeps it as `_mixkern_state`.
    # It has to pickle, and to hold no module.
    state: Any = None
