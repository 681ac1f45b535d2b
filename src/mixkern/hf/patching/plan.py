"""Which adapter takes which layer of a model. If any layer that needs one has none, none do."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from mixkern.hf.adapters import (
    attention,
    experts,
    fp8,
    hyper,
    lora,
    loss,
    mlp,
    norm,
    residual,
    rotary,
)
from mixkern.hf.adapters.adapter import Adapter, Forward, Layer
from mixkern.hf.architectures import ARCHITECTURES, config_refusal
from mixkern.hf.architectures.row import Architecture
from mixkern.hf.options import Options
from mixkern.hf.patching.classes import (
    forward_slot,
    has_own_forward,
    is_dispatcher,
    is_wrapped,
    stock_class,
    stock_forward,
)
from mixkern.patch_report import Left

# The attributes in which the decoders keep their layers that mix tokens.
_MIXING = {
    *("attention", "attn", "multi_head_attention", "self_attention", "self_attn"),
    *("mamba", "mixer"),
}

# The adapters that a model can do without. Each looks through the whole model, changing nothing,
# and yields the layers that it takes and those of its kind that it leaves. It reads its own keyword
# in the options. Of two that take the same module, the earlier has it.
_FINDERS: tuple[Callable[[nn.Module, Options], Iterable[Layer | Left]], ...] = (
    experts.find,
    norm.find,
    hyper.find,
    residual.find,
    rotary.find,
    mlp.find,
    lora.find,
    loss.find,
    fp8.find,
)


@dataclass(frozen=True)
class Plan:
    options: Options
    mixing: tuple[Layer, ...]  # the layers that mix tokens
    others: tuple[Layer, ...]
    left: tuple[Left, ...]

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.mixing + self.others


def plan(model: nn.Module, options: Options) -> Plan:
    """Raises ValueError if the model cannot be patched whole."""
    if not (reason := _model_refusal(model)):
        row = ARCHITECTURES[models_in(model)[-1].config.model_type]
        mixing = [
            Layer(path, module, adapter)
            for path, module in model.named_modules()
            if (adapter := _adapter(module, row))
        ]
        chosen = _complete(model, options, mixing)
        if not (reason := _hub_refusal(model, chosen) or _layer_refusal(model, row, mixing)):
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
        for found in find(model, options):
            if isinstance(found, Left):
                left.append(found)
            elif found.path not in taken:
                taken.add(found.path)
                others.append(found)
    return Plan(options, tuple(mixing), tuple(others), tuple(x for x in left if x[0] not in taken))


def models_in(model: nn.Module) -> list[PreTrainedModel]:
    """Its transformers models, from the outermost to the decoder."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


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
            return f"{config.model_type} {reason}"
    if any(decoder not in models_in(part) for part in models):
        return "it holds several models; patch each decoder by itself"
    if not stock_forward(decoder).__module__.startswith("transformers."):
        return f"its {decoder.config.model_type} decoder runs code from outside transformers"
    return None


def _layer_refusal(model: nn.Module, row: Architecture, layers: list[Layer]) -> str | None:
    decoder = models_in(model)[-1]
    taken = {layer.module for layer in layers}
    inside = set(decoder.modules())
    for path, module in model.named_modules():
        if module in inside and path.rpartition(".")[2] in _MIXING:
            names = {stock_class(part).__name__ for part in module.modules()}
            if taken.isdisjoint(module.modules()) and names.isdisjoint(row.bystanders):
                return f"no adapter takes {path}, a {type(module).__name__}; use the stock layer"
    for layer in layers:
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
