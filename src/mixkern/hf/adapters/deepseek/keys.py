"""The keys that each token may see, as one run of rows in a flat tensor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from mixkern.hf.inputs.batch import Batch
from mixkern.hf.inputs.pages import Pages, width_for
from mixkern.hf.inputs.positions import first_slots, own_slots
from mixkern.hf.refusals import Obstacle, refuse, refuse_dropout, refuse_unread


class Keys:
    """For one layer. Make it before the layer's cache is updated."""

    def __init__(
        self, batch: Batch, hidden: Tensor, cache: Cache | None, layer: int, window: int | None
    ) -> None:
        (rows, length), device = hidden.shape[:2], hidden.device
        cached = 0 if cache is None else cache.get_seq_length(layer)
        width, dropped = (length, 0) if cache is None else cache.get_mask_sizes(length, layer)
        self.width: int = width
        self.order: Tensor | None = None
        if batch.pages is not None:
            self._find_in(batch.pages, window)
            return
        end = own_slots(cached + (1 - dropped), hidden)
        start = torch.zeros_like(end) if window is None else (end - window).clamp(min=0)
        if isinstance(first := first_slots(batch, device), Tensor):
            start = (first - dropped).clamp(start, end)
        if batch.slots is not None:
            # The real keys close up, so that they are a run again.
            real = batch.real_slots(dropped, self.width).to(device)
            self.order = (~real).byte().argsort(dim=1, stable=True)
            ranks = F.pad(real.cumsum(1), (1, 0))
            start, end = (ranks.gather(1, x.expand(rows, -1)) for x in (start, end))
        origins = row_starts(rows, self.width, device)
        self.start, self.end = (origins + start).flatten(), (origins + end).flatten()

    def _find_in(self, pages: Pages, window: int | None) -> None:
        lengths, slots = pages.lengths, width_for(self.width, pages.capacity)
        if slots < width_for(window, pages.capacity) or (window and pages.holes):
            raise Obstacle("a window would have to count tokens that its cache has left out")
        self.width = window or slots
        self.start = row_starts(len(lengths), self.width, lengths.device)[:, 0]
        if window is None:
            self.end = self.start + lengths
            return
        self.end = self.start + lengths.clamp(max=window)
        if slots != window:  # or else the ring holds just the window, and order does not matter
            oldest = (lengths[:, None] - window).clamp(min=0)
            self.order = (oldest + torch.arange(window, device=lengths.device)) % slots

    def flatten(self, keys: Tensor) -> Tensor:
        """(B, width, D) as the rows that `start` and `end` count."""
        if self.order is not None:
            keys = keys[torch.arange(len(keys), device=keys.device)[:, None], self.order]
        return keys.flatten(0, 1)


def check_pass(module: Any, batch: Batch | None) -> Batch:
    refuse_dropout(module.attention_dropout, module.training)
    return refuse_unread() if batch is None else batch


def split_heads(module: Any, q: Tensor, head_dim: int) -> Tensor:
    if q.shape[-1] != module.num_heads * head_dim:
        refuse("a tensor-parallel plan that splits sparse attention's heads; shard it with FSDP2")
    return q.unflatten(-1, (module.num_heads, head_dim))


def row_starts(rows: int, width: int, device: torch.device) -> Tensor:
    """(B, 1): where each row begins once (B, width) is flattened."""
    return torch.arange(0, rows * width, width, device=device)[:, None]
