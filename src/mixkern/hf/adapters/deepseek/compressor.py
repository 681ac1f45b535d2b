"""Compressors: every `rate` real tokens of a sequence are pooled into one entry.

Groups are counted from a sequence's first real token, so padding and packing do not move them.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from mixkern.hf.adapters.deepseek.rotary import Rotation
from mixkern.hf.inputs.batch import Batch
from mixkern.hf.inputs.positions import document_counts, running_counts
from mixkern.hf.refusals import refuse


@dataclass(frozen=True)
class Groups:
    """How a pass's tokens fall into groups. A row's last group may be incomplete."""

    running: Tensor  # (B, T + 1): as `running_counts`, of the tokens that join a group
    first: Tensor | None  # if packed, each token's document's first entry in its row
    counts: Tensor  # (B, T): `document_counts`
    layer: Any  # the cache's
    capacity: int  # the slots that the cache has room for
    waiting: int | None  # the tokens of every row's open group, if this pass does not complete it


def group_tokens(
    batch: Batch, hidden: Tensor, rate: int, cache: Cache | None, index: int
) -> Groups:
    """For layer `index`, before its cache is updated."""
    layer, cached, length = None, 0, hidden.shape[1]
    if cache is not None:
        layer = cache.layers[index] if index < len(cache.layers) else None
        if not hasattr(layer, "update_compressed_states"):
            refuse("a cache without compressed layers; make it with config=model.config")
        cached = cache.get_seq_length(index)
    running, first = running_counts(batch, cached, hidden), None
    counts = document_counts(batch, running)
    if batch.documents is not None:
        # A document's last tokens stay out unless they fill a group, so the next starts a new one.
        starts, real = batch.documents.first.to(running), running.diff()
        lengths = torch.zeros_like(real).scatter_add(1, starts, real).gather(1, starts)
        joins = real * ((counts <= lengths // rate * rate) | (starts == starts[:, -1:]))
        running = F.pad(joins.cumsum(1), (1, 0))
        first = running.gather(1, starts) // rate
    # Without padding the host knows when no group ends, as in most steps of decoding.
    known = layer and batch.start is None and not (layer.is_compileable or layer.record_past)
    waiting = cached % rate if known and cached and cached % rate + length < rate else None
    capacity = length if batch.pages else getattr(layer, "max_compression_len", cached + length)
    return Groups(running, first, counts, layer, capacity, waiting)


def compress(module: Any, name: str, hidden: Tensor, groups: Groups) -> Tensor:
    """(B, entries, D), the cached ones included. `module` is a compressor or an indexer."""
    rate, (rows, length), layer = module.compress_rate, hidden.shape[:2], groups.layer
    tokens = torch.cat([module.kv_proj(hidden), module.gate_proj(hidden)], -1)
    # The tail holds the tokens that the next entry will read, and zeros for those yet to come.
    tail = None if layer is None else layer.compression_tails.get(name)
    if tail is not None and groups.waiting is not None:
        start = tail.shape[1] - rate + groups.waiting
        layer.compression_tails[name] = tail.slice_scatter(tokens, 1, start, start + length)
        return layer.compressed_states[name]

    # An overlapping entry also reads the group before its own, and has a projection for each.
    span = module.position_bias.shape[1] // module.head_dim * rate
    if tail is None:
        tail = tokens.new_zeros(rows, span, tokens.shape[-1])
    running, skipped = groups.running, groups.running.diff() == 0
    origin, count = running[:, :1] // rate * rate, (length + rate - 1) // rate
    places = (running[:, 1:] - (origin + 1)).clamp(min=0)
    placed = F.pad(tail, (0, 0, 0, count * rate)).scatter_add(
        1,
        (places + (span - rate))[..., None].expand_as(tokens),
        tokens.masked_fill(skipped[..., None], 0),
    )
    positions = origin + torch.arange(0, count * rate, rate, device=hidden.device)
    if groups.first is not None:
        firsts = torch.zeros_like(positions).scatter_reduce(
            1, places // rate, groups.first.masked_fill(skipped, 0), "amax"
        )
        positions = positions - rate * firsts

    entries = module.kv_norm(_pool(module, placed, positions)).to(tokens.dtype)
    rotate = Rotation(*module.rotary_emb(hidden, positions, "compress"))
    entries = rotate(entries.unsqueeze(2)).squeeze(2)
    if layer is None:
        return entries
    spans = placed.unfold(1, span, rate).mT
    tail = spans[torch.arange(rows, device=hidden.device), (running[:, -1] - origin[:, 0]) // rate]
    # The cache reads its size from the width of the counts.
    running = F.pad(running, (groups.capacity - length, 0))
    return layer.update_compressed_states(
        entries, running, length, group_size=rate, name=name, tail=tail, groups=spans[:, :-1]
    )


def _pool(module: Any, placed: Tensor, positions: Tensor) -> Tensor:
    """A softmax of the gates over each entry's tokens weighs their values, channel by channel."""
    rate, width, (rows, groups) = module.compress_rate, module.head_dim, positions.shape
    bias = module.position_bias.float()
    if bias.shape[1] == width:
        both = placed.view(rows, -1, rate, 2, width)[:, :groups]
    else:
        halves = placed.view(rows, -1, rate, 2, 2, width)
        both = torch.cat([halves[:, :groups, :, :, 0], halves[:, 1:-1, :, :, 1]], 2)
        # A sequence's first entry has no group before it.
        before = torch.where(positions[..., None, None] == 0, -torch.inf, bias[:, :width])
        bias = torch.cat([before, bias[:, width:].expand_as(before)], 2)
    values, gates = both.unbind(3)
    return (values * (gates + bias).softmax(2)).sum(2).to(placed.dtype)
