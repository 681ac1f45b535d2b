"""Which adapter takes which layer of a model. If any layer that needs one has none, none do."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from torch import nn

from mixkern.hf.adapters import (
    attention,
    expert_lora,
    experts,
    fp8,
    hyper,
    llama4,
    lora,
    loss,
    mlp,
    norm,
    residual,
    rotary,
)
from mixkern.hf.adapters.adapter import Adapter, Forward, Layer
from mixkern.hf.architectures import ARCHITECTURES, WRAPPERS, config_refusal
from mixkern.hf.architectures.row import Architecture
from mixkern.hf.options import Options
from mixkern.hf.patching.causes import MIXING, cause
from mixkern.hf.patching.classes import (
    forward_slot,
    has_own_forward,
    is_dispatcher,
    is_wrapped,
    stock_class,
    stock_forward,
)
from mixkern.hf.patching.decoder import is_latent
from mixkern.hf.patching.models import every_model, models_in, wrappers_in
from mixkern.hf.patching.wrapper import WRAPPER
from mixkern.patch_report import Left

_Finder = Callable[[nn.Module, Options], Iterable[Layer | Left]]
# The adapters that a model can do without. Each looks through the whole model, changing nothing,
# and yields the layers that it takes and those of its kind that it leaves. It reads its own keyword
# in the options. Of two that take the same module, the earlier has it.
_FINDERS: tuple[_Finder, ...] = (
    experts.find,
    llama4.find,
    norm.find,
    hyper.find,
    residual.find,
    rotary.find,
    mlp.find,
    lora.find,
    expert_lora.find,
    loss.find,
    fp8.find,
)
# In a multimodal model the others look only through the decoder.
_BEYOND_THE_DECODER = (lora.find, loss.find)


@dataclass(frozen=True)
class Plan:
    options: Options
    mixing: tuple[Layer, ...]  # the layers that mix tokens
    others: tuple[Layer, ...]
    left: tuple[Left, ...]
    wrappers: tuple[Layer, ...]  # the multimodal model that reads the inputs, if one has to

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.mixing + self.others


def plan(model: nn.Module, options: Options) -> Plan:
    """Raises ValueError if the model cannot be patched whole."""
    if not (reason := _model_refusal(model) or _cache_refusal(model, options)):
        row = ARCHITECTURES[models_in(model)[-1].config.model_type]
        prefix, text = _text_part(model)
        mixing = [
            Layer(path, module, adapter)
            for path, module in text.named_modules(prefix=prefix)
            if (adapter := _adapter(module, row))
        ]
        chosen = _complete(model, options, mixing)
        if not (reason := _hub_refusal(model, chosen) or _layer_refusal(model, row, chosen)):
            return chosen
    raise ValueError(f"mixkern cannot patch {type(model).__name__}: {reason}")


def forwards(layer: Layer) -> Iterator[tuple[str, nn.Module, Forward]]:
    """Each module in it whose `forward` is to be replaced."""
    if layer.adapter.forward is not None:
        yield layer.path, layer.module, layer.adapter.forward
    for ending, forward in layer.adapter.parts.items():
        for path, part in layer.module.named_modules(prefix=layer.path):
            if stock_class(part).__name__.endswith(ending):
                yield path, part, forward


def _complete(model: nn.Module, options: Options, mixing: list[Layer]) -> Plan:
    taken = {path for layer in mixing for path, _, _ in forwards(layer)}
    others, left = [], []
    for find in _FINDERS:
        for found in _find(find, model, options):
            if isinstance(found, Left):
                left.append(found)
            elif found.path not in taken:
                taken.update([found.path], (path for path, _, _ in forwards(found)))
                others.append(found)
    kept = tuple(x for x in left if x[0] not in taken)
    return Plan(options, tuple(mixing), tuple(others), kept, tuple(_readers(model)))


def _find(find: _Finder, model: nn.Module, options: Options) -> Iterator[Layer | Left]:
    prefix, part = ("", model) if find in _BEYOND_THE_DECODER else _text_part(model)
    for found in find(part, options):
        if isinstance(found, Left):
            yield Left(f"{prefix}.{found[0]}".strip("."), *found[1:])
        else:
            yield replace(found, path=f"{prefix}.{found.path}".strip("."))


def _text_part(model: nn.Module) -> tuple[str, nn.Module]:
    """All of it, unless it has towers."""
    part = models_in(model)[-1] if wrappers_in(model) else model
    return _path(model, part), part


def _path(model: nn.Module, part: nn.Module) -> str:
    return next(path for path, module in model.named_modules() if module is part)


def _readers(model: nn.Module) -> Iterator[Layer]:
    for wrapper in wrappers_in(model)[-1:]:
        if WRAPPERS[wrapper.config.model_type].positions is not None:
            parameters = tuple(inspect.signature(stock_forward(wrapper)).parameters)[1:]
            yield Layer(_path(model, wrapper), wrapper, WRAPPER, parameters)


def _adapter(module: nn.Module, row: Architecture) -> Adapter | None:
    if adapter := row.classes.get(stock_class(module).__name__):
        return adapter
    return attention.ATTENTION if attention.replaces(module) and not row.indexed else None


def _model_refusal(model: nn.Module) -> str | None:
    models = models_in(model)
    if not models:
        return "it is not a transformers model and holds none"
    outer, decoder = models[0], models[-1]
    for config in outer.config, decoder.config:
        if reason := config_refusal(config):
            return f"{config.model_type} {reason}{cause(model)}"
    if decoder.config.model_type in WRAPPERS:
        return "its text model is not one of transformers' own"
    if any(decoder not in every_model(part) for part in models):
        return "it holds several models; patch each decoder by itself"
    for part in *wrappers_in(model)[-1:], decoder:
        if not stock_forward(part).__module__.startswith("transformers."):
            name = "decoder" if part is decoder else "model"
            return f"its {part.config.model_type} {name} runs code from outside transformers"
    return None


def _cache_refusal(model: nn.Module, options: Options) -> str | None:
    if options.fp8_cache and (is_latent(models_in(model)[-1].config) or not options.graphs):
        return "fp8_cache=True needs graphs=True, and attention that is neither latent nor sparse"
    return None


def _layer_refusal(model: nn.Module, row: Architecture, chosen: Plan) -> str | None:
    decoder, layers = models_in(model)[-1], chosen.mixing
    taken = {layer.module for layer in layers}
    inside = set(decoder.modules()) - {part for x in layers for _, part, _ in forwards(x)}
    for path, module in model.named_modules():
        if module in inside and path.rpartition(".")[2] in MIXING:
            names = {stock_class(part).__name__ for part in module.modules()}
            if taken.isdisjoint(module.modules()) and names.isdisjoint(row.bystanders):
                return f"no adapter takes {path}, a {type(module).__name__}; use the stock layer"
    for layer in *layers, *chosen.wrappers:
        changed = [path for path, part, _ in forwards(layer) if has_own_forward(part)]
        if layer.adapter is attention.ATTENTION and _is_bypassed(layer.module):
            changed = [layer.path]
        if changed:
            return (
                f"{changed[0]} has a forward of its own, which patching would lose or which would "
                "pass mixkern by; use the stock layer, or patch before wrapping it"
            )
    return None if taken else "it has no layer that mixes tokens"


def _hub_refusal(model: nn.Module, chosen: Plan) -> str | None:
    for layer in *chosen.mixing, *(x for x in chosen.others if x.adapter in experts.ADAPTERS):
        holder = layer.path.rpartition(".")[0]
        if hasattr(part := model.get_submodule(holder), "kernel_layer_name") and is_wrapped(part):
            return f"{holder} runs a kernel from the hub; load the model with use_kernels=False"
    return None


def _is_bypassed(module: nn.Module) -> bool:
    """Whether the instance has a `forward` that does not say that it wraps its class's."""
    if not is_wrapped(module):
        return False
    wrapped = inspect.unwrap(vars(module)[forward_slot(module)])
    function = getattr(wrapped, "__func__", wrapped)
    return not is_dispatcher(function) and function is not inspect.unwrap(stock_forward(module))
