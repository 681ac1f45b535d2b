"""Building a model from MXFP4 or block-FP8 weights, with its experts as stored.

transformers gets a `state_dict` of lazy tensors that already have their final form, so it places
and offloads them as it does any others. The other quantized matrices, a small part of such a model,
are expanded on the way: LoRA needs them so.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mixkern._versions import transformers as private
from mixkern._versions.transformers import Device, Lazy, Names
from mixkern.hf import packed_weights
from mixkern.hf.adapters import experts
from mixkern.hf.checkpoints import lora
from mixkern.hf.checkpoints.accounting import Account, Entry
from mixkern.hf.checkpoints.source import Source
from mixkern.hf.checkpoints.weights import UNQUANTIZED, Packable

_METHOD = "mixkern"
_PARALLEL = ("device_mesh", "distributed_config", "tp_plan", "tp_size")


def check_config(source: Source, skeleton: PreTrainedModel) -> None:
    """Raise if this model's experts cannot stay packed."""
    for path, layer in skeleton.named_modules():
        if reason := experts.obstacle(layer):
            raise ValueError(f"mixkern cannot keep {path} quantized: {reason}")
    if layers := _layers(skeleton):
        for option in _PARALLEL:
            if source.options.get(option) is not None:
                raise ValueError(f"{option} cannot split experts that stay quantized")
        if source.adapter:
            lora.check_saved(source.adapter, source.adapter_hub, layers)


def build(source: Source, names: Names, account: Account, keep: bool) -> tuple[Any, dict[str, Any]]:
    """The model and transformers' loading info. Unless `keep`, the experts are expanded too."""
    layers = {
        path: projections
        for path, projections in _layers(names.model).items()
        if keep and all(_is_packable(account.entries[f"{path}.{x}"]) for x in projections)
    }
    held: dict[str, dict[str, Any]] = {path: {} for path in layers}
    state = {weight.name: Lazy(weight.data.shape, weight.read) for weight in account.spare}
    scales = {}
    for target, entry in account.entries.items():
        path, _, projection = target.rpartition(".")
        if projection not in layers.get(path, ()):
            state |= {weight.name: Lazy(weight.shape, weight.read) for weight in entry.weights}
            continue
        first = entry.weights[0]
        assert isinstance(first, Packable)
        held[path][projection] = {}
        for index, (suffix, dtype) in enumerate(first.HELD.items()):
            shape = first.parts[index].shape
            if entry.to.is_stack:
                shape = len(entry.grid), len(entry.grid[0]) * shape[0], *shape[1:]
                scales[entry.to.converter] = suffix, first.scales.name.rpartition(".")[2]
            state[target + suffix] = Lazy(shape, functools.partial(_stack, entry, index, shape))
            held[path][projection][projection + suffix] = shape, str(dtype).removeprefix("torch.")

    config = copy.deepcopy(source.config)
    vars(config.get_text_config()).pop("quantization_config", None)
    config.quantization_config = {"quant_method": _METHOD, "layers": held}
    model, info = type(names.model).from_pretrained(
        None, config=config, state_dict=state, **_options(source, account, bool(layers))
    )
    # What is left is an ordinary model, which Trainer and `.to` take as any other.
    del model.hf_quantizer, model.config.quantization_config
    if layers:
        model.config.quantization_config = _saved_settings(source.settings, model)
    model.name_or_path = model.config.name_or_path = source.name
    names.teach_saving(model, scales)
    private.read_generation_config(model, source.name, source.hub, source.options)
    if source.adapter:
        name = source.options.get("adapter_name", "default")
        info = model.load_adapter(source.adapter, name, adapter_kwargs=source.adapter_hub).to_dict()
    return model, info


def _layers(model: PreTrainedModel) -> dict[str, tuple[str, ...]]:
    return {
        path: experts.projections(x) for path, x in model.named_modules() if experts.replaces(x)
    }


def _is_packable(entry: Entry) -> bool:
    return all(isinstance(weight, Packable) for weight in entry.weights)


def _stack(
    entry: Entry, index: int, shape: tuple[int, ...], device: Device, _: torch.dtype
) -> Tensor:
    """The codes or the scales of all experts, with the host holding one matrix at a time."""
    parts = (weight.read_part(index) for weight in entry.weights)  # type: ignore[attr-defined]
    first = next(parts)
    out = torch.empty((len(entry.weights), *first.shape), dtype=first.dtype, device=device)
    out[0] = first
    for place, part in enumerate(parts, 1):
        out[place] = part
    return out.view(shape)


def _options(source: Source, account: Account, packed: bool) -> dict[str, Any]:
    done = ("adapter_kwargs", "code_revision", "quantization_config", "torch_dtype")
    options = {key: value for key, value in source.options.items() if key not in done}
    dtype = options.get("dtype") or source.options.get("torch_dtype") or "auto"
    if dtype == "auto":
        stored = (entry.weights[0].data.dtype for entry in account.entries.values())
        dtype = source.config.dtype or next((x for x in stored if x in UNQUANTIZED), torch.bfloat16)
    # Packed experts are buffers, which would otherwise stay on the GPU in an offloaded layer.
    options.setdefault("offload_buffers", packed)
    return options | {"dtype": dtype, "output_loading_info": True}


def _saved_settings(settings: dict[str, Any], model: PreTrainedModel) -> dict[str, Any]:
    """The checkpoint's own, but saying that only the packed experts are still quantized."""
    if settings["quant_method"] != "fp8":
        return settings
    expanded = [
        path
        for path, module in model.named_modules()
        if getattr(getattr(module, "weight", None), "ndim", 0) == 2
        or (experts.replaces(module) and not packed_weights.is_packed(module))
    ]
    kept = {key: value for key, value in settings.items() if key != "modules_to_convert"}
    return kept | {"modules_to_not_convert": expanded}


@register_quantization_config(_METHOD)
class _Room(QuantizationConfigMixin):
    """For each packed layer and projection, the shapes and dtypes of its codes and scales."""

    def __init__(self, quant_method: str, layers: dict[str, Any]) -> None:
        self.quant_method, self.layers = quant_method, layers


@register_quantizer(_METHOD)
class _MakeRoom(HfQuantizer):
    """A "quantizer" is transformers' one way to reshape a model before `device_map` measures it."""

    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def preprocess_model(self, model: PreTrainedModel, **options: Any) -> None:
        self.pre_quantized = False  # so that each tensor is asked for in the model's dtype
        for path, projections in self.quantization_config.layers.items():
            layer = model.get_submodule(path)
            empty = {
                projection: {
                    name: torch.zeros(shape, dtype=getattr(torch, dtype), device="meta")
                    for name, (shape, dtype) in parts.items()
                }
                for projection, parts in projections.items()
            }
            packed_weights.pack(layer, empty, lora.Guard())
            private.skip_initialization(layer)

    def postprocess_model(self, model: PreTrainedModel, **options: Any) -> None:
        """The base class would mark the model as quantized."""
