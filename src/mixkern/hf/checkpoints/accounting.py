"""Matching a checkpoint's weights to a model's tensors, so that none is dropped or made up."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from mixkern._versions import transformers as private
from mixkern._versions.transformers import Destination, Names
from mixkern.hf.checkpoints.files import Stored, lacks
from mixkern.hf.checkpoints.weights import Weight, others

_EXPERT = re.compile(r"(.*\.)(\d+)(\..*)")
# Activations and caches are not quantized, so their scales change no weight.
_OTHER_SCALES = ("activation", "input_", "output_", "q_scale", "k_scale", "v_scale")
_QUANTIZED = (".weight_packed", ".weight_scale", ".qweight")


@dataclass(frozen=True)
class Entry:
    """The weights that fill one tensor: for each expert its matrices, or just [[weight]]."""

    to: Destination
    grid: list[list[Weight]]

    @property
    def weights(self) -> list[Weight]:
        return [weight for row in self.grid for weight in row]


@dataclass(frozen=True)
class Account:
    entries: dict[str, Entry]  # by the model's names
    spare: list[Weight]  # that the model has no place for, such as a draft model's layers


def settle(
    names: Names,
    tensors: dict[str, Stored],
    quantized: list[Weight],
    *,
    resize: bool = False,
    complete: bool = True,
    only_experts: bool = False,
) -> Account:
    """Raise ValueError, naming a tensor, unless the weights are the ones that the model needs.

    With `resize`, an unquantized tensor of another shape counts as absent. Unless `complete`,
    tensors other than experts' may be absent. `only_experts` looks at nothing but their matrices.
    """
    weights = {name: Weight(name, x) for name, x in others(tensors, quantized).items()}
    for weight in quantized:
        if weights.setdefault(weight.name, weight) is not weight:
            raise ValueError(f"the checkpoint has both {weight.name} and {weight.data.name}")
    destinations = names.destinations(weights)
    spare = [weight for name, weight in weights.items() if name not in destinations]
    if not only_experts:
        _refuse_unused_scales(spare, destinations)

    arrivals = defaultdict(list)
    for name, to in destinations.items():
        arrivals[to.target].append((to, weights[name]))
    entries, filled = {}, set()
    for target, ((to, weight), *more) in arrivals.items():
        if not all(to.converter and other.converter is to.converter for other, _ in more):
            raise ValueError(f"{weight.name} and {more[-1][1].name} both give {target}")
        if to.is_stack:
            entries[target] = Entry(to, _experts(names, arrivals[target]))
            filled.add(target)
        elif more and not only_experts:
            targets = _joined(names, arrivals[target])
            entries |= dict.fromkeys(targets, Entry(to, [[x for _, x in arrivals[target]]]))
            filled.update(targets)
        elif not only_experts and (targets := _single(names, to, weight, resize)):
            entries[target] = Entry(to, [[weight]])
            filled.update(targets)

    if not only_experts:
        for target in private.unfilled(names.model, filled):
            if complete or _is_experts(target):
                raise lacks(names.stored_name(target))
    return Account(entries, spare)


def check_report(info: dict[str, Any], targets: set[str], complete: bool) -> None:
    """What another library's quantizer left out shows only in transformers' loading info."""
    for name in sorted(info["missing_keys"]):
        if name.endswith(_QUANTIZED) or (name in targets and (complete or _is_experts(name))):
            raise lacks(f"{name}, which its config calls for")
    for name in sorted(info["unexpected_keys"]):
        if name.endswith(_QUANTIZED) and f"{name.rpartition('.')[0]}.weight" in targets:
            raise ValueError(
                f"{name} was not used: the config says that its layer is not quantized"
            )


def _is_experts(target: str) -> bool:
    return ".experts." in target


def _refuse_unused_scales(spare: list[Weight], destinations: dict[str, Destination]) -> None:
    owners = {name.rpartition(".")[0] for name in destinations}
    for weight in spare:
        owner, _, leaf = weight.name.rpartition(".")
        if owner in owners and "scale" in leaf and not leaf.startswith(_OTHER_SCALES):
            raise ValueError(
                f"{weight.name} is a scale that would not be used: the checkpoint's config names "
                "no layout that has it"
            )


def _single(names: Names, to: Destination, weight: Weight, resize: bool) -> list[str]:
    """The model's tensors that a weight fills."""
    needed = names.tensors[to.target]
    if to.converter is None:
        if resize and len(weight.parts) == 1 and weight.shape != needed.shape:
            return []
        weight.check(tuple(needed.shape), needed.dtype)
        return [to.target]
    weight.check(weight.shape, needed.dtype)
    if (targets := _converted(names, [(to, weight)])) or resize:
        return targets
    raise ValueError(f"{weight.data.name} has shape {weight.shape}, which does not fit {to.target}")


def _joined(names: Names, arrivals: list[tuple[Destination, Weight]]) -> list[str]:
    """The model's tensors that a converter of the model's own makes of several weights."""
    for to, weight in arrivals:
        if len(weight.parts) > 1:
            raise ValueError(f"{weight.name} is quantized, and {to.target} takes it only plain")
        weight.check(weight.shape, names.tensors[to.target].dtype)
    if targets := _converted(names, arrivals):
        return targets
    (to, first), (_, last) = arrivals[0], arrivals[-1]
    raise ValueError(f"the tensors from {first.name} to {last.name} do not fit {to.target}")


def _converted(names: Names, arrivals: list[tuple[Destination, Weight]]) -> list[str]:
    """Empty, unless all that the converter makes fit."""
    try:
        shapes = names.converted_shapes(*[(to, weight.shape) for to, weight in arrivals])
    except (IndexError, RuntimeError, ValueError):
        return []
    fits = all(names.tensors[name].shape == shape for name, shape in shapes.items())
    return list(shapes) if fits else []


def _experts(names: Names, arrivals: list[tuple[Destination, Weight]]) -> list[list[Weight]]:
    """transformers stacks whichever experts it finds, so a gap would shift the later ones."""
    first = arrivals[0][0]
    needed = names.tensors[first.target]
    count, rows, *rest = needed.shape
    columns = []
    for pattern in first.patterns:
        column = [weight for to, weight in arrivals if to.pattern == pattern]
        if not column:
            raise lacks(f"every {pattern} of {first.target}")
        start, _, end = _EXPERT.fullmatch(column[0].name).groups()  # type: ignore[union-attr]
        found = {weight.name: weight for weight in column}
        for name in [f"{start}{expert}{end}" for expert in range(count)]:
            if name not in found:
                raise lacks(name)
            found.pop(name).check((rows // len(first.patterns), *rest), needed.dtype)
        if found:
            raise ValueError(f"the config has {count} experts, so {next(iter(found))} has no place")
        columns.append(column)
    weights = [weight for _, weight in arrivals]
    if any(len(weight.parts) > 1 for weight in weights):
        for weight in weights:
            if len(weight.parts) == 1:
                raise ValueError(f"{weight.name} has no scales, unlike its layer's other experts")
    return [list(row) for row in zip(*columns, strict=True)]
