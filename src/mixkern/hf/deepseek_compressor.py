"""deepseek_v4's compressors: every `rate` tokens of a sequence are pooled into one entry.

Groups are counted from a sequence's first real token, so padding and packing do not move them.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern.hf.deepseek_rotary import Rotation
from mixkern.hf.layout import Documents


class Grouping(NamedTuple):
    """How a pass's tokens fall into groups. Packed rows count as one long row."""

    slots: Tensor  # (rows, tokens): a token's place, from the start of the pass's first group
    skipped: Tensor  # (rows, tokens) bool: the tokens that join no group
    positions: Tensor  # (rows, groups): where each group starts in its sequence


def group_rows(running: Tensor, rate: int) -> Grouping:
    """For one sequence a row, from its `running_counts`. The last groups may be incomplete."""
    first = running[:, :1] // rate * rate
    slots = (running[:, 1:] - (first + 1)).clamp(min=0)
    starts = torch.arange(0, slots.shape[1], rate, device=running.device)
    return Grouping(slots, running.diff() == 0, first + starts)


def group_documents(documents: Documents, counts: Tensor, rate: int) -> tuple[Grouping, Tensor]:
    """Complete groups only, back to back. Also gives each token its document's first entry."""
    seq_idx, offsets = documents.seq_idx.to(counts.device), documents.cu_seqlens.to(counts.device)
    sizes = offsets.diff() // rate
    ends = sizes.cumsum(0)
    firsts = ends - sizes
    skipped = counts > sizes[seq_idx] * rate
    slots = (firsts[seq_idx] * rate + counts - 1).masked_fill(skipped, 0)
    entries = torch.arange(max(1, counts.numel() // rate), device=counts.device)
    owners = torch.searchsorted(ends, entries, right=True).clamp(max=len(ends) - 1)
    positions = (entries - firsts[owners]) * rate
    return Grouping(slots.view(1, -1), skipped.view(1, -1), positions[None]), firsts[seq_idx]


class Store(NamedTuple):
    """A cache layer, with the running counts of tokens in the form that it reads."""

    layer: Any
    counts: Tensor
    waiting: int | None  # the tokens of every row's open group, if this pass does not complete it


def compress(
    module: Any,
    name: str,
    hidden: Tensor,
    grouping: Grouping,
    rotate: Rotation,
    store: Store | None,
) -> Tensor:
    """(rows, entries, D), the cached ones included. `module` is a compressor or an indexer."""
    rate, (rows, groups) = module.compress_rate, grouping.positions.shape
    # An overlapping entry also reads the group before its own, and has a projection for each.
    span = module.position_bias.shape[1] // module.head_dim * rate
    tokens = torch.cat([module.kv_proj(hidden), module.gate_proj(hidden)], -1)
    tokens = tokens.view(rows, -1, tokens.shape[-1]).masked_fill(grouping.skipped[..., None], 0)

    # The tail holds the tokens that the next entry will read, and zeros for those yet to come.
    tail = store.layer.compression_tails.get(name) if store else None
    if tail is None:
        tail = tokens.new_zeros(rows, span, tokens.shape[-1])
    slots = (grouping.slots + (span - rate))[..., None].expand_as(tokens)
    placed = F.pad(tail, (0, 0, 0, groups * rate)).scatter_add_(1, slots, tokens)

    entries = module.kv_norm(_pool(module, placed, grouping.positions)).to(tokens.dtype)
    entries = rotate(entries.unsqueeze(2)).squeeze(2)
    if store is None:
        return entries
    length, spans = hidden.shape[1], placed.unfold(1, span, rate).mT
    completed = (store.counts[:, -1] - grouping.positions[:, 0]) // rate
    tail = spans[torch.arange(rows, device=hidden.device), completed]
    return store.layer.update_compressed_states(
        entries, store.counts, length, group_size=rate, name=name, tail=tail, groups=spans[:, :-1]
    )


def extend_tail(module: Any, name: str, hidden: Tensor, store: Store) -> Tensor:
    """`compress` for a pass that completes no group: its tokens only join the tail."""
    tail = store.layer.compression_tails[name]
    start = tail.shape[1] - module.compress_rate + store.waiting
    tokens = torch.cat([module.kv_proj(hidden), module.gate_proj(hidden)], -1)
    store.layer.compression_tails[name] = tail.slice_scatter(
        tokens, 1, start, start + hidden.shape[1]
    )
    return store.layer.compressed_states[name]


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
