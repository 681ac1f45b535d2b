"""ModelOpt's FP8 and NVFP4: `X.weight`, `X.weight_scale`, and for NVFP4 `X.weight_scale_2`.

A matrix's own tensors say which it is in, so exclusions and MIXED_PRECISION need no reading.
"""

from typing import Any

import torch
from transformers import PreTrainedModel

from mixkern.hf.checkpoints.files import Stored, needed
from mixkern.hf.checkpoints.layouts import fp4_experts
from mixkern.hf.checkpoints.weights import E4M3, Packable, Weight, extras_of, others

_PER_ROW = "FP8_PER_CHANNEL_PER_TOKEN"
_ALGORITHMS = ("FP8", _PER_ROW, "NVFP4", "W4A16_NVFP4")


def check_config(settings: dict[str, Any], model: PreTrainedModel, keep: bool) -> None:
    experts = (vars(model.config) | settings).get("moe_quant_algo")
    schemes = _schemes(settings) + [{"quant_algo": experts}] * bool(experts)
    for scheme in schemes or [{}]:
        if (algorithm := scheme.get("quant_algo")) not in _ALGORITHMS:
            raise ValueError(
                f"its weights are in ModelOpt's {algorithm} layout; mixkern reads "
                f"{', '.join(_ALGORITHMS)}"
            )
        if "NVFP4" in algorithm and (size := scheme.get("group_size") or 16) != 16:
            raise ValueError(f"its NVFP4 group_size is {size}; mixkern needs 16")
    if settings.get("quant_method") == "fp8":
        fp4_experts.check_config(settings, model, keep)


def join(settings: dict[str, Any], tensors: dict[str, Stored]) -> list[Weight]:
    rows = any(scheme["quant_algo"] == _PER_ROW for scheme in _schemes(settings))
    # NVIDIA's copies of DeepSeek-V4 have all but the experts as DeepSeek stored them.
    mixed = settings.get("quant_method") == "fp8"
    weights: list[Weight] = []
    for name, data in tensors.items():
        if not name.endswith(".weight"):
            continue
        scales, second = needed(tensors, f"{name}_scale"), needed(tensors, f"{name}_scale_2")
        extras = extras_of(tensors, name)
        if second.name in tensors or (data.dtype == torch.uint8 and scales.name in tensors):
            weights.append(Packable(name, data, "nvfp4", scales, second, extras))
        elif scales.name in tensors or (data.dtype == E4M3 and not mixed):
            per_row = rows and scales.shape not in ((), (1,))
            weights.append(Packable(name, data, "fp8", None, scales, extras, per_row=per_row))
    return weights + (fp4_experts.join(settings, others(tensors, weights)) if mixed else [])


def _schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    if settings.get("quant_algo") == "MIXED_PRECISION" and settings.get("quantized_layers"):
        return list(settings["quantized_layers"].values())
    return [settings] if "quant_algo" in settings else []
