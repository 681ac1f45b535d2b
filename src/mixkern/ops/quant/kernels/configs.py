"""Choosing the tiles. Every kernel here is bound by memory and needs almost no shared memory."""

from typing import Literal, NamedTuple

from mixkern._device.gpu import chooser
from mixkern.ops.quant.recipe import Recipe

Pass = Literal["quantize", "dequantize"]


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int


@chooser
def choose(pass_: Pass, recipe: Recipe, aligned: bool, transposed: bool) -> Tiles:
    """To quantize, a tile holds whole blocks. The search for the amax takes the same tiles."""
    if pass_ == "dequantize":
        return Tiles(32 if aligned else 16, 128, 4)
    if recipe.block == (128, 128):
        return Tiles(128, 128, 8 if aligned else 16)
    if transposed:  # 64 rows of 16-bit values fill a line of memory
        return Tiles(64, 128, 8)
    if not aligned:  # every element takes an address, so a thread holds fewer
        return Tiles(16, 128, 4)
    if recipe.has_amax:  # each tile makes an atomic update, and they all queue on one line
        return Tiles(64, 128, 8 if recipe.element == "e2m1" else 4)
    return Tiles(32, 128, 4)
