"""Building a model from quantized weights, with its experts or all of its matrices as stored.

transformers gets a `state_dict` of lazy tensors that already have their final form, so it places
and offloads them as it does any others, and reads one at a time.
"""

import copy
import functools
import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mixkern._versions import transformers as private
from mixkern._versions.transformers import Device, Lazy, Names
from mixkern.hf import packed_linear, packed_weights
from mixkern.hf.adapters import experts, packed_peft
from mixkern.hf.checkpoints import saving
from mixkern.hf.checkpoints.accounting import Account, Entry
from mixkern.hf.checkpoints.source import Source
from mixkern.hf.checkpoints.weights import BLOCK, UNQUANTIZED, Packable
from mixkern.ops.quant import PackedWeight

_METHOD = "mixkern"
_PARALLEL = ("device_mesh", "distributed_config", "tp_plan", "tp_size")
_LOG = logging.getLogger("mixkern")


def check_config(source: Source, skeleton: PreTrainedModel, dense: bool) -> None:
    """Raise if this model's weights cannot stay packed."""
    for path, layer in skeleton.named_modules():
        if reason := experts.obstacle(layer):
            raise ValueError(f"mixkern cannot keep {path} quantized: {reason}")
    if dense or any(map(experts.replaces, skeleton.modules())):
        for option in _PARALLEL:
            if source.options.get(option) is not None:
                raise ValueError(f"{option} cannot split weights that stay quantized")


def build(
    source: Source, names: Names, account: Account, keep: bool, dense: bool
) -> tuple[Any, dict[str, Any]]:
    """The model and transformers' loading info. `keep` packs experts, and `dense` linear layers."""
    layers = _stacks(names.model, account) if keep else {}
    layers |= _linears(names.model, account) if dense else {}
    room: dict[str, dict[str, Any]] = {path: {} for path in layers}
    left_out = [x for x in account.spare if not x.name.endswith(saving.CACHE_SCALES)]
    state = {weight.name: Lazy(weight.data.shape, weight.read) for weight in left_out}
    for target, entry in account.entries.items():
        path, _, name = target.rpartition(".")
        if name in layers.get(path, ()):
            room[path][name], tensors = _packed(name, entry)
            state |= {f"{path}.{key}": tensor for key, tensor in tensors.items()}
        elif entry.to.converter in names.added:
            shape = tuple(names.tensors[target].shape)
            state[target] = Lazy(shape, functools.partial(_values, entry, shape))
        else:
            state |= {weight.name: Lazy(weight.shape, weight.read) for weight in entry.weights}

    config = copy.deepcopy(source.config)
    vars(config.get_text_config()).pop("quantization_config", None)
    config.quantization_config = {"quant_method": _METHOD, "layers": room}
    model, info = type(names.model).from_pretrained(
        None, config=config, state_dict=state, **_options(source, account, bool(layers))
    )
    # What is left is an ordinary model, which Trainer and `.to` take as any other.
    del model.hf_quantizer, model.config.quantization_config
    for layer in map(model.get_submodule, layers):
        if isinstance(layer, nn.Linear):
            packed_linear.convert(layer, vars(layer).pop("weight").dtype)
    model.name_or_path = model.config.name_or_path = source.name
    names.teach_saving(model)
    saving.remember(model, source, names, account)
    private.read_generation_config(model, source.name, source.hub, source.options)
    if source.adapter:
        if layers:
            packed_peft.wrap_peft()
        name = source.options.get("adapter_name", "default")
        info = model.load_adapter(source.adapter, name, adapter_kwargs=source.adapter_hub).to_dict()
    return model, info


def _stacks(model: PreTrainedModel, account: Account) -> dict[str, tuple[str, ...]]:
    """The layers of experts that can stay packed, with their projections."""
    layers: dict[str, tuple[str, ...]] = {}
    for path, layer in model.named_modules():
        if not experts.replaces(layer):
            continue
        entries = [account.entries[f"{path}.{name}"] for name in experts.projections(layer)]
        if all(_can_pack(entry, layer.is_transposed) for entry in entries):
            layers[path] = experts.projections(layer)
        elif any(isinstance(entry.weights[0], Packable) for entry in entries):
            _LOG.warning("%s is expanded, since its matrices cannot be stacked as stored", path)
    return layers


