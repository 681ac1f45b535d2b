"""Putting the adapters into one model, and taking them out."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn
from transformers import PreTrainedConfig

from mixkern.hf import attention, deepseek_latent, deepseek_v4, mamba, packed_weights
from mixkern.hf.adapters import experts
from mixkern.hf.architectures import models_in
from mixkern.hf.guard import IMPLEMENTATION, CarryMarks, Guard


class Adapter(Protocol):
    """A module that moves one kind of layer to mixkern, in every architecture that has it."""

    OPERATION: str

    def replaces(self, module: nn.Module) -> bool:
        """Whether `module` is a layer of this kind."""

    @property
    def forward(self) -> Callable[..., Any] | None:
        """Stands in for the layer's `forward`, and takes the layer first."""


# A layer goes to the first adapter that takes it.
ADAPTERS: tuple[Adapter, ...] = (experts, mamba, deepseek_latent, deepseek_v4, attention)


def plan(model: nn.Module) -> list[tuple[str, nn.Module, Adapter]]:
    """Each layer that would be replaced, with its name and its adapter."""
    return [
        (name, module, adapter)
        for name, module in model.named_modules()
        if (adapter := next((a for a in ADAPTERS if a.replaces(module)), None))
    ]


def install(model: nn.Module) -> None:
    models = models_in(model)
    if "_mixkern_guard" not in vars(models[-1]):
        models[-1]._mixkern_guard = Guard(models[-1])
    _select_attention(model, IMPLEMENTATION)
    for _, module, adapter in plan(model):
        if adapter.forward is not None:
            _replace_forward(module, functools.partial(adapter.forward, module))
    if len(models) > 1 and models[0].config.model_type == "mamba2":
        _replace_forward(models[0], CarryMarks(models[0]))


def _replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    state, slot = vars(module), _slot(module)
    if "_mixkern_stock" not in state:
        state["_mixkern_stock"], state[slot] = state.get(slot), forward


def remove(model: nn.Module) -> None:
    if packed := [module for module in model.modules() if packed_weights.is_packed(module)]:
        for module in packed:
            packed_weights.expand(module, models_in(model)[-1].dtype)
        vars(models_in(model)[-1].config).pop("quantization_config", None)
    for module in model.modules():
        state = vars(module)
        if guard := state.pop("_mixkern_guard", None):
            for handle in guard.handles:
                handle.remove()
            _select_attention(model, guard.stock)
        if "_mixkern_stock" in state:
            stock, slot = state.pop("_mixkern_stock"), _slot(module)
            if stock is None and slot == "forward":
                del state[slot]
            else:
                state[slot] = stock or type(module).forward.__get__(module)


def _slot(module: nn.Module) -> str:
    """accelerate's device hooks wrap `forward`, and keep the real one under another name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _select_attention(model: nn.Module, implementation: str) -> None:
    """Name it in copies of the model's configs: other models may share the originals."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, config in list(vars(module).items()):
            if isinstance(config, PreTrainedConfig):
                config = copy.deepcopy(config, copies)
                config._attn_implementation = implementation
                setattr(module, name, config)
