"""Block FP8: `X.weight` in E4M3, and `X.weight_scale_inv` with a scale for each 128 × 128."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mixkern._versions.transformers import Device
from mixkern.hf.adapters import experts
from mixkern.hf.checkpoints.files import Stored
from mixkern.hf.checkpoints.weights import Packable, Weight, lacks
from mixkern.ops.quant import Float8BlockQuantizer, GroupedTensor

BLOCK = 128
_SCALES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


def check_config(settings: dict[str, Any], model: PreTrainedModel, keep: bool) -> None:
    block = settings.get("weight_block_size")
    if list(block or ()) != [BLOCK, BLOCK]:
        raise ValueError(f"weight_block_size is {block}; mixkern needs [{BLOCK}, {BLOCK}]")
    if settings.get("fmt", "e4m3") != "e4m3":
        raise ValueError(f"its FP8 format is {settings['fmt']}; mixkern needs e4m3")
    for place in (settings, vars(model.config)):
        if algorithm := place.get("moe_quant_algo"):
            raise ValueError(f"its experts are in {algorithm}, which mixkern does not read")
    for place in (settings, vars(model.config)):
        if place.get("expert_dtype") == "fp4":
            raise ValueError(
                "its expert_dtype is fp4; mixkern does not read FP4 experts beside FP8"
            )
    for path, layer in model.named_modules():
        if not (keep and experts.replaces(layer)):
            continue
        if layer.is_transposed:
            raise ValueError(f"mixkern cannot keep {path} in FP8: its matrices are transposed")
        # The gate's last block would hold the first rows of the up matrix.
        if layer.has_gate and (width := layer.down_proj.shape[-1]) % BLOCK:
            raise ValueError(f"the experts' width is {width}; FP8 needs a multiple of {BLOCK}")


def join(settings: dict[str, Any], tensors: dict[str, Stored]) -> list[Weight]:
    weights: list[Weight] = []
    for name, data in tensors.items():
        scales = tensors.get(f"{name}_scale_inv")
        if data.dtype == torch.float8_e4m3fn and scales is None and name.endswith(".weight"):
            scales = tensors.get(name.removesuffix("weight") + "scale")  # DeepSeek-V4's name
        if scales is not None:
            weights.append(BlockFp8(name, data, scales))
        elif data.dtype == torch.float8_e4m3fn:
            weights.append(_Unscaled(name, data))
    return weights


class BlockFp8(Packable):
    HELD: ClassVar = {"": torch.float8_e4m3fn, "_scale_inv": torch.float32}

    def check(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if len(shape) < 2:
            raise ValueError(f"{self.data.name} has block scales, but it is no matrix")
        self.data.require(shape, torch.float8_e4m3fn)
        self.scales.require((*shape[:-2], *(math.ceil(n / BLOCK) for n in shape[-2:])), *_SCALES)

    def read_part(self, index: int) -> Tensor:
        return self.scales.read().float() if index else self.data.read()

    def read(self, device: Device, dtype: torch.dtype) -> Tensor:
        data, scales = (self.read_part(i).to(device).contiguous() for i in range(2))
        data, scales = (x.view(-1, *x.shape[-2:]) for x in (data, scales))
        group = GroupedTensor.from_quantized(data, scales, Float8BlockQuantizer())
        return torch.stack(group.dequantize(dtype)).view(self.shape)


class _Unscaled(Weight):
    """An error only if the model has a place for it."""

    def check(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        raise lacks(f"{self.name}_scale_inv, the scales of an FP8 tensor")
