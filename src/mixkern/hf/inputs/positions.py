"""Where a pass's tokens stand in their documents. `cached` counts the cache's slots."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern.hf.inputs.batch import Batch


def default_positions(
    batch: Batch, cached: Tensor | int, tokens: Tensor, skip_masked: bool
) -> Tensor:
    """(B or 1, T): those that the stock model gives each document alone and unpadded."""
    if skip_masked:
        positions = document_counts(batch, running_counts(batch, cached, tokens)) - 1
    else:
        positions = own_slots(cached, tokens) - first_slots(batch, tokens.device)
    return positions.clamp(min=0)


def own_slots(cached: Tensor | int, tokens: Tensor) -> Tensor:
    """(1, T)."""
    cached = cached.to(tokens.device) if isinstance(cached, Tensor) else cached
    return torch.arange(tokens.shape[1], device=tokens.device).unsqueeze(0) + cached


def first_slots(batch: Batch, device: torch.device) -> Tensor | int:
    """The slot at which each token's document starts. It broadcasts to (B, T)."""
    if batch.documents is not None:
        return batch.documents.first.to(device)
    return 0 if batch.start is None else batch.start[:, None].to(device)


def running_counts(batch: Batch, cached: Tensor | int, tokens: Tensor) -> Tensor:
    """(B, T + 1): each row's real tokens before this pass, and then up to each of its tokens."""
    (rows, length), device = tokens.shape[:2], tokens.device
    if batch.real is None:
        steps = torch.arange(length + 1, device=device).expand(rows, -1)
    else:
        steps = F.pad(batch.real.to(device).cumsum(1), (1, 0))
    if batch.count is None:
        return steps + (cached.to(device) if isinstance(cached, Tensor) else cached)
    return steps + (batch.count[:, None].to(device) - steps[:, -1:])


def document_counts(batch: Batch, running: Tensor) -> Tensor:
    """(B, T): the real tokens of its document up to each token, itself included."""
    if batch.documents is None:
        return running[:, 1:]
    before = running.gather(1, batch.documents.first.to(running))
    return running[:, 1:] - before


def restart_positions(positions: Tensor, batch: Batch) -> Tensor:
    """(…, B, T), from a wrapper's, which run through a row's documents and its cached tokens."""
    positions = positions[..., -batch.length :]
    if batch.documents is None:
        return positions
    positions, first = torch.broadcast_tensors(positions, batch.documents.first.to(positions))
    return (positions - positions.gather(-1, first.long())).clamp(min=0)
