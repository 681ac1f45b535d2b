"""Loading MXFP4 and block-FP8 checkpoints without expanding their experts.

transformers lets a "quantizer" reshape a model before the weights arrive and finish it after. The
two here are registered under names of their own, so other loads in the process never meet them.
"""

import copy
import math
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import MergeModulelist, SplitModulelist
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mixkern.hf.adapters import experts
from mixkern.hf.architectures import config_refusal
from mixkern.hf.packed_weights import Packed
from mixkern.ops.quant import Float8BlockQuantizer, GroupedTensor

BLOCK = 128
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def load(name: str, **options: Any) -> PreTrainedModel:
    config = options.get("config")
    if not isinstance(config, PreTrainedConfig):
        hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
        config = AutoConfig.from_pretrained(config or name, **hub)
    if reason := config_refusal(config):
        raise ValueError(f"mixkern cannot patch {name}: {config.model_type} {reason}")
    stored = dict(getattr(config, "quantization_config", None) or {})
    method = {"mxfp4": "mixkern_mxfp4", "fp8": "mixkern_fp8"}.get(stored.get("quant_method", ""))
    if method is None or options.get("quantization_config") is not None:
        return AutoModelForCausalLM.from_pretrained(name, **options)
    config = copy.deepcopy(config)
    config.quantization_config = {"quant_method": method, "stored": stored}
    # With a config at hand, transformers no longer reads settings from the other keywords.
    for key in [key for key in options if key in config.to_dict() and key != "dtype"]:
        setattr(config, key, options.pop(key))
    return AutoModelForCausalLM.from_pretrained(name, **options | {"config": config})


@register_quantization_config("mixkern_mxfp4")
@register_quantization_config("mixkern_fp8")
class _Config(QuantizationConfigMixin):
    dequantize = False

    def __init__(self, quant_method: str, stored: dict[str, Any]) -> None:
        self.quant_method, self.stored = quant_method, stored


