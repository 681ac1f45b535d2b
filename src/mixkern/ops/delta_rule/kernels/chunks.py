"""What is worked out for each chunk of tokens before its state is known.

Q and K are the scaled queries and keys, and m and n their factors (see `split_norms`). With e the
decay from the chunk's start to a token, f that from a token to its end, and D that between two:

    A = (I + strict_lower(βn²·D∘KKᵀ))⁻¹        P = lower(D∘QKᵀ)
    W = A (βn·V − βn²·eK S)        O = scale·m·(eQ S + P W)        S ← e[-1]·S + fKᵀ W

A sequence's first gate counts as 0 here, and the scan applies it to the initial state in float32.
Under a strong one, that state's gradient would otherwise underflow.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import read, strided, write
from mixkern._device.gpu import cdiv
from mixkern._device.pieces import RaggedBatch
from mixkern._device.plans import allocate
from mixkern._device.slots import Saved, allocate_slots
from mixkern.ops.delta_rule.inputs import Rule

# The planes of `Chunks.norms`.
Q_POWER, Q_FACTOR, K_POWER, K_FACTOR = (tl.constexpr(i) for i in range(4))
# The planes of `Chunks.gates`: βn, βn², and for one gate a head βn²e, e, f and the running logs.
WRITE, RATE, ERASE, FROM_START, TO_END, COARSE, FINE = (tl.constexpr(i) for i in range(7))


class Chunks(NamedTuple):
    """Indexed by (row, token, head, column). A pair's column is its earlier token's place."""

    q: Any  # Q for each key head; with a gate for each channel, eQ for each value head
    k: Any  # K, or eK
    leaving: Any  # K, or fK
    inverse: Any  # A, rounded
    remainder: Any  # and what the rounding left: with β near 2, A alone errs by several percent
    pairs: Any  # P
    norms: Any
    gates: Any


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float32 else torch.float16


def by_token(like: Tensor, heads: int, columns: int, dtype: torch.dtype) -> Any:
    """Scratch in which a head's chunk is contiguous."""
    b, T = like.shape[:2]
    rows = allocate(like, heads, b, T, cdiv(columns, 16) * 16, dtype=dtype)
    return strided(rows.permute(1, 2, 0, 3))


def by_plane(like: Tensor, heads: int, planes: int) -> Any:
    """Scratch for numbers that belong to a token, with strides that no length recompiles."""
    b, T = like.shape[:2]
    rows = allocate(like, b, heads, planes, cdiv(T, 16) * 16, dtype=torch.float32)
    return strided(rows.permute(0, 3, 1, 2))


def allocate_chunks(call: Rule, batch: RaggedBatch, chunk: int) -> tuple[Chunks, Saved]:
    """Also room for each chunk's whole decay, in the slot of the state that it acts on."""
    v, (Hk, K), H = call.v, call.k.shape[2:], call.v.shape[2]
    dtype, by_channel = operand_dtype(v.dtype), call.g.ndim == 4
    q, k = (by_token(v, H if by_channel else Hk, K, dtype) for _ in range(2))
    inverse, pairs = (by_token(v, H, chunk, dtype) for _ in range(2))
    chunks = Chunks(
        *(q, k, by_token(v, H, K, dtype) if by_channel else k),
        *(inverse, inverse if dtype == torch.float32 else by_token(v, H, chunk, dtype), pairs),
        *(by_plane(v, Hk, 4), by_plane(v, H, 2 if by_channel else 7)),
    )
    return chunks, allocate_slots(v, batch, chunk, call.initial, call.g.shape[2:], torch.float32)


@triton.jit
def read_plane(planes: tl.tuple, where: tl.tuple, plane: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return read(planes, (where[0], where[1], where[2], plane), mask)


@triton.jit
def write_plane(
    planes: tl.tuple, where: tl.tuple, plane: tl.tensor, value: tl.tensor, mask: tl.tensor
) -> None:
    write(planes, (where[0], where[1], where[2], plane), value, mask)


@triton.jit
def plane_at(
    planes: tl.tuple, piece: tl.tuple, head: tl.tensor, plane: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    tokens = piece.start + tl.arange(0, CHUNK)
    return read(planes, (piece.row, tokens, head, plane), tokens < piece.stop)
