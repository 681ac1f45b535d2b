"""What the backward pass's two scans leave behind, so that every chunk can then stand alone."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixkern._device.gpu import cdiv
from mixkern._device.pieces import RaggedBatch
from mixkern._device.slots import Saved, allocate_slots
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels.chunks import by_token, operand_dtype


class Trail(NamedTuple):
    """S and W going forward, and dS and Z going back.

    Z is the gradient of the term that A multiplies. Each value channel of a chunk is in one unit.
    """

    tokens: Any  # W or Z
    units: Any  # their exponents, at the chunk's first token
    saved: Saved  # S before each chunk, or dS after it, as (slots, heads, V, K)


def allocate_trail(call: Rule, edges: Tensor | None, batch: RaggedBatch, chunk: int) -> Trail:
    v, (H, V), K = call.v, call.v.shape[2:], call.k.shape[3]
    dtype = operand_dtype(v.dtype)
    saved = allocate_slots(v, batch, chunk, edges, (H, V, cdiv(K, 16) * 16), dtype)
    return Trail(by_token(v, H, V, dtype), by_token(v, H, V, torch.uint8), saved)
