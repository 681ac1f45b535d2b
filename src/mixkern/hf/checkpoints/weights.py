"""A weight as a checkpoint stores it: one tensor, or codes with their scales."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from mixkern._versions.transformers import Device
from mixkern.hf.checkpoints.files import Stored

UNQUANTIZED = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True)
class Weight:
    """An unquantized tensor. `name` is what the weight is called when it is stored so."""

    name: str
    data: Stored

    @property
    def parts(self) -> tuple[Stored, ...]:
        return (self.data,)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the values that it stands for."""
        return self.data.shape

    def check(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        """Raise unless it gives the values of a tensor of the model with this shape and dtype."""
        if dtype.is_floating_point and self.data.dtype not in UNQUANTIZED:
            raise ValueError(
                f"{self.data.name} has dtype {self.data.dtype}, but the checkpoint has no scale "
                "for it in a layout that its config names and mixkern reads"
            )
        self.data.require(shape)

    def read(self, device: Device, dtype: torch.dtype) -> Tensor:
        # A view of the mapped file would change when the model is saved over it.
        return self.data.read().to(device, dtype, copy=True)


@dataclass(frozen=True)
class Packable(Weight, ABC):
    """Codes and scales that the experts' kernels take as they are."""

    # The suffixes and dtypes of the codes and of the scales, in a layer that keeps them.
    HELD: ClassVar[dict[str, torch.dtype]]
    scales: Stored

    @property
    def parts(self) -> tuple[Stored, ...]:
        return self.data, self.scales

    @abstractmethod
    def read_part(self, index: int) -> Tensor:
        """The codes (0) or the scales (1), in the dtype that `HELD` gives."""


def lacks(name: str) -> ValueError:
    return ValueError(f"the checkpoint lacks {name}")
