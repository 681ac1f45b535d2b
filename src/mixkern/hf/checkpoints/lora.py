"""Refusing the PEFT adapters that would be dropped: those for packed experts, above all.

PEFT looks for parameters, and packed experts have none, so it would skip them without a word. It
has no hook for this, so three of its entry points are wrapped. They act only on packed models.
"""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers.integrations import PeftAdapterMixin
from transformers.utils import is_peft_available

from mixkern._versions import transformers as private
from mixkern._versions.torch import own_parameters, replace_parameters
from mixkern.hf import packed_weights
from mixkern.hf.adapters import experts

Layers = dict[str, tuple[str, ...]]  # the projections of each packed layer


class Guard:
    """A packed layer's hook for `load_state_dict`. Making or unpickling one wraps PEFT."""

    def __init__(self) -> None:
        _wrap_peft()

    def __reduce__(self) -> tuple[type, tuple]:
        return Guard, ()

    def __call__(self, layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for key in state:
            if key.startswith(prefix) and "lora_" in key:
                raise _refusal(key)


def check_saved(name: str, hub: dict[str, Any], layers: Layers) -> None:
    from peft import load_peft_weights

    _check_tensors(load_peft_weights(name, "cpu", **hub), layers)


def check_placed(model: nn.Module) -> None:
    """transformers puts an offloaded layer's adapter where the layer will not find it."""
    for path, layer in model.named_modules():
        if hasattr(layer, "base_layer") and any(x.is_meta for x in layer.parameters()):
            raise ValueError(
                f"the adapter is for {path}, which device_map offloads; keep that layer on a "
                "device, or merge the adapter first"
            )


class _Refusal(ValueError):
    pass


def _refusal(name: str) -> ValueError:
    return _Refusal(
        f"the adapter is for {name}, and mixkern cannot apply one to experts that stay in MXFP4 or "
        'FP8. Target other layers only (as in "q_proj" or "shared_experts.down_proj"), or expand '
        'the experts by loading with quantization_config={"dequantize": True}'
    )


def _check_tensors(keys: Iterable[str], layers: Layers) -> None:
    # What stands around it differs between routes, and between the names of a layer's parts.
    numbers = {re.findall(r"\.\d+\.", path)[-1] for path in layers}
    for key in sorted(keys):
        start, found, _ = key.partition(".experts.")
        if found and not key.endswith("bias") and any(number in start for number in numbers):
            raise _refusal(key)


def _check_targets(config: Any, model: nn.Module, layers: Layers) -> None:
    """Raise if PEFT would adapt these experts, were they parameters."""
    # For "all-linear", PEFT saves the experts' bare names as targets whether or not it found them.
    # So if an adapter is only to be run, its tensors decide.
    bare = {projection for projections in layers.values() for projection in projections}
    if targeted := _targeted(config, model, layers, bare if config.inference_mode else set()):
        raise _refusal(targeted[0])


def _targeted(config: Any, model: nn.Module, layers: Layers, skip: set[str]) -> list[str]:
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    config = copy.deepcopy(config)
    with _as_parameters(model, layers):
        convert_peft_config_for_transformers(config, model, None)
    targets = [f".{name}" for name in set(getattr(config, "target_parameters", None) or ()) - skip]
    whole = tuple(getattr(config, "modules_to_save", None) or ())
    return [
        f"{path}.{projection}"
        for path, projections in layers.items()
        for projection in projections
        if f".{path}.{projection}".endswith(tuple(targets))
        or any(f"{name}." in f"{path}." for name in whole)
    ]


@contextmanager
def _as_parameters(model: nn.Module, layers: Layers) -> Iterator[None]:
    before = {(layer := model.get_submodule(path)): own_parameters(layer) for path in layers}
    try:
        for (layer, own), projections in zip(before.items(), layers.values(), strict=True):
            replace_parameters(layer, {name: nn.Parameter() for name in projections} | own)
        yield
    finally:
        for layer, own in before.items():
            replace_parameters(layer, own)


def _packed(model: nn.Module) -> Layers:
    return {
        path: experts.projections(layer)
        for path, layer in model.named_modules()
        if packed_weights.is_packed(layer)
    }


@functools.cache
def _wrap_peft() -> None:
    if not is_peft_available():
        return
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTuner

    BaseTuner.inject_adapter = _checking_targets(BaseTuner.inject_adapter)  # type: ignore[method-assign]
    for owner in (PeftModel, PeftAdapterMixin):
        owner.load_adapter = _checking_tensors(owner.load_adapter)  # type: ignore[method-assign]


def _checking_targets(inject: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(inject)
    def inject_adapter(
        self: Any, model: nn.Module, adapter_name: str, *args: Any, **kw: Any
    ) -> Any:
        if layers := _packed(model):
            try:
                _check_targets(self.peft_config[adapter_name], model, layers)
            except _Refusal:
                del self.peft_config[adapter_name]
                private.forget_failed_adapter(model)
                raise
        return inject(self, model, adapter_name, *args, **kw)

    return inject_adapter


def _checking_tensors(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_adapter(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (layers := _packed(self)):
            return load(self, *args, **kwargs)
        try:
            result = load(self, *args, **kwargs)
            _check_tensors(result.unexpected_keys, layers)
        except _Refusal:
            given = inspect.signature(load).bind(self, *args, **kwargs).arguments
            if (name := given.get("adapter_name") or "default") in getattr(self, "peft_config", ()):
                self.delete_adapter(name)
            raise
        return result

    return load_adapter
