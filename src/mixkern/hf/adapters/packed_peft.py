"""Showing packed weights to PEFT, which looks for parameters and would skip them without a word.

It has no hook for this, so three of its methods are wrapped. They act only on packed layers.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import is_peft_available

from mixkern._versions.torch import own_parameters, replace_parameters
from mixkern.hf import packed_linear, packed_weights
from mixkern.hf.adapters import expert_lora
from mixkern.hf.patching.classes import replace_forward
from mixkern.hf.patching.models import models_in


class Wrapped:
    """What a packed model keeps, so that PEFT is also wrapped wherever it is unpickled."""

    def __init__(self) -> None:
        wrap_peft()

    def __reduce__(self) -> tuple[type, tuple]:
        return Wrapped, ()


@functools.cache
def wrap_peft() -> None:
    if not is_peft_available():
        return
    from peft.tuners.tuners_utils import BaseTuner

    tuner: Any = BaseTuner
    tuner.inject_adapter = _injecting(tuner.inject_adapter)
    wrapper = expert_lora.peft_class()
    wrapper.get_param, wrapper.merge = _describing(wrapper.get_param), _merging(wrapper.merge)


def _injecting(inject: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(inject)
    def inject_adapter(self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        layers = {path: x for path, x in model.named_modules() if packed_weights.is_packed(x)}
        if not layers:
            return inject(self, model, adapter_name, *args, **kwargs)
        config, dtype = self.peft_config[adapter_name], next(iter(models_in(model)), model).dtype
        for path, layer in layers.items():
            if _needs_parameters(config, path, layer):
                _expand(layer, dtype)
        stacks = [x for x in layers.values() if _is_packed_stack(x)]
        with _as_saved(config) as shown, _as_parameters(stacks if shown else [], dtype):
            result = inject(self, model, adapter_name, *args, **kwargs)
        if hasattr(model, "hf_device_map"):
            refuse_offloaded(model)
        for wrapper in filter(expert_lora.is_wrapper, list(model.modules())):
            if packed_weights.is_packed(base := wrapper.get_base_layer()):
                replace_forward(wrapper, expert_lora.run_wrapper)
                like = _stand_in(base, wrapper.parameter_name, dtype).new_empty(0)
                # It follows the model's casts, and so has the dtype for a merge.
                wrapper.register_buffer("weight_like", _off_meta(like), persistent=False)
        return result

    return inject_adapter


def refuse_offloaded(model: nn.Module) -> None:
    """PEFT puts an offloaded layer's adapter on the meta device, where it has no values."""
    for path, layer in model.named_modules():
        if path.endswith(".base_layer"):
            own = *layer.parameters(recurse=False), *layer.buffers(recurse=False)
            if any(x.is_meta for x in own):
                raise ValueError(
                    f"the adapter is for {path.replace('.base_layer', '')}, which device_map "
                    "offloads; keep that layer on a device, or merge the adapter first"
                )


def _describing(get_param: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    @functools.wraps(get_param)
    def described(self: Any) -> Tensor:
        base, name = self.get_base_layer(), self.parameter_name
        if not packed_weights.is_packed(base) or name in own_parameters(base):
            return get_param(self)
        return _stand_in(base, name, self.weight_like.dtype)

    return described


def _merging(merge: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(merge)
    def expand_and_merge(self: Any, *args: Any, **kwargs: Any) -> None:
        base = self.get_base_layer()
        if packed_weights.is_packed(base) and self.parameter_name in packed_weights.names(base):
            _expand(base, self.weight_like.dtype)
        merge(self, *args, **kwargs)

    return expand_and_merge


def _needs_parameters(config: Any, path: str, layer: nn.Module) -> bool:
    """Whether PEFT is to train a copy of the layer, or to parametrize its dense weight."""
    parts = [part for part in path.split(".") if part != "base_layer"]
    holders = [".".join(parts[: end + 1]) for end in range(len(parts))]
    if any(x.endswith(tuple(getattr(config, "modules_to_save", None) or ())) for x in holders):
        return True
    targets = tuple(f".{name}" for name in getattr(config, "target_parameters", None) or ())
    return isinstance(layer, nn.Linear) and f".{'.'.join(parts)}.weight".endswith(targets)


def _expand(layer: nn.Module, dtype: torch.dtype) -> None:
    names = packed_weights.names(layer)
    packed_linear.unpack(layer, dtype)
    for name in names:
        layer.get_parameter(name).requires_grad_(False)


def _is_packed_stack(layer: nn.Module) -> bool:
    return packed_weights.is_packed(layer) and not isinstance(layer, nn.Linear)


def _stand_in(layer: Any, name: str, dtype: torch.dtype) -> Tensor:
    """It has the stock parameter's shape and device, and no memory. A use of its values shows."""
    weight = packed_weights.weight(layer, name)
    values = torch.full((), torch.nan, dtype=dtype, device=weight.codes.device).expand(weight.shape)
    return nn.Parameter(values.mT if layer.is_transposed else values, requires_grad=False)


def _off_meta(x: Tensor) -> Tensor:
    return torch.empty_like(x, device="cpu") if x.is_meta else x


@contextmanager
def _as_saved(config: Any) -> Iterator[bool]:
    """Whether an adapter can have tensors for experts.

    PEFT saves their names as targets whether or not it found them, so a saved config may name them
    beside settings that it refuses for them.
    """
    if not (config.inference_mode and getattr(config, "target_parameters", None)):
        yield True
        return
    dropout, config.lora_dropout = config.lora_dropout, 0.0  # which inference does not use
    try:
        is_plain = config.init_lora_weights in (True, False, "gaussian", "eva")
        yield is_plain and not (config.use_dora or config.lora_bias)
    finally:
        config.lora_dropout = dropout


@contextmanager
def _as_parameters(layers: list[nn.Module], dtype: torch.dtype) -> Iterator[None]:
    before = {layer: own_parameters(layer) for layer in layers}
    try:
        for layer, own in before.items():
            shown = {name: _stand_in(layer, name, dtype) for name in packed_weights.names(layer)}
            # PEFT nests its wrappers, and so names their tensors, in the stock parameters' order.
            order = sorted(shown | own, key=lambda name: (name.startswith("down"), name))
            replace_parameters(layer, {name: (shown | own)[name] for name in order})
        yield
    finally:
        for layer, own in before.items():
            replace_parameters(layer, own)
