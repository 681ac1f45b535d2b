"""Decays between the tokens of a chunk. Each is exact for any gate, and none is above 1.

t is the later token of a pair, and s the earlier.
"""

import triton
import triton.language as tl

from mixkern._device.addressing import read
from mixkern._device.arithmetic import LOG2E

FORGOTTEN = tl.constexpr(-160.0)  # 2 to this power is 0 in float32
GRAIN = tl.constexpr(256.0)


@triton.jit
def logs_of(g: tl.tensor) -> tl.tensor:
    """In base 2, and finite."""
    return tl.maximum(g * LOG2E, FORGOTTEN, tl.PropagateNan.ALL)


@triton.jit
def first_decay(
    g: tl.tuple, piece: tl.tuple, head: tl.tensor, c: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """What a sequence's first gate does to the key channels c of its initial state."""
    if len(g.strides) == 4:
        mask = (piece.first < piece.end) & (c < K)
        return tl.exp(read(g, (piece.row, piece.first, head, c), mask))
    else:
        return tl.exp(read(g, (piece.row, piece.first, head), piece.first < piece.end))


@triton.jit
def split_logs(logs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A part whose sums are exact, and a small one, so that no strong gate swamps a weak one."""
    coarse = tl.floor(logs * GRAIN + 0.5) * (1 / GRAIN)
    return coarse, logs - coarse


@triton.jit
def between(coarse: tl.tensor, fine: tl.tensor) -> tl.tensor:
    """D, from the running sums of `split_logs`. It is 0 above the diagonal."""
    place = tl.arange(0, coarse.shape[0])
    logs = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    return tl.exp2(tl.where(place[:, None] >= place[None, :], logs, float("-inf")))


@triton.constexpr_function
def halvings(chunk: int) -> int:
    return chunk.bit_length() - 1


@triton.jit
def across(t: tl.tensor, s: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Whether two tokens lie in the two halves, of 2^level tokens each, of one block."""
    return (t ^ s) >> level == 1
