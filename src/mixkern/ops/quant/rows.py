"""The layout of a group whose members are runs of one matrix's rows, with sizes on the device."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from mixkern.ops.quant.recipe import Recipe, Shape, total


class Rows(NamedTuple):
    offsets: Tensor  # int64 (members + 1,), where each run starts and the last one ends
    height: int  # the matrix's
    width: int
    transposed: bool = False  # the members are the runs' transposes

    def transpose(self) -> "Rows":
        return Rows(self.offsets, self.height, self.width, not self.transposed)

    def read_shapes(self) -> list[Shape]:
        """This waits for the device."""
        sizes = [end - start for start, end in itertools.pairwise(self.offsets.tolist())]
        return [(self.width, n) if self.transposed else (n, self.width) for n in sizes]


def offsets_of(group_sizes: Tensor, height: int) -> Tensor:
    """Whatever the sizes are, the runs lie in order inside the matrix."""
    ends = group_sizes.long().clamp(0, height).cumsum(0).clamp(max=height)
    return torch.nn.functional.pad(ends, (1, 0))


def buffer_sizes(layout: list[Shape] | Rows, recipe: Recipe) -> tuple[int, int]:
    """The elements of a group's data and scale_inv; for runs of rows, in the worst case."""
    if not isinstance(layout, Rows):
        payloads = total([recipe.data_shape(shape) for shape in layout])
        return payloads, total([recipe.scale_shape(shape) for shape in layout])
    count, height, width = len(layout.offsets) - 1, layout.height, layout.width
    payloads = height * width // (2 if recipe.element == "e2m1" else 1)
    if recipe.per_tensor:
        return payloads, count
    down, across = recipe.stored_block[::-1] if layout.transposed else recipe.stored_block
    # Each run may end in a short block.
    return payloads, (height + count * (down - 1)) // down * ((width + across - 1) // across)
