"""What `patch` did to a model."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple


class Replaced(NamedTuple):
    """One layer that now runs on mixkern."""

    name: str  # as in `model.named_modules()`
    layer: str  # its class
    operation: str


@dataclass(frozen=True)
class PatchReport:
    """The layers that `patch` replaced. Print it for a summary."""

    model: str
    replaced: tuple[Replaced, ...]

    def __str__(self) -> str:
        counts = Counter((entry.layer, entry.operation) for entry in self.replaced)
        lines = [f"  {n} x {layer} -> {operation}" for (layer, operation), n in counts.items()]
        return "\n".join([f"mixkern patched {self.model}", *lines, "  Other layers are unchanged."])
