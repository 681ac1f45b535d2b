"""The torch backend's dropout mask, which is formed one block at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from mixkern.ops.attention.inputs import MULTIPLIERS, Dropout

LOW_BITS = 2**32 - 1


class Words(NamedTuple):
    """The words that `Dropout` describes, as int32."""

    rows: Tensor  # (B, Hq, Tq, 1)
    keys: Tensor  # (Tk,), or (B, 1, 1, Tk) where the batch rows number their keys differently
    dropout: Dropout

    def cut(self, rows: slice, keys: slice) -> "Words":
        return Words(self.rows[:, :, rows], self.keys[..., keys], self.dropout)

    def factors(self, dtype: torch.dtype) -> Tensor:
        """What multiplies each weight: 0 or the gain."""
        return (self.rows * self.keys > self.dropout.threshold).to(dtype).mul_(self.dropout.gain)


def words_of(dropout: Dropout | None, q: Tensor, k: Tensor) -> Words | None:
    if dropout is None:
        return None
    (B, Tq, Hq, _), (row_seed, key_seed) = q.shape, dropout.seed
    rows = _words(row_seed, B * Hq * Tq).view(B, Hq, Tq, 1)
    return Words(rows, _words(key_seed, k.shape[1]), dropout)


def _words(seed: Tensor, count: int) -> Tensor:
    x = (torch.arange(count, device=seed.device) + seed) & LOW_BITS
    for multiplier in MULTIPLIERS:
        x = (x * multiplier) & LOW_BITS
        x ^= x >> 15
    return (x | 1).int()