class _Loader(HfQuantizer):
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        pass

    def param_needs_quantization(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def preprocess_model(self, model: PreTrainedModel, **options: Any) -> None:
        # Otherwise transformers 5.17 leaves every tensor that it renames in its stored dtype.
        self.pre_quantized = False
        self.layers: list[tuple[str, Any, dict[str, tuple[str, str]]]] = []
        for path, layer in model.named_modules():
            if reason := experts.obstacle(layer):
                raise ValueError(f"mixkern cannot keep {path} quantized: {reason}")
            if experts.replaces(layer):
                tensors = {
                    name: self._make_room(layer, name) for name in experts.projections(layer)
                }
                self.layers.append((path, layer, tensors))

    def _make_room(self, layer: Any, name: str) -> tuple[str, str]:
        """Swap a projection for the checkpoint's data and scales, and return their names."""
        raise NotImplementedError

    def postprocess_model(self, model: PreTrainedModel, **options: Any) -> None:
        for path, layer, tensors in self.layers:
            for name in (name for pair in tensors.values() for name in pair):
                if not _was_loaded(getattr(layer, name)):
                    raise ValueError(f"the checkpoint lacks the quantized {path}.{name}")
            layer._mixkern_packed = Packed(layer, tensors)
        # What is left is an ordinary model, which Trainer and `.to` take as any other.
        del model.config.quantization_config
        vars(model).pop("hf_quantizer", None)
        if self.layers:
            model.config.quantization_config = self.quantization_config.stored


@register_quantizer("mixkern_mxfp4")
class _Mxfp4Loader(_Loader):
    def _make_room(self, layer: Any, name: str) -> tuple[str, str]:
        count, columns, rows = getattr(layer, name).shape
        shape = count, rows, columns // 32
        _reserve(layer, f"{name}_blocks", (*shape, 16), torch.uint8)
        _reserve(layer, f"{name}_scales", shape, torch.uint8)
        # transformers' initialisation still writes to the stock weight, so a stand-in stays.
        delattr(layer, name)
        setattr(layer, name, torch.zeros(0, device="cpu"))
        return f"{name}_blocks", f"{name}_scales"

    def postprocess_model(self, model: PreTrainedModel, **options: Any) -> None:
        for _, layer, tensors in self.layers:
            for name in tensors:
                delattr(layer, name)
        super().postprocess_model(model, **options)


@register_quantizer("mixkern_fp8")
class _Fp8Loader(_Loader, FineGrainedFP8HfQuantizer):
    """The other FP8 matrices, a small part of such a model, are expanded: LoRA needs them so."""

    def preprocess_model(self, model: PreTrainedModel, **options: Any) -> None:
        block = self.quantization_config.stored.get("weight_block_size")
        if list(block or ()) != [BLOCK, BLOCK]:
            raise ValueError(f"weight_block_size is {block}; mixkern needs [{BLOCK}, {BLOCK}]")
        for file in options["checkpoint_files"]:
            _check_no_integer_weights(file)
        super().preprocess_model(model, **options)
        self.dense = {
            path: module
            for path, module in model.named_modules()
            if getattr(module._parameters.get("weight"), "ndim", 0) == 2
        }
        for module in self.dense.values():
            _reserve(module, "weight_scale_inv", _blocks(module.weight.shape), torch.float32)
        # Only the checkpoint knows which of them it has quantized.
        ignored = model._keys_to_ignore_on_load_missing or ()
        model._keys_to_ignore_on_load_missing = {*ignored, r"\.weight_scale_inv$"}

    def _make_room(self, layer: Any, name: str) -> tuple[str, str]:
        count, rows, columns = getattr(layer, name).shape
        if name == "gate_up_proj" and rows // 2 % BLOCK:
            raise ValueError(f"the experts' width is {rows // 2}; FP8 needs a multiple of {BLOCK}")
        _reserve(layer, name, (count, rows, columns), torch.float8_e4m3fn)
        _reserve(layer, f"{name}_scale_inv", (count, *_blocks((rows, columns))), torch.float32)
        return name, f"{name}_scale_inv"

    def postprocess_model(self, model: PreTrainedModel, **options: Any) -> None:
        for module in self.dense.values():
            scales = module._parameters.pop("weight_scale_inv")
            if _was_loaded(scales):
                data = module.weight.data.to(torch.float8_e4m3fn)[None]
                group = GroupedTensor.from_quantized(
                    data, scales.data[None], Float8BlockQuantizer()
                )
                module.weight.data = group.dequantize(self.dtype)[0]
        self.quantization_config.stored["modules_to_not_convert"] = list(self.dense)
        for conversion in model._weight_conversions:
            steps = getattr(conversion, "operations", [])
            steps[:] = [_Stack(x.dim) if isinstance(x, MergeModulelist) else x for x in steps]
        super().postprocess_model(model, **options)

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        self.dtype = dtype
        return dtype


class _Stack(MergeModulelist):
    """Saving undoes it. transformers 5.17 would then squeeze scales that are one block wide."""

    @property
    def reverse_op(self) -> SplitModulelist:
        return _Unstack(self.dim)


class _Unstack(SplitModulelist):
    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        stacked = next(iter(input_dict.values()))
        shape = (stacked[0] if isinstance(stacked, list) else stacked).select(self.dim, 0).shape
        members = super().convert(input_dict, *args, **kwargs)
        return {key: member.view(shape) for key, member in members.items()}


def _check_no_integer_weights(file: str) -> None:
    """Loading casts, which would hide FP4 weights or scales that are stored as bytes."""
    with safe_open(file, "pt") as tensors:
        for key in tensors.keys():  # noqa: SIM118
            dtype = tensors.get_slice(key).get_dtype()
            if dtype in ("I8", "U8", "F4", "F8_E5M2"):
                raise ValueError(f"{key} has dtype {dtype}; mixkern needs E4M3 and float scales")


def _blocks(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.ceil(n / BLOCK) for n in shape)


def _reserve(module: nn.Module, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    empty = torch.zeros(shape, dtype=dtype, device="meta")
    module.register_parameter(name, nn.Parameter(empty, requires_grad=False))


def _was_loaded(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "_is_hf_initialized", False)
