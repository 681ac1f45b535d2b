"""A step in few launches, for any model.

One run finds which projections read one input, which norms only they read, and which of their
results only a sum reads. The graph then runs a twin of the model in which those layers call the
kernels that do such work together. The model itself never changes.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from mixkern._core.checks import autocast
from mixkern._versions.torch import DispatchMode, leaves_of, own_modules, write_count
from mixkern.hf.adapters import mlp, norm, recurrence, router
from mixkern.hf.adapters.adapter import Forward
from mixkern.hf.adapters.plain import format_of, is_plain, postponer, step_operands
from mixkern.hf.adapters.probing import is_from_transformers
from mixkern.hf.decoding.pending import Normed, Product, postpone, project, value_of
from mixkern.ops.linear_step import linear_step

_TOGETHER = 4  # the most weights that `linear_step` takes
_HEADS_NORMS = ("q_norm", "k_norm")  # the rotation takes these in


@dataclass
class Plan:
    """It names modules by their ids, which the model's fingerprint vouches for."""

    groups: dict[int, tuple[int, ...]] = field(default_factory=dict)  # of each projection
    waiting: set[int] = field(default_factory=set)  # the layers whose results wait for their use
    mlps: set[int] = field(default_factory=set)


class Observer(DispatchMode):
    """Call it as the model, and then ask for its `plan`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.calls: list[tuple[str, nn.Module, Tensor, Tensor]] = []  # it keeps the ids unique
        self.uses: dict[int, list[Any]] = {}
        self.is_projecting = False

    def __call__(self, **inputs: Any) -> Any:
        twin, self.rows = _twin(self.model, self._member), len(inputs["input_ids"])
        with self:
            return bare(twin)(**inputs)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in leaves_of((args, kwargs)):
            if id(x) in self.uses:
                self.uses[id(x)].append("projection" if self.is_projecting else op)
        return op(*args, **(kwargs or {}))

    def plan(self) -> Plan:
        plan, readers = Plan(), defaultdict(list)
        for kind, module, x, y in self.calls:
            uses = self.uses[id(y)]
            if set(uses) == {"projection" if kind == "norm" else torch.ops.aten.add.Tensor}:
                plan.waiting.add(id(module))
            if kind == "mlp":
                plan.mlps.add(id(module))
            elif kind == "linear":
                readers[id(x), format_of(step_operands(module)[0])].append(id(module))  # type: ignore[index]
        for ids in readers.values():
            for start in range(0, len(ids), _TOGETHER):
                group = tuple(ids[start : start + _TOGETHER])
                plan.groups |= dict.fromkeys(group, group)
        return plan

    def _member(self, name: str, module: nn.Module) -> dict[str, Any] | None:
        if step_operands(module):
            kind = "linear"
        elif mlp.operands(module):
            kind = "mlp"
        elif name not in _HEADS_NORMS and norm.absorbable(module):
            kind = "norm"
        else:
            return None
        return {"forward": functools.partial(self._call, kind, module)}

    def _call(self, kind: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (
            kwargs
            or len(args) != 1
            or not is_plain(args[0])
            or args[0].shape[:-1].numel() != self.rows
        ):
            return module(*args, **kwargs)
        if autocast(args[0]) is not args[0]:  # a kernel that took it in would narrow it too early
            return module(*args)
        self.is_projecting = kind != "norm"
        y = module(*args)
        self.is_projecting = False
        self.calls.append((kind, module, args[0], y))
        self.uses[id(y)] = []
        return y


class Fused:
    """Call it as the model."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.operands: dict[int, Any] = {}
        self.shared: dict[int, tuple[Any, int, Tensor]] = {}  # an input, its writes and a result
        self.mixers: list[tuple[nn.Module, dict[str, Any]]] = []

    def __call__(self, **inputs: Any) -> Any:
        twin = _twin(self.model, self._member)
        recurrence.share_rates(self.mixers)
        token = postponer.set(postpone)
        try:
            return bare(twin)(**inputs)
        finally:
            postponer.reset(token)
            self.shared.clear()
            self.mixers.clear()

    def _member(self, name: str, module: nn.Module) -> dict[str, Any] | None:
        forward: Forward
        if id(module) in self.plan.groups:
            forward, self.operands[id(module)] = self._linear, step_operands(module)
        elif id(module) in self.plan.mlps:
            forward = self._mlp
        elif id(module) in self.plan.waiting:
            forward = _norm
        elif router.rule_of(module):
            forward = router.choose
        elif recurrence.has_rates(module):
            self.mixers.append((module, {}))
            return {recurrence.SHARED: self.mixers[-1][1]}
        else:
            return None
        return {"forward": functools.partial(forward, module)}

    def _linear(self, module: nn.Module, x: Any) -> Any:
        own, group = id(module), self.plan.groups[id(module)]
        if len(group) == 1 and own in self.plan.waiting and not isinstance(x, Normed):
            return Product(value_of(x), *self.operands[own])
        writes = write_count(
            x.source if isinstance(x, Normed) and x.result is None else value_of(x)
        )
        seen, then, y = self.shared.pop(own, (None, 0, None))
        if seen is x and then == writes:
            return y
        weights, biases = map(list, zip(*(self.operands[i] for i in group), strict=True))
        joined, start = project(x, weights, biases), 0
        for i, weight in zip(group, weights, strict=True):
            self.shared[i] = x, writes, joined.narrow(-1, start, weight.shape[0])
            start += weight.shape[0]
        return self.shared.pop(own)[2]

    def _mlp(self, module: nn.Module, x: Any) -> Any:
        weights, biases, activation, down = mlp.operands(module)  # type: ignore[misc]
        hidden = project(x, weights, biases, activation=activation)
        return (Product if id(module) in self.plan.waiting else linear_step)(hidden, *down)


def bare(model: nn.Module) -> Forward:
    """Its class's `forward`, without a trainer's wrappers."""
    return functools.partial(type(model).forward, model)


def _norm(module: nn.Module, x: Any) -> Any:
    x, gain = value_of(x), norm.absorbable(module)
    if gain is None or gain.weight is None or gain.dtype(x) != x.dtype:
        return module(x)
    return Normed(x, gain)


def _twin(module: Any, member: Callable[[str, nn.Module], Any], name: str = "") -> Any:
    """A copy that shares the weights, with the attributes that `member` gives for each part."""
    changes = member(name, module) or {}
    # PEFT's layers read the weights of those inside them.
    if "forward" not in changes and (
        isinstance(module, nn.ModuleList) or is_from_transformers(module)
    ):
        children = own_modules(module)
        twins = {x: y if y is None else _twin(y, member, x) for x, y in children.items()}
        if twins != children:
            changes["_modules"] = twins
    if not changes:
        return module
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    vars(twin).pop("forward", None)  # it would be bound to the module
    vars(twin).update(changes)
    return twin
