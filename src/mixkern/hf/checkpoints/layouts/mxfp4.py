"""gpt-oss's MXFP4: a stack X of experts is `X_blocks` (E, N, K/32, 16) and `X_scales`."""

from typing import Any, ClassVar

import torch
from transformers import PreTrainedModel

from mixkern.hf.adapters import experts
from mixkern.hf.checkpoints.files import Stored, lacks
from mixkern.hf.checkpoints.weights import Packable, Weight

BLOCK = 32


def check_config(settings: dict[str, Any], model: PreTrainedModel, keep: bool) -> None:
    layers = [layer for layer in model.modules() if experts.replaces(layer)]
    if keep and not (layers and all(layer.is_transposed for layer in layers)):
        raise ValueError("mixkern reads the mxfp4 layout only for experts stored as gpt-oss's are")


def join(settings: dict[str, Any], tensors: dict[str, Stored]) -> list[Weight]:
    ends = ("_blocks", "_scales")
    names = dict.fromkeys(name.rpartition("_")[0] for name in tensors if name.endswith(ends))
    for part in (name + end for name in names for end in ends):
        if part not in tensors:
            raise lacks(part)
    return [
        Mxfp4(name, tensors[f"{name}_blocks"], "mxfp4", tensors[f"{name}_scales"]) for name in names
    ]


class Mxfp4(Packable):
    TRANSPOSED: ClassVar = True
    scales: Stored

    @property
    def shape(self) -> tuple[int, ...]:
        count, rows, blocks, _ = self.data.shape
        return count, blocks * BLOCK, rows

    def check(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if len(shape) != 3 or shape[1] % BLOCK:
            raise ValueError(f"{self.data.name} is MXFP4, which cannot have the shape {shape}")
        count, columns, rows = shape
        self.data.require((count, rows, columns // BLOCK, BLOCK // 2), torch.uint8)
        self.scales.require((count, rows, columns // BLOCK), torch.uint8, torch.float8_e8m0fnu)
