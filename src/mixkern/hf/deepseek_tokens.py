"""Where a pass's tokens stand in their sequences, for the adapters of the sparse models."""

import torch
from torch import Tensor, nn

from mixkern.hf.layout import Documents, Layout
from mixkern.hf.masks import Mask
from mixkern.hf.refusals import refuse

HOLES = "padding between tokens in a sparse attention model; pad on the left to generate"


def check_pass(module: nn.Module, layout: Layout | None) -> Documents | None:
    """Refuse what sparse attention cannot honour. Returns the packed documents, if any."""
    if module.attention_dropout and module.training:
        rate = module.attention_dropout
        refuse(f"attention dropout ({rate}) in training; load the model with it set to 0")
    if layout is None:
        return None
    if layout.holes:
        refuse(HOLES)
    return layout.documents


def running_counts(mask: Mask | Tensor, past: Tensor | int, hidden: Tensor) -> Tensor:
    """(B, T + 1): each row's real tokens before this pass, then up to each of its tokens.

    `past` counts the cached tokens, padding included. transformers 5.27 makes such counts itself.
    """
    batch, length = hidden.shape[:2]
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] > length:
        return mask[:, -length - 1 :].to(hidden.device)
    if not isinstance(mask, Mask):
        refuse("a mask that was prepared elsewhere; it needs a padding mask, (batch, tokens)")
    steps = torch.arange(length + 1, device=hidden.device)
    if mask.kv_start is None or mask.kv_end is None:
        return (steps + past).expand(batch, -1)
    before = (mask.q_offset - mask.kv_start).to(hidden.device)
    total = (mask.kv_end - mask.kv_start).to(hidden.device)
    return (before[:, None] + steps).clamp(min=0).minimum(total[:, None])


def document_counts(documents: Documents, device: torch.device) -> Tensor:
    """(B, T): the tokens of its document up to each token, itself included."""
    seq_idx, offsets = documents.seq_idx.to(device), documents.cu_seqlens.to(device)
    return torch.arange(1, seq_idx.numel() + 1, device=device).view_as(seq_idx) - offsets[seq_idx]


def row_starts(batch: int, width: int, device: torch.device) -> Tensor:
    """(B, 1): where each row begins once (B, width) is flattened."""
    return torch.arange(0, batch * width, width, device=device)[:, None]
