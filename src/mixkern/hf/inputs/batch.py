"""Where a forward pass's masked tokens and packed documents lie.

A slot is a place in a row, counted from the first cached token, whether it is masked or real.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin
from transformers.utils.import_utils import is_tracing

from mixkern.hf.inputs.documents import Documents, find_starts, from_starts
from mixkern.hf.inputs.images import Images
from mixkern.hf.inputs.pages import Pages
from mixkern.hf.refusals import refuse, refuse_if

_SLOTS_STEP = 1024


@dataclass(frozen=True)
class Batch:
    """What a graph cannot rule out on the host is present, and then may hide or part nothing."""

    length: int  # T, this pass's tokens in each row
    real: Tensor | None = None  # (B, T) bool for them, if any is masked
    start: Tensor | None = None  # (B,): the first real slot, if any slot is masked
    count: Tensor | None = None  # (B,): the real slots, likewise
    slots: Tensor | None = None  # (B, ≥ cached + T) bool, if masked slots lie between real ones
    documents: Documents | None = None
    images: Images | None = None  # if their tokens see each other
    pages: Pages | None = None  # in a decoding step that a graph repeats

    # It travels as `attention_mask`, and models leave a 4-D one as it is.
    ndim: ClassVar[int] = 4

    @property
    def shape(self) -> tuple[int, ...]:
        """Without a cache, transformers reads the number of keys from it."""
        return 1, 1, self.length, self.length

    def contiguous(self) -> Self:
        return self

    def real_slots(self, first: int, count: int) -> Tensor:
        """(B, count) of `slots`. A static cache's unused ones are not real."""
        assert self.slots is not None
        return F.pad(self.slots, (-first, first + count - self.slots.shape[1]))


def cached_slots(cache: Cache | None) -> Tensor | int:
    return 0 if cache is None else cache.get_seq_length(_first_with_keys(cache) or 0)


def _first_with_keys(cache: Cache) -> int | None:
    layers = [i for i, layer in enumerate(cache.layers) if isinstance(layer, CacheLayerMixin)]
    return layers[0] if layers else None


def read_batch(inputs: Mapping[str, Any], tokens: Tensor, cache: Cache | None) -> Batch:
    """From the arguments of a decoder's `forward`. `tokens` is its ids or its embeddings."""
    batch, numbers = Batch(tokens.shape[1]), None
    if (mask := inputs.get("attention_mask")) is not None:
        mask, numbers = _check_mask(mask, tokens, cache)
        batch = _read_padding(mask, numbers)
    starts = find_starts(inputs, numbers, batch.real, tokens)
    if cache is not None:
        if starts is not None:
            refuse_if(starts.any(), "packed documents together with a cache, which would join them")
        return batch
    if is_tracing(tokens):
        # A graph takes rows as documents too, whose attention pays for holes only if there are any.
        if starts is None and mask is not None:
            starts = torch.zeros_like(mask)
    elif starts is not None and not starts.any():
        starts = None
    return batch if starts is None else replace(batch, documents=from_starts(starts, batch.real))


def read_for_generate(
    config: Any, inputs_embeds: Tensor, attention_mask: Tensor | None, **inputs: Any
) -> Batch:
    """`generate` calls this before each step on a static cache, outside the compiled graph."""
    cache = inputs.get("cache", inputs.get("past_key_values"))
    batch = read_batch(inputs | {"attention_mask": attention_mask}, inputs_embeds, cache)
    if batch.slots is None:
        return batch
    # Steps of one shape share a graph.
    return replace(batch, slots=F.pad(batch.slots, (0, -batch.slots.shape[1] % _SLOTS_STEP)))


def _check_mask(mask: Any, tokens: Tensor, cache: Cache | None) -> tuple[Tensor, Tensor]:
    """The mask of all the slots as bool, and this pass's columns as they were given."""
    if not isinstance(mask, Tensor):
        refuse("a mask that was prepared elsewhere; it needs a padding mask, (batch, tokens)")
    if mask.ndim != 2:
        refuse(f"a {mask.ndim}-D attention_mask; it needs a padding mask, (batch, tokens)")
    (rows, length), width, cached = tokens.shape[:2], mask.shape[1], cached_slots(cache)
    mask = mask.to(tokens.device)
    if cache is not None and cache.layers and _first_with_keys(cache) is None:
        # Recurrent states have taken in their mask already, so it may leave cached tokens out.
        cached = torch.as_tensor(cached).clamp(max=max(width - length, 0))
    if isinstance(cached, Tensor) and is_tracing(mask) and mask.shape[0] == rows:
        own = (cached.to(mask.device) + torch.arange(length, device=mask.device)).clamp(
            max=width - 1
        )
        return mask.bool() & (torch.arange(width, device=mask.device) <= own[-1]), mask[:, own]
    end = int(cached) + length
    # A mask may be wider: that of a whole prompt, or of a static cache's full length.
    if mask.shape[0] != rows or width < end:
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}; it needs to be ({rows}, {end}), for "
            f"{end - length} cached tokens and {length} new ones"
        )
    return mask[:, :end].bool(), mask[:, end - length : end]


def _read_padding(mask: Tensor, own: Tensor) -> Batch:
    traced = is_tracing(mask)
    if not traced and mask.all():
        return Batch(own.shape[1])
    real, holes, masked = own.bool(), True, True
    if not traced:
        runs = mask[:, 0] + (mask[:, 1:] > mask[:, :-1]).sum(1)
        holes, masked = torch.stack([runs.max() > 1, ~real.all()]).tolist()
    start, count = mask.byte().argmax(1), mask.sum(1)
    return Batch(own.shape[1], real if masked else None, start, count, mask if holes else None)
