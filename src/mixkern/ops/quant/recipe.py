"""What decides a quantized tensor's bits, and where they lie in its buffers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, int]
HADAMARD_SIGNS = 0xD7E8  # bit i set: the ith of 16 values is negated
FLOAT32_MAX = torch.finfo(torch.float32).max


class Element(NamedTuple):
    """The float format of one payload."""

    bits: int
    mantissa_bits: int
    bias: int
    largest: float
    largest_exponent: int


ELEMENTS = {
    "e4m3": Element(bits=8, mantissa_bits=3, bias=7, largest=448.0, largest_exponent=8),
    "e5m2": Element(bits=8, mantissa_bits=2, bias=15, largest=57344.0, largest_exponent=15),
    "e2m1": Element(bits=4, mantissa_bits=1, bias=1, largest=6.0, largest_exponent=2),
}
_BLOCK_COLUMNS = {"block": 128, "mx": 32, "nvfp4": 16}


class Recipe(NamedTuple):
    """A format and the rule for its scales. The fields are plain, so that ops can take them."""

    scaling: str  # "delayed", "current", "block", "mx" or "nvfp4"
    element: str  # a key of ELEMENTS
    square: bool = False  # blocks are as tall as they are wide
    power_of_2: bool = False  # float scales lose their mantissa
    round_up: bool = False  # MX scales round up, so that no payload saturates
    amax_epsilon: float = 0.0
    stochastic: bool = False
    signs: int | None = None  # the sign mask of a Hadamard transform of each 16 values, if any
    amax_after: bool = False  # the tensor's amax is that of the transformed values

    @property
    def format(self) -> tuple[str, str, bool]:
        """The leading fields, which are all that reading the bits takes."""
        return self.scaling, self.element, self.square

    @property
    def per_tensor(self) -> bool:
        return self.scaling in ("delayed", "current")

    @property
    def has_amax(self) -> bool:
        return self.per_tensor or self.scaling == "nvfp4"

    @property
    def block(self) -> Shape:
        """The elements that share a scale. One scale for the tensor puts no bounds on them."""
        columns = _BLOCK_COLUMNS.get(self.scaling, 1)
        return columns if self.square else 1, columns

    @property
    def stored_block(self) -> Shape:
        """The elements under one entry of scale_inv. NVFP4 repeats a square's scale on each row."""
        return self.block if self.scaling == "block" else (1, self.block[1])

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.uint8 if self.scaling in ("mx", "nvfp4") else torch.float32

    def data_shape(self, shape: Sequence[int]) -> Shape:
        return shape[0], shape[1] // 2 if self.element == "e2m1" else shape[1]

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if self.per_tensor:
            return (1,)
        rows, columns = self.stored_block
        return (shape[0] + rows - 1) // rows, (shape[1] + columns - 1) // columns

    @property
    def column_multiple(self) -> int:
        return 16 if self.signs is not None else 2 if self.element == "e2m1" else 1

    def members(
        self, shapes: Sequence[Sequence[int]], data: Tensor, scale_inv: Tensor, amax: Tensor | None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """Each member's views of a group's flat data, scale_inv and amax."""
        payloads = split(data, [self.data_shape(shape) for shape in shapes])
        scales = split(scale_inv, [self.scale_shape(shape) for shape in shapes])
        for i in range(len(shapes)):
            yield payloads[i], scales[i], None if amax is None else amax[i : i + 1]


# The formats of training in FP8: blocks of 1 × 128, and of 128 × 128. Scales that are not powers of
# two keep each block's largest value exact, and a trained model leans on those outliers.
BLOCK = _BLOCK_COLUMNS["block"]
STRIPS = Recipe("block", "e4m3")
SQUARES = Recipe("block", "e4m3", square=True)


def size(shape: Sequence[int]) -> int:
    """The elements in a shape of one or two axes."""
    return shape[0] * shape[1] if len(shape) == 2 else shape[0]


def total(shapes: Sequence[Sequence[int]]) -> int:
    return sum([size(shape) for shape in shapes])


def split(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Views of these shapes that lie back to back in `flat`."""
    views, start = [], 0
    for shape in shapes:
        views.append(flat[start : start + size(shape)].view(shape))
        start = start + size(shape)
    return views
