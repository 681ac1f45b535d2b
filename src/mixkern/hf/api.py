"""`patch` and `unpatch`."""

from typing import Protocol

from torch import nn

from mixkern.hf.report import PatchReport, Replaced


class Adapter(Protocol):
    """Moves one kind of layer to mixkern, in every architecture that has it."""

    OPERATION: str

    def replaces(self, module: nn.Module) -> bool:
        """Whether `module` is a layer of this kind."""

    def install(self, model: nn.Module) -> None:
        """Replace all such layers, in this instance only. A second call changes nothing."""

    def remove(self, model: nn.Module) -> None:
        """Undo `install`, if it was called."""


def patch(model: nn.Module) -> PatchReport:
    """Make a transformers causal decoder, or a module that wraps one, run on mixkern, in place.

    Only this instance changes: it gets its own copy of its config, and keeps its parameters and
    `state_dict` keys. Patching twice is harmless. Returns a report to print.

    Raises ValueError, with the model untouched, for an architecture that mixkern cannot get right.
    """
    adapters = _adapters(model)
    from mixkern.hf.architectures import refusal

    name = type(model).__name__
    replaced = tuple(
        Replaced(path, type(module).__name__, adapter.OPERATION)
        for adapter in adapters
        for path, module in model.named_modules()
        if adapter.replaces(module)
    )
    if reason := refusal(model, replaceable=bool(replaced)):
        raise ValueError(f"mixkern cannot patch {name}: {reason}")
    for adapter in adapters:
        adapter.install(model)
    return PatchReport(name, replaced)


def unpatch(model: nn.Module) -> None:
    """Give a model back the layers that it had before `patch`. Others are left as they are."""
    for adapter in _adapters(model):
        adapter.remove(model)


def _adapters(model: nn.Module) -> tuple[Adapter, ...]:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is of type {type(model).__name__}; it needs to be a transformers model"
        )
    from mixkern.hf import attention

    return (attention,)
