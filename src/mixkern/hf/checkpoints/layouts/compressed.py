"""compressed-tensors' FP8 (`X.weight`), and its FP4 and INT4 (`X.weight_packed`).

Each has `X.weight_scale`. NVFP4's values are also divided by `X.weight_global_scale`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from mixkern.hf.adapters import experts
from mixkern.hf.checkpoints.files import Stored, needed
from mixkern.hf.checkpoints.weights import BLOCK, E4M3, Packable, Weight, extras_of

Scheme = dict[str, Any]


def reads(settings: dict[str, Any], model: PreTrainedModel) -> bool:
    """Whether all of it is in this reader's schemes. The rest is left to the library."""
    schemes = schemes_of(settings)
    return (
        bool(schemes)
        and all(map(_format, schemes))
        and settings.get("quantization_status") in (None, "compressed", "frozen")
        and (settings.get("sparsity_config") or {}).get("format", "dense") == "dense"
        and not any(map(experts.obstacle, model.modules()))  # Llama 4's become linear layers
    )


def check_config(settings: dict[str, Any], model: PreTrainedModel, keep: bool) -> None:
    for group in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        if any(not step["location"].startswith("weight") for step in group["apply"]):
            raise ValueError("its transform_config rotates activations, which mixkern does not do")


def join(settings: dict[str, Any], tensors: dict[str, Stored]) -> list[Weight]:
    schemes = schemes_of(settings)
    names = dict.fromkeys(
        key.rpartition(".")[0] + ".weight"
        for key, x in tensors.items()
        if key.endswith((".weight_packed", ".weight_scale"))
        or (key.endswith(".weight") and x.dtype == E4M3)
    )
    weights: list[Weight] = []
    for name in names:
        choices = [_weight(scheme, name, tensors) for scheme in schemes]
        weights.append(max(choices, key=_fit) if len(choices) > 1 else choices[0])
    return weights


def schemes_of(settings: dict[str, Any]) -> list[Scheme]:
    groups = (settings.get("config_groups") or {}).values()
    return [
        group["weights"] | {"format": group.get("format") or settings.get("format")}
        for group in groups
        if isinstance(group, dict) and group.get("weights")
    ]


def _format(scheme: Scheme) -> str | None:
    kind = scheme.get("type", "int"), scheme.get("num_bits", 8)
    size, stored = scheme.get("group_size") or 0, scheme["format"]
    if not scheme.get("symmetric", True) or scheme.get("actorder") in (True, "group", "dynamic"):
        return None
    if kind == ("float", 8) and stored in ("float-quantized", "naive-quantized", "mixed-precision"):
        if list(scheme.get("block_structure") or ()) == [BLOCK, BLOCK]:
            return "block_fp8"
        return "fp8" if scheme.get("strategy") in ("channel", "tensor") else None
    if kind == ("float", 4) and str(stored).endswith(("fp4-pack-quantized", "mixed-precision")):
        return {16: "nvfp4", 32: "mxfp4"}.get(size)
    if kind == ("int", 4) and stored in ("pack-quantized", "mixed-precision"):
        return "int4" if size > 0 and size % 32 == 0 else None
    return None


def _weight(scheme: Scheme, name: str, tensors: dict[str, Stored]) -> Packable:
    format, scales = _format(scheme) or "", needed(tensors, f"{name}_scale")
    data = needed(tensors, name if format.endswith("fp8") else f"{name}_packed")
    extras = extras_of(tensors, name, "weight_shape")
    if format == "fp8":
        per_row = scheme["strategy"] == "channel"
        return Packable(name, data, format, None, scales, extras, per_row=per_row)
    if format == "nvfp4":
        factors = needed(tensors, f"{name}_global_scale")
        return Packable(name, data, format, scales, factors, extras, divide=True)
    if format == "int4":
        stated, repeat = needed(tensors, f"{name}_shape"), scheme["group_size"] // 32
        return _Int4(name, data, format, scales, None, extras, repeat=repeat, stated=stated)
    return Packable(name, data, format, scales, None, extras)


def _fit(weight: Packable) -> tuple[bool, int]:
    """Among several schemes, a matrix is in the one that its tensors fit, or come closest to."""
    try:
        weight.check(weight.shape, torch.float32)
    except ValueError:
        return False, sum(isinstance(x.dtype, torch.dtype) for x in weight.parts)
    return True, len(weight.parts)


@dataclass(frozen=True, kw_only=True)
class _Int4(Packable):
    stated: Stored  # its shape

    def check(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().check(shape, dtype)
        self.stated.require((2,), torch.int32, torch.int64)
        if (stated := tuple(self.stated.read().tolist())) != shape:
            raise ValueError(f"{self.stated.name} is {stated}; it needs to be {shape}")
