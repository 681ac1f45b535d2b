"""Decays under a gate for each channel, which does not factor out of Q Kᵀ.

Halve a chunk again and again. Across a cut, a pair's decay is that from its earlier token to the
cut times that from the cut to its later token. Neither is above 1, and they leave a plain matrix
product. Each is a sum of gates, which is a product too, by a table of ones and zeros.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import dot, narrow
from mixkern._device.plans import allocate, launch
from mixkern.ops.delta_rule.kernels.chunks import operand_dtype
from mixkern.ops.delta_rule.kernels.decays import across

# A level's blocks have two halves of 2^level tokens. Two more levels have no cut inside a chunk.
UNTIL_END, SINCE_START = tl.constexpr(6), tl.constexpr(7)


class Cuts(NamedTuple):
    """Tables of (levels, tokens, tokens). Reading them takes less time than comparing places."""

    gates: Any  # for each token, the gates between it and its cut
    tokens: Any  # for each gate, those tokens; in bfloat16, whose products need no scale
    crossing: Any  # the pairs across a cut


@triton.jit
def _table(tables: tl.tensor, level: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    place = tl.arange(0, CHUNK)
    return tables + level * CHUNK * CHUNK + (place[:, None] * CHUNK + place[None, :])


@triton.jit
def cuts_kernel(cuts: tl.tuple, CHUNK: tl.constexpr) -> None:
    level = tl.program_id(0)
    t, s = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    late = ((t >> level) & 1 == 1) | (level == SINCE_START)
    gates = tl.where(((t ^ s) >> level == 0) & ((s <= t) == late), 1.0, 0.0)
    tl.store(_table(cuts.gates, level, CHUNK), gates)
    tokens = narrow(tl.trans(gates), cuts.tokens.dtype.element_ty)
    tl.store(_table(cuts.tokens, level, CHUNK), tokens)
    tl.store(_table(cuts.crossing, level, CHUNK), tl.where(across(t, s, level), 1.0, 0.0))


@triton.jit
def to_cut(cuts: tl.tuple, level: tl.tensor, logs: tl.tensor) -> tl.tensor:
    """The decay between each token and its cut, in each channel."""
    return tl.exp2(dot(tl.load(_table(cuts.gates, level, logs.shape[0])), logs))


@triton.jit
def to_gates(cuts: tl.tuple, level: tl.tensor, paths: tl.tensor, dg: tl.tensor) -> tl.tensor:
    """Add the paths through each token's `to_cut` to the gradients of the gates in it."""
    tokens = tl.load(_table(cuts.tokens, level, paths.shape[0]))
    return dot(tokens, narrow(paths, tokens.dtype), dg)


@triton.jit
def crossing_of(cuts: tl.tuple, level: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(_table(cuts.crossing, level, CHUNK))


def tabulate_cuts(like: Tensor, chunk: int) -> Cuts:
    dtype, shape = operand_dtype(like.dtype), (SINCE_START.value + 1, chunk, chunk)
    wide = dtype if dtype == torch.float32 else torch.bfloat16
    cuts = Cuts(*(allocate(like, *shape, dtype=own) for own in (dtype, wide, dtype)))
    launch(cuts_kernel, shape[:1], cuts, chunk)
    return cuts
