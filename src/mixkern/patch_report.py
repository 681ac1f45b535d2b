"""What `patch` did to a model."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple


class Replaced(NamedTuple):
    """One layer that now runs on mixkern."""

    name: str  # as in `model.named_modules()`
    layer: str  # its class
    operation: str


class Left(NamedTuple):
    """A layer of a kind that mixkern replaces, which had to stay stock."""

    name: str
    layer: str
    reason: str


@dataclass(frozen=True)
class PatchReport:
    """The layers that `patch` replaced, and those that it had to leave. Print it for a summary.

    Attributes:
        model: the name of the model's class.
        replaced: for each layer that now runs on mixkern, its `name`, its class as `layer`, and
            the `operation` that it runs.
        left: for each layer that mixkern could not take, its `name`, `layer` and the `reason`.
    """

    model: str
    replaced: tuple[Replaced, ...]
    left: tuple[Left, ...]

    def __str__(self) -> str:
        kinds = [f"{entry.layer} -> {entry.operation}" for entry in self.replaced]
        kinds += [f"{entry.layer} left stock: {entry.reason}" for entry in self.left]
        lines = [f"  {count} x {kind}" for kind, count in Counter(kinds).items()]
        return "\n".join([f"mixkern patched {self.model}", *lines, "  Other layers are unchanged."])
