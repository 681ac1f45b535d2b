"""gpt-oss's MXFP4: a stack X of experts is `X_blocks` (E, N, K/32, 16) and `X_scales`."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mixkern._versions.transformers import Device
from mixkern.hf.adapters import experts
from mixkern.hf.checkpoints.files import Stored
from mixkern.hf.checkpoints.weights import Packable, Weight, lacks
from mixkern.ops.quant import GroupedTensor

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
    return [Mxfp4(name, tensors[f"{name}_blocks"], tensors[f"{name}_scales"]) for name in names]


class Mxfp4(Packable):
    HELD: ClassVar = {"_blocks": torch.uint8, "_scales": torch.uint8}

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

    def read_part(self, index: int) -> Tensor:
        return self.parts[index].read().view(torch.uint8)

    def read(self, device: Device, dtype: torch.dtype) -> Tensor:
        group = GroupedTensor.from_mxfp4(*(self.read_part(i).to(device) for i in range(2)))
        return torch.stack([matrix.T for matrix in group.dequantize(dtype)])
