"""Choosing how a row of logits is shared among programs."""

from typing import NamedTuple

from mixkern._device.gpu import cdiv, chooser, power_of_2


class Tiles(NamedTuple):
    tokens: int  # in a step
    steps: int  # in a part
    parts: int  # a power of two, at least as many as there are
    warps: int


@chooser
def choose(rows: int, vocabulary: int) -> Tiles:
    """A program reads the last launch's sums for all its row's parts, so many rows have fewer."""
    tokens = 2048
    steps = cdiv(vocabulary, tokens * (128 if rows <= 16 else 32))
    return Tiles(tokens, steps, power_of_2(cdiv(vocabulary, tokens * steps), 2), 4)
