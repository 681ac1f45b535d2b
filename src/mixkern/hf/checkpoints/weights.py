"""A weight as a checkpoint stores it: one tensor, or codes with their scales."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from mixkern._versions.transformers import Device
from mixkern.hf.checkpoints.files import Stored
from mixkern.ops.quant import PackedWeight

UNQUANTIZED = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
BLOCK = 128  # the side of block FP8's squares
_NUMBERS = UNQUANTIZED[:3]
# They change no weight, since activations are not quantized.
_EXTRAS = ("activation_scale", "input_scale", "input_global_scale", "input_zero_point")


class _Format(NamedTuple):
    codes: tuple[torch.dtype, ...]
    per_element: int
    scales: tuple[torch.dtype, ...] = ()
    block: tuple[int, int] = (1, 1)


_FORMATS = {
    "fp8": _Format((E4M3,), 1),
    "block_fp8": _Format((E4M3,), 1, (*_NUMBERS, E8M0), (BLOCK, BLOCK)),
    "mxfp4": _Format((torch.int8, torch.uint8), 2, (E8M0, torch.uint8), (1, 32)),
    "nvfp4": _Format((torch.uint8,), 2, (E4M3,), (1, 16)),
    "int4": _Format((torch.int32,), 8, _NUMBERS, (1, 32)),
}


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
        # A view of a mapped file would change when the model is saved over it.
        return self.data.read().to(device, dtype, copy=True)


@dataclass(frozen=True)
class Packable(Weight):
    """The stored tensors of a `PackedWeight`, whose codes are `data`."""

    TRANSPOSED: ClassVar = False  # whether the model holds the values as (K, N)
    format: str
    scales: Stored | None = None
    factors: Stored | None = None
    extras: tuple[Stored, ...] = ()  # that are only saved again
    divide: bool = False
    per_row: bool = False  # whether each row has a factor
    repeat: int = 1  # how many of the format's blocks share a stored scale

    @property
    def fields(self) -> tuple[Stored | None, ...]:
        return self.data, self.scales, self.factors

    @property
    def kind(self) -> tuple:
        """What matrices need to have in common to be stacked."""
        fields = tuple(x and (x.dtype, x.shape) for x in self.fields)
        return self.format, self.divide, self.repeat, fields

    @property
    def parts(self) -> tuple[Stored, ...]:
        return *filter(None, self.fields), *self.extras

    @property
    def shape(self) -> tuple[int, ...]:
        *rest, columns = self.data.shape or (0,)
        return *rest, columns * _FORMATS[self.format].per_element

    def check(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        codes, per_element, scales, (height, width) = _FORMATS[self.format]
        if len(shape) < 2 or shape[-1] % per_element or (self.factors and len(shape) > 2):
            raise ValueError(f"{self.data.name} is {self.format}, which cannot have shape {shape}")
        *stack, N, K = shape
        self.data.require((*stack, N, K // per_element), *codes)
        if self.scales:
            blocks = math.ceil(N / height), math.ceil(K / width / self.repeat)
            self.scales.require((*stack, *blocks), *scales)
        if self.factors:
            shapes = [(N, 1), (N,)] if self.per_row else [(), (1,)]
            self.factors.require(shapes[self.factors.shape == shapes[1]], *_NUMBERS)

    def field_shape(self, index: int) -> tuple[int, ...]:
        """That of the codes (0), the scales (1) or the factors (2), as the kernels take them."""
        shape = self.fields[index].shape  # type: ignore[union-attr]
        if index == 1 and self.repeat > 1:
            return *shape[:-1], math.ceil(self.shape[-1] / _FORMATS[self.format].block[1])
        return (math.prod(shape),) if index == 2 else shape

    def read_field(self, index: int) -> Tensor:
        tensor, shape = self.fields[index].read(), self.field_shape(index)  # type: ignore[union-attr]
        if index == 1 and self.repeat > 1:
            tensor = tensor.repeat_interleave(self.repeat, -1)[..., : shape[-1]]
        return tensor.reshape(shape).contiguous()

    def read(self, device: Device, dtype: torch.dtype) -> Tensor:
        scales, factors = (
            self.read_field(i).to(device) if self.fields[i] else None for i in (1, 2)
        )
        codes = self.read_field(0).to(device)
        codes = codes.flatten(2) if self.TRANSPOSED else codes
        values = PackedWeight(self.format, codes, scales, factors, self.divide).dequantize(dtype)
        return values.mT.contiguous() if self.TRANSPOSED else values


def extras_of(tensors: dict[str, Stored], name: str, *more: str) -> tuple[Stored, ...]:
    """The scales of activations, and the tensors with these last names, beside a weight."""
    beside = (f"{name.rpartition('.')[0]}.{leaf}" for leaf in (*_EXTRAS, *more))
    return tuple(tensors[key] for key in beside if key in tensors)


def others(tensors: dict[str, Stored], weights: list[Weight]) -> dict[str, Stored]:
    """The tensors that are part of none of the weights."""
    joined = {part.name for weight in weights for part in weight.parts}
    return {name: x for name, x in tensors.items() if name not in joined}
