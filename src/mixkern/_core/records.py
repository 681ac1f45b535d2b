"""Passing typed records where PyTorch takes only a flat list of tensors and plain values.

An argument may be a named tuple, with others inside it. One that may be None starts with a field
that may not. A field may be a tensor or a number. The code between the two forms is written out
once for each signature, since walking the records at every call would be too slow.
"""

from collections.abc import Callable, Iterable
from inspect import Parameter
from types import NoneType
from typing import Any, NamedTuple, get_args

from torch import Tensor


class _Leaf(NamedTuple):
    name: str
    annotation: Any
    source: str  # the expression that reads it from the records


class Flattening:
    """The flat form of some parameters: their tensors first, then the rest."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self._typed = list(parameters)
        self._scope: dict[str, Any] = {"Tensor": Tensor}
        leaves: list[_Leaf] = []
        self._rebuilt = [self._walk(p.name, p.annotation, leaves) for p in self._typed]
        tensors = [leaf for leaf in leaves if leaf.annotation in (Tensor, Tensor | None)]
        self._leaves = tensors + [leaf for leaf in leaves if leaf not in tensors]
        self.tensor_count = len(tensors)
        self.parameters = [
            Parameter(leaf.name, Parameter.POSITIONAL_OR_KEYWORD, annotation=leaf.annotation)
            for leaf in self._leaves
        ]

    def taking_records(self, flat: Callable[..., Any]) -> Callable[..., Any]:
        names = [p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in self._typed]
        return self._calling(flat, names, [leaf.source for leaf in self._leaves])

    def taking_leaves(self, typed: Callable[..., Any]) -> Callable[..., Any]:
        return self._calling(typed, [leaf.name for leaf in self._leaves], self._rebuilt)

    def _calling(self, target: Any, names: list[str], values: list[str]) -> Callable[..., Any]:
        inner = f"lambda {', '.join(names)}: _target({', '.join(values)})"
        return eval(f"lambda _target, {', '.join(self._scope)}: {inner}")(target, **self._scope)

    def _walk(self, path: str, annotation: Any, leaves: list[_Leaf]) -> str:
        """Add the leaves of the value at `path`. Returns the expression that rebuilds it."""
        name, kinds = path.replace(".", "_"), get_args(annotation)
        if hasattr(annotation, "_fields"):
            fields = annotation.__annotations__.items()
            parts = [self._walk(f"{path}.{field}", kind, leaves) for field, kind in fields]
            self._scope[f"_{name}"] = annotation
            return f"_{name}({', '.join(parts)})"
        if NoneType in kinds and hasattr(kinds[0], "_fields"):
            own: list[_Leaf] = []
            rebuilt = self._walk(path, kinds[0], own)
            leaves += [
                _Leaf(x.name, x.annotation | None, f"(None if {path} is None else {x.source})")
                for x in own
            ]
            return f"(None if {own[0].name} is None else {rebuilt})"
        if Tensor in kinds and (int in kinds or float in kinds):
            number = (int if int in kinds else float) | None
            test = f"isinstance({path}, Tensor)"
            leaves.append(_Leaf(f"{name}_tensor", Tensor | None, f"({path} if {test} else None)"))
            leaves.append(_Leaf(name, number, f"(None if {test} else {path})"))
            return f"({name} if {name}_tensor is None else {name}_tensor)"
        leaves.append(_Leaf(name, annotation, path))
        return name
