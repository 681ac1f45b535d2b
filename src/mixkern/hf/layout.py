"""Where a forward pass's padding and packed documents lie, worked out once for all layers."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from mixkern.hf.masks import Mask, has_holes
from mixkern.hf.refusals import refuse, refuse_if


@dataclass
class Documents:
    """Runs of tokens that see nothing of each other. A run of padding is a document too."""

    seq_idx: Tensor  # (B, T) int32: each token's document, counted through the whole batch
    cu_seqlens: Tensor  # int32 offsets into the B · T tokens; the last is B · T
    longest: int  # an upper bound
    attended: bool = False  # set by dense attention, which some models' code never hands them to


@dataclass
class Layout:
    """Layers get it as the keyword `mixkern_layout`. With `documents` there is never a cache."""

    real: Tensor | None = None  # (B, T) bool for this pass's tokens; None if none is padding
    holes: bool = False  # whether padding lies between a row's tokens, the cached ones included
    documents: Documents | None = None
    unpadded: bool = False  # whether the mask was read, and hides nothing, cached tokens included
    ended: bool = False  # whether padding follows the last token of some row


def read_layout(inputs: dict[str, Any], tokens: Tensor) -> Layout:
    """From the arguments of a decoder's `forward`. `tokens` is its ids or embeddings."""
    mask, (batch, length) = inputs.get("attention_mask"), tokens.shape[:2]
    if not isinstance(mask, Tensor | None):
        # `generate` prepares the masks for a static cache, and never packs.
        masks = mask if isinstance(mask, dict) else {"": mask}
        real = masks.get("linear_attention")
        holes = any(isinstance(m, Mask) and m.bias is not None for m in masks.values())
        return Layout(None if real is None else real.bool(), holes)

    layout = Layout()
    if mask is not None:
        if mask.ndim != 2:
            refuse(f"a {mask.ndim}-D attention_mask; it needs a padding mask, (batch, tokens)")
        if mask.shape[0] != batch or mask.shape[1] < length:
            raise ValueError(
                f"attention_mask has shape {tuple(mask.shape)}; it needs to be "
                f"({batch}, the cached tokens + {length})"
            )
        layout = _read_padding(mask.to(tokens.device, torch.bool), length)

    offsets = inputs.get("cu_seq_lens_q")
    if offsets is not None and layout.real is None and batch == 1:
        return Layout(documents=_from_offsets(offsets.to(tokens.device), length))
    starts = _starts(inputs, layout.real, tokens) if length > 1 else None
    if starts is None:
        return layout
    if is_tracing(starts):
        what = "packed documents inside a graph, unless cu_seq_lens_q alone marks them in one row"
        refuse_if(starts.any(), what)
    elif starts.any():
        return Layout(layout.real, documents=_from_starts(starts, layout.real))
    return layout


def _read_padding(mask: Tensor, length: int) -> Layout:
    if is_tracing(mask):
        refuse_if(has_holes(mask), "padding between tokens inside a compiled or captured graph")
        return Layout(mask[:, -length:])
    if mask.all():
        return Layout(unpadded=True)
    real = mask[:, -length:]
    holes, is_full = torch.stack([has_holes(mask), real.all()]).tolist()
    if is_full:
        return Layout(holes=holes)
    return Layout(real, holes, ended=bool((mask.any(1) & ~mask[:, -1]).any()))


def _starts(inputs: dict[str, Any], real: Tensor | None, tokens: Tensor) -> Tensor | None:
    """(B, T): the tokens that begin a document other than their row's first."""
    seq_idx, positions = inputs.get("seq_idx"), inputs.get("position_ids")
    if seq_idx is None and positions is None:
        if inputs.get("cu_seq_lens_q") is not None:
            refuse("cu_seq_lens_q for a padded batch or several rows; add position_ids or seq_idx")
        return None
    shape, device = tokens.shape[:2], tokens.device
    index = torch.arange(shape[1], device=device).expand(shape)
    if real is None:
        real = torch.ones(shape, dtype=torch.bool, device=device)
    # The nearest real token before each token, or -1.
    previous = F.pad(torch.where(real, index, -1).cummax(1).values[:, :-1], (1, 0), value=-1)

    starts = torch.zeros_like(real)
    if seq_idx is not None:
        seq_idx = seq_idx.to(device).expand(shape)
        starts = seq_idx != seq_idx.gather(1, previous.clamp(min=0))
    if positions is not None:
        # Multi-axis RoPE stacks its positions on a leading axis.
        positions = (positions[0] if positions.ndim == 3 else positions).to(device).expand(shape)
        starts = starts | (positions <= positions.gather(1, previous.clamp(min=0)))
    return starts & real & (previous >= 0)


def _from_starts(starts: Tensor, real: Tensor | None) -> Documents:
    if real is not None:
        edges = F.pad(real[:, 1:] != real[:, :-1], (1, 0))
        resumed = edges & real & (real.cumsum(1) > 1) & ~starts
        refuse_if(resumed.any(), "padding inside a packed document")
        starts = starts | edges
    starts = F.pad(starts[:, 1:], (1, 0), value=True)
    flat = starts.flatten()
    offsets = F.pad(flat.nonzero()[:, 0], (0, 1), value=len(flat)).int()
    seq_idx = (flat.cumsum(0) - 1).int().view_as(starts)
    return Documents(seq_idx, offsets, int(offsets.diff().max()))


def _from_offsets(offsets: Tensor, length: int) -> Documents:
    wrong = (offsets[0] != 0) | (offsets[-1] > length) | (offsets.diff() < 0).any()
    refuse_if(wrong, "a cu_seq_lens_q that falls, starts past 0 or ends past the last token")
    offsets = F.pad(offsets, (0, 1), value=length).int()  # what lies past the end is padding
    index = torch.arange(length, dtype=torch.int32, device=offsets.device)
    seq_idx = torch.searchsorted(offsets[1:], index, right=True, out_int32=True)
    return Documents(seq_idx[None], offsets, length)
