"""Attention's arguments, as every backend takes them."""

from typing import NamedTuple

from torch import Tensor

MULTIPLIERS = 0x21F0AAAD, 0x735A2D97  # of dropout's hash. Under 2³¹, so int64 holds their products


class Rule(NamedTuple):
    """Query i sits at p = q_offset + i. It sees keys p − left to p + right in kv_start..kv_end.

    An int `kv_start` or `kv_end` is already clipped to the keys; a tensor's values are not.
    """

    kv_start: int | Tensor
    kv_end: int | Tensor
    q_offset: int | Tensor | None  # None is kv_end − Tq, and occurs only with a tensor kv_end
    left: int
    right: int
    scale: float
    softcap: float  # 0 is off


class Packing(NamedTuple):
    """The sequences that share a batch of one row. The rule holds within each of them.

    Tokens past the last offset are padding: one more sequence, whose queries see no key.
    """

    cu_q: Tensor
    cu_k: Tensor
    longest_k: int | None  # a hint for choosing tiles


class Dropout(NamedTuple):
    """Each row and each key has a word: an odd 32-bit hash of its index plus its half of the seed.

    A weight is kept if the product of its two words, wrapped to int32, is over `threshold`. A row's
    index is its place in the lse, and a key's is its place along Tk, also when packed. The masks
    of two rows are related only if their words are in a ratio of small integers, which is about as
    rare as equal words.
    """

    seed: Tensor  # two int64s under 2³²: the rows' and the keys'
    rate: float

    @property
    def threshold(self) -> int:
        return int(self.rate * 2**28) * 16 - 2**31

    @property
    def gain(self) -> float:
        return 1 / (1 - self.rate)


class Attention(NamedTuple):
    q: Tensor  # all three have four axes; packed sequences are a batch of one
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    bias: Tensor | None
    rule: Rule
    packing: Packing | None
    dropout: Dropout | None
    deterministic: bool  # as if PyTorch's deterministic mode were on

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        """Those that get gradients."""
        return self.q, self.k, self.v, self.sinks, self.bias


def check_counts(cu_q: Tensor, cu_k: Tensor) -> None:
    if cu_q.shape[0] == 0:
        raise ValueError("cu_seqlens_q is empty; it needs to start at 0")
    if cu_k.shape != cu_q.shape:
        raise ValueError(
            f"cu_seqlens_k has shape {tuple(cu_k.shape)}; it needs (sequences+1={len(cu_q)})"
        )
