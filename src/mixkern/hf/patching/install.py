"""Putting the adapters into one model, and taking them out."""

import copy
import inspect
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from mixkern._versions.transformers import (
    attention_of,
    choose_attention,
    choose_experts,
    choose_own_attention,
)
from mixkern.hf import packed_linear, packed_weights
from mixkern.hf.adapters import experts, packed_peft
from mixkern.hf.adapters.adapter import NAME
from mixkern.hf.decoding import engine
from mixkern.hf.inputs.batch import read_for_generate
from mixkern.hf.options import Options
from mixkern.hf.patching import surroundings
from mixkern.hf.patching.classes import (
    forward_slot,
    is_wrapped,
    replace_forward,
    restore_forward,
    stock_class,
)
from mixkern.hf.patching.decoder import Patched, decode
from mixkern.hf.patching.models import every_model, holders, models_in
from mixkern.hf.patching.plan import Plan, forwards, plan

# Plain functions on the instance, so that a model's head keeps its class.
_OVERRIDES = {
    "create_masks_for_generate": read_for_generate,
}


def patch(model: nn.Module, options: Options) -> Plan:
    chosen = plan(model, options)
    decoder = models_in(model)[-1]
    stock = attention_of(decoder.config)
    _select_attention(model, decoder, NAME)
    install(model, chosen, stock)
    if models_in(model) == [decoder]:
        surroundings.enlist(decoder)
    return chosen


def options_of(model: nn.Module) -> Options:
    """Those that it was last patched with, or else the defaults."""
    patched = vars(models_in(model)[-1]).get("_mixkern")
    return Options() if patched is None else patched.options


def install(model: nn.Module, chosen: Plan, attention: str = NAME) -> None:
    """For a model whose config names our attention. `attention` is the one that it named before."""
    engine.forget(model)
    models = models_in(model)
    layers = chosen.layers + chosen.wrappers
    wanted = {module: forward for x in layers for _, module, forward in forwards(x)}
    for module in model.modules():
        _drop_state(module)
        if module in wanted:
            replace_forward(module, wanted[module])
        elif module is not models[-1]:
            restore_forward(module)
    _install_decoder(models[-1], attention, not any(m.can_generate() for m in models), chosen)
    if any(map(packed_weights.is_packed, model.modules())):
        vars(models[-1])["_mixkern_peft"] = packed_peft.Wrapped()
    for head in models:
        if head.can_generate():
            vars(head).update(_OVERRIDES)
    for layer in layers:
        state = vars(layer.module)
        if layer.state is not None:
            state["_mixkern_state"] = layer.state
        if layer.adapter in experts.ADAPTERS:
            # Their own config, since other experts of the model may have to stay stock.
            state["_mixkern_config"], state["config"] = state["config"], copy.copy(state["config"])
            choose_experts(state["config"], NAME)


def unpatch(model: nn.Module) -> None:
    decoders = [part for part in every_model(model) if "_mixkern" in vars(part)]
    if not decoders:
        return
    engine.forget(model)
    if packed := [module for module in model.modules() if packed_weights.is_packed(module)]:
        learns = next(decoders[-1].parameters()).requires_grad  # under PEFT they stay frozen
        for module in packed:
            names = packed_weights.names(module)
            packed_linear.unpack(module, decoders[-1].dtype)
            for name in names:
                module.get_parameter(name).requires_grad_(learns)
        for part in holders(model, decoders[-1]):
            vars(part.config).pop("quantization_config", None)
    for module in model.modules():
        restore_forward(module)
        _drop_state(module)
        state = vars(module)
        for name, function in _OVERRIDES.items():
            if state.get(name) is function:
                del state[name]
    for decoder in decoders:
        patched = vars(decoder).pop("_mixkern")
        vars(decoder).pop("_mixkern_peft", None)
        if patched.wrapper is not None:
            vars(decoder)[forward_slot(decoder)] = patched.wrapper
        _select_attention(model, decoder, patched.attention)
        if holders(model, decoder) == [decoder]:
            surroundings.dismiss(decoder)


def _drop_state(module: nn.Module) -> None:
    state = vars(module)
    state.pop("_mixkern_state", None)
    if "_mixkern_config" in state:
        state["config"] = state.pop("_mixkern_config")


def _install_decoder(decoder: nn.Module, attention: str, alone: bool, chosen: Plan) -> None:
    state = vars(decoder)
    replaced = tuple({stock_class(x.module) for x in chosen.mixing if x.adapter.forward})
    if patched := state.get("_mixkern"):
        state["_mixkern"] = replace(patched, alone=patched.alone and alone, options=chosen.options)
        return
    parameters = tuple(inspect.signature(type(decoder).forward).parameters)[1:]
    wrapper = None
    if is_wrapped(decoder):  # ours comes first, and calls it
        slot = forward_slot(decoder)
        wrapper, state[slot] = state[slot], type(decoder).forward.__get__(decoder)
    # A model that was built under our name never had another attention.
    attention = "eager" if attention == NAME else attention
    state["_mixkern"] = Patched(attention, parameters, alone, replaced, wrapper, chosen.options)
    replace_forward(decoder, decode)


def _select_attention(model: nn.Module, decoder: nn.Module, implementation: str) -> None:
    """Name it in copies of the model's configs: other models may share the originals."""
    copies: dict[int, Any] = {}
    inside, around = set(decoder.modules()), holders(model, decoder)
    for module in model.modules():
        for name, config in list(vars(module).items()):
            if isinstance(config, PreTrainedConfig):
                config = copy.deepcopy(config, copies)
                if module in inside:
                    choose_attention(config, implementation)
                elif module in around:  # a wrapper's config holds those of its towers
                    choose_own_attention(config, implementation)
                    choose_attention(config.get_text_config(), implementation)
                setattr(module, name, config)
