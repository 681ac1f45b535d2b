"""compressed-tensors' other schemes, which transformers and that library decode.

They do so without looking at shapes, and know fewer schemes for experts than for linear layers.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from mixkern.hf.adapters import experts
from mixkern.hf.checkpoints.files import Stored, lacks
from mixkern.hf.checkpoints.layouts import compressed
from mixkern.hf.checkpoints.layouts.compressed import Scheme, schemes_of
from mixkern.hf.checkpoints.weights import Weight

_EXPERT = re.compile(r"\.experts\.\d+\.")
_EXPERT_SCHEMES = "FP8 with a scale for each row or matrix, or symmetric packed integers"


def check_config(settings: dict[str, Any], model: PreTrainedModel, keep: bool) -> None:
    schemes = schemes_of(settings)
    for scheme in schemes:
        if scheme.get("type") == "float" and (scheme["num_bits"] != 8 or scheme.get("group_size")):
            kind = "NV" if scheme.get("group_size") == 16 else "MX"
            raise ValueError(
                f"its weights are in compressed-tensors' {kind}FP{scheme['num_bits']} layout "
                f"({scheme['format']}), which mixkern does not read for this model and config"
            )
    compressed.check_config(settings, model, keep)
    if schemes and not any(map(_suits_experts, schemes)) and _experts(model):
        raise ValueError(f"compressed-tensors experts need to be {_EXPERT_SCHEMES}")


def join(settings: dict[str, Any], tensors: dict[str, Stored]) -> list[Weight]:
    schemes = schemes_of(settings)
    weights: list[Weight] = []
    for key, data in tensors.items():
        if not (schemes and key.endswith((".weight", ".weight_packed"))):
            continue
        name = key.removesuffix("_packed")
        ends = ("_scale", "_shape", "_zero_point", "_g_idx")
        others = {end: tensors[name + end] for end in ends if name + end in tensors}
        if others or key != name or data.dtype in (torch.float8_e4m3fn, torch.int8):
            weights.append(_Compressed(name, data, others, schemes))
        elif _EXPERT.search(name) and all(scheme.get("type") != "float" for scheme in schemes):
            weights.append(_Unpacked(name, data))
    return weights


def check_loaded(model: PreTrainedModel) -> None:
    dtype = model.get_input_embeddings().weight.dtype
    if any(x.dtype != dtype for layer in _experts(model) for x in layer.parameters()):
        raise ValueError(
            f"transformers {transformers.__version__} does not give compressed-tensors experts the "
            f"model's dtype, {dtype}; install transformers 5.27 or newer"
        )


@dataclass(frozen=True)
class _Compressed(Weight):
    others: dict[str, Stored]
    schemes: list[Scheme]

    @property
    def parts(self) -> tuple[Stored, ...]:
        return self.data, *self.others.values()

    @property
    def shape(self) -> tuple[int, ...]:
        stored = self.others.get("_shape")
        return tuple(stored.read().tolist()) if stored else self.data.shape

    def check(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if "_scale" not in self.others:
            raise lacks(f"{self.name}_scale")
        if len(shape) != 2:
            raise ValueError(f"{self.data.name} has scales, but it is no matrix")
        errors = []
        for scheme in self.schemes:  # it has to fit one of them
            try:
                return self._check(scheme, *shape)
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    def _check(self, scheme: Scheme, rows: int, columns: int) -> None:
        if self.data.name == self.name:
            self.data.require((rows, columns))
        else:
            self.data.require((rows, math.ceil(columns * scheme["num_bits"] / 32)), torch.int32)
            if "_shape" not in self.others:
                raise lacks(f"{self.name}_shape")
            if self.shape != (rows, columns):
                raise ValueError(f"{self.name}_shape is {self.shape}; it needs {(rows, columns)}")
        scales = self.others["_scale"]
        if scheme.get("strategy") == "tensor":
            scales.require((1,) if scales.shape else ())
        else:
            width = max(scheme.get("group_size") or 0, 0) or columns
            height, width = scheme.get("block_structure") or (1, width)
            scales.require((math.ceil(rows / height), math.ceil(columns / width)))
        if not scheme.get("symmetric", True) and "_zero_point" not in self.others:
            raise lacks(f"{self.name}_zero_point")
        if _EXPERT.search(self.name):
            decoded = self.data.dtype in (torch.float8_e4m3fn, torch.int32)
            if not (decoded and _suits_experts(scheme)) or "_g_idx" in self.others:
                raise ValueError(f"{self.data.name} is an expert's, so it needs {_EXPERT_SCHEMES}")


class _Unpacked(Weight):
    def check(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        raise lacks(f"{self.name}_packed: beside packed layers, transformers needs packed experts")


def _suits_experts(scheme: Scheme) -> bool:
    if scheme.get("type") == "float":
        return scheme.get("strategy") in ("channel", "tensor")
    packed = scheme["format"] in ("pack-quantized", "mixed-precision")
    return packed and scheme.get("symmetric", True) and scheme.get("actorder") != "group"


def _experts(model: PreTrainedModel) -> list[torch.nn.Module]:
    """The stacked ones. The library runs a list of experts as it does any linear layers."""
    layers = [x for x in model.modules() if not isinstance(x, torch.nn.ModuleList)]
    return [layer for layer in layers if experts.replaces(layer) or experts.obstacle(layer)]