def _linears(model: PreTrainedModel, account: Account) -> dict[str, tuple[str, ...]]:
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    return {
        path: ("weight",)
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
        and (entry := account.entries.get(f"{path}.weight"))
        and entry.to.target not in tied
        and _can_pack(entry, transposed=False)
    }


def _can_pack(entry: Entry, transposed: bool) -> bool:
    """Whether its matrices are quantized alike, and the model takes them as they are stored."""
    first = entry.weights[0]
    if not all(isinstance(x, Packable) and x.kind == first.kind for x in entry.weights):  # type: ignore[attr-defined]
        return False
    assert isinstance(first, Packable)
    # The gate's last square would hold the first rows of the up matrix.
    straddles = first.format == "block_fp8" and len(entry.grid[0]) > 1 and first.shape[0] % BLOCK
    is_direct = entry.to.converter is None or entry.to.is_stack
    return is_direct and not straddles and transposed == first.TRANSPOSED


def _packed(name: str, entry: Entry) -> tuple[tuple, dict[str, Lazy]]:
    """A `PackedWeight`'s fields with shapes and dtypes for tensors, and those tensors by name."""
    first = entry.weights[0]
    assert isinstance(first, Packable)
    fields: list[Any] = [None] * 3
    tensors = {}
    for index, key in enumerate(packed_weights.buffer_names(name, first.format)):
        if stored := first.fields[index]:
            shape = first.field_shape(index)
            if entry.to.is_stack:
                shape = len(entry.grid), len(entry.grid[0]) * shape[0], *shape[1:]
            fields[index] = shape, str(stored.dtype).removeprefix("torch.")
            tensors[key] = Lazy(shape, functools.partial(_field, entry, index, shape))
    return (first.format, fields, first.divide), tensors


def _field(entry: Entry, index: int, shape: tuple[int, ...], device: Device, _: Any) -> Tensor:
    """The codes, scales or factors of all its matrices, with the host holding one at a time."""
    weights: list[Any] = entry.weights
    dtype = weights[0].fields[index].dtype
    out = torch.empty(shape, dtype=dtype, device=device)
    # As bytes, since not every device can copy E8M0.
    for place, weight in zip(out.view(torch.uint8).view(len(weights), -1), weights, strict=True):
        place.copy_(weight.read_field(index).flatten().view(torch.uint8))
    return out


def _values(entry: Entry, shape: tuple[int, ...], device: Device, dtype: torch.dtype) -> Tensor:
    return torch.cat([weight.read(device, dtype) for weight in entry.weights]).view(shape)


def _options(source: Source, account: Account, packed: bool) -> dict[str, Any]:
    done = ("adapter_kwargs", "code_revision", "quantization_config", "torch_dtype")
    options = {key: value for key, value in source.options.items() if key not in done}
    dtype = options.get("dtype") or source.options.get("torch_dtype") or "auto"
    if dtype == "auto":
        stored = (entry.weights[0].data.dtype for entry in account.entries.values())
        dtype = source.config.dtype or next((x for x in stored if x in UNQUANTIZED), torch.bfloat16)
    # Packed weights are buffers, which would otherwise stay on the GPU in an offloaded layer.
    options.setdefault("offload_buffers", packed)
    return options | {"dtype": dtype, "output_loading_info": True}


@register_quantization_config(_METHOD)
class _Room(QuantizationConfigMixin):
    """For each packed layer and weight, its format and the shapes and dtypes of its tensors."""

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
        for path, weights in self.quantization_config.layers.items():
            layer = model.get_submodule(path)
            stock = getattr(layer, "weight", None)
            packed_weights.hold(layer, {name: _empty(*x) for name, x in weights.items()})
            if isinstance(layer, nn.Linear):
                # Initializing a model writes to `weight`, from the layer's parents too.
                vars(layer)["weight"] = stock
            else:
                private.skip_initialization(layer)

    def postprocess_model(self, model: PreTrainedModel, **options: Any) -> None:
        """The base class would mark the model as quantized."""


def _empty(format: str, fields: list[Any], divide: bool) -> PackedWeight:
    codes, scales, factors = (
        x and torch.zeros(x[0], dtype=getattr(torch, x[1]), device="meta") for x in fields
    )
    return PackedWeight(format, codes, scales, factors, divide)
