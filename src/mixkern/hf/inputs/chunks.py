"""Attention in chunks: a token sees only its own, and chunks count from a document's start."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedConfig
from transformers.masking_utils import create_causal_mask

from mixkern.hf.inputs.batch import Batch, cached_slots
from mixkern.hf.inputs.masks import Mask, Segments
from mixkern.hf.inputs.nonzero import true_indices
from mixkern.hf.inputs.pages import PAGE
from mixkern.hf.inputs.positions import first_slots
from mixkern.hf.refusals import Obstacle


def chunked_masks(
    config: PreTrainedConfig, batch: Batch, tokens: Tensor, cache: Cache | None
) -> dict[str, Any]:
    """One for each type of layer. transformers would need a padding mask to make the chunks'."""
    embeds, masks = tokens.new_empty(*tokens.shape[:2], 0), {}
    for kind in set(config.layer_types):
        layer = config.layer_types.index(kind)
        mask: Any = create_causal_mask(config, embeds, batch, cache, layer_idx=layer)
        if kind == "chunked_attention":
            mask = _in_chunks(mask, batch, config.attention_chunk_size, cached_slots(cache), tokens)
        masks[kind] = mask
    return masks


def _in_chunks(mask: Mask, batch: Batch, size: int, cached: Tensor | int, tokens: Tensor) -> Mask:
    (rows, length), width, device = tokens.shape[:2], mask.lengths[1], tokens.device
    if (pages := mask.pages) is not None:
        if pages.holes or size % PAGE or mask.lengths[1] != size:
            raise Obstacle("its chunks do not start where its cache's rings do")
        # Each chunk fills the ring from its first slot.
        return replace(mask, pages=replace(pages, lengths=(pages.lengths - 1) % size + 1))
    if not isinstance(cached, Tensor) and cached + length <= size:
        return mask
    first = first_slots(batch, device)
    if (whole := mask.segments) is not None:
        opens = (torch.arange(length, device=device) - first) % size == 0
        starts = true_indices(opens.flatten(), fill=rows * length).int()
        offsets = torch.cat([whole.queries, starts]).sort().values
        return replace(mask, segments=Segments(offsets, offsets, whole.holes, size))

    # Counted from this pass's first token: where its chunk starts, and then the later ones.
    zeros = torch.zeros(rows, 1, dtype=torch.long, device=device)
    passed = zeros + (cached.to(device) if isinstance(cached, Tensor) else cached) - first
    opening = -passed.where(passed < 0, passed % size)
    own = zeros + (mask.q_offset[:, None] if isinstance(mask.q_offset, Tensor) else mask.q_offset)
    if length == 1:
        return replace(mask, kv_start=(own + opening)[:, 0])
    edges = (opening + size * torch.arange(length // size + 3, device=device)).clamp(max=length)
    holes = None if mask.bias is None else true_indices(mask.bias.flatten() < 0)
    # The keys before a row's first edge and after its last go to runs with no real query.
    queries, keys = _flat(edges.clamp(min=0), length), _flat(own + edges, width)
    return replace(mask, segments=Segments(queries, keys, holes, size))


def _flat(edges: Tensor, width: int) -> Tensor:
    """Each row's edges, between its start and its end, as offsets into all rows."""
    starts = torch.arange(len(edges), device=edges.device)[:, None] * width
    return F.pad((F.pad(edges, (0, 1), value=width) + starts).flatten(), (1, 0)).int()
