"""DeepSeek-V4's: block FP8, but an expert's `X.weight` is E2M1, with E8M0 scales in `X.scale`."""

from typing import Any

import torch
from transformers import PreTrainedModel

from mixkern.hf.checkpoints.files import Stored, needed
from mixkern.hf.checkpoints.layouts import block_fp8
from mixkern.hf.checkpoints.weights import E4M3, Packable, Weight, others


def check_config(settings: dict[str, Any], model: PreTrainedModel, keep: bool) -> None:
    block_fp8.check_config(settings, model, keep=False)  # FP4 has no squares for a width to fit


def join(settings: dict[str, Any], tensors: dict[str, Stored]) -> list[Weight]:
    weights: list[Weight] = []
    for name, data in tensors.items():
        if ".experts." in name and name.endswith(".weight") and data.dtype != E4M3:
            key = f"{name}_scale_inv"  # transformers saves them under this name
            key = key if key in tensors else name.removesuffix("weight") + "scale"
            if key in tensors or data.dtype in (torch.int8, torch.uint8):
                weights.append(Packable(name, data, "mxfp4", needed(tensors, key)))
    return weights + block_fp8.join(settings, others(tensors, weights))
