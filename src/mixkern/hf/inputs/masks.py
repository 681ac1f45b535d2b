"""A mask as a few numbers for each sequence, in place of a tokens × tokens tensor."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from mixkern.hf.inputs.batch import Batch
from mixkern.hf.inputs.images import Images
from mixkern.hf.inputs.pages import Pages
from mixkern.hf.refusals import refuse, refuse_if, refuse_unread

DRAFT = 16  # the most tokens that a pass on the CPU may have to count as a step

_OVERLAY = "a mask other than causal, sliding or padding (chunked or bidirectional)"
_ARGUMENTS = ("causal", "window", "q_offset", "kv_start", "kv_end", "bias")


@dataclass(frozen=True)
class Segments:
    """Runs of the B · Tq queries and the B · Tk keys that attend causally, each by itself."""

    queries: Tensor  # int32 offsets
    keys: Tensor
    holes: Tensor | None  # the masked keys inside them
    longest: int  # an upper bound


@dataclass(frozen=True)
class Mask:
    """Arguments of `mixkern.attention`, with positions counted from the first key in the cache."""

    lengths: tuple[int, int]  # Tq and Tk
    window: int | None = None
    q_offset: Tensor | int = 0
    kv_start: Tensor | None = None
    kv_end: Tensor | None = None
    bias: Tensor | None = None  # (B, 1, 1, Tk) for masked keys between real ones
    causal: bool = True  # or else `bias` is a whole prepared mask
    segments: Segments | None = None  # with them only `window` counts of the above
    images: Images | None = None
    dropped: int = 0  # the pass's first queries that a layer leaves out; the last two count them
    pages: Pages | None = None  # with them only `window` counts

    # The models take a 4-D mask as finished, and pass it on.
    ndim: ClassVar[int] = 4

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """`mask[:, :, -n:, :]`, for layers that run on the last n queries only."""
        whole, start = slice(None), index[2].start or 0
        if index != (whole, whole, slice(index[2].start, None), whole):
            refuse(_OVERLAY)
        queries, keys = self.lengths
        dropped = max(queries + start, 0) if start < 0 else start
        bias = self.bias if self.causal or self.bias is None else self.bias[index]
        lengths, offset = (queries - dropped, keys), self.q_offset + dropped
        dropped += self.dropped
        return replace(self, lengths=lengths, q_offset=offset, bias=bias, dropped=dropped)

    @functools.cached_property
    def is_step(self) -> bool:
        """Whether it is for one query or a draft's, which come last and together span all keys."""
        queries, keys = self.lengths
        is_last = isinstance(self.q_offset, int) and self.q_offset == keys - queries
        is_short = queries == 1 or 1 < queries <= min(DRAFT, keys - 1)
        others = self.bias, self.segments, self.images, self.pages
        is_bounded = (self.kv_start is None) == (self.kv_end is None)
        is_plain = is_bounded and all(x is None for x in others)
        return is_last and is_short and is_plain and (self.window or keys) > keys - queries

    @functools.cached_property
    def seen(self) -> Tensor | None:
        """A step's mask as bool on the CPU, made once for all layers. None if it hides nothing."""
        (queries, keys), seen = self.lengths, None
        if queries > 1:
            seen = torch.ones(queries, keys, dtype=torch.bool, device="cpu").tril_(keys - queries)
            seen = seen.triu_(keys - queries - self.window + 1) if self.window else seen
        if self.kv_start is None or self.kv_end is None:
            return seen
        start, end = (x.cpu().reshape(-1, 1, 1, 1) for x in (self.kv_start, self.kv_end))
        slots = torch.arange(keys, device="cpu")
        real = (slots >= start) & (slots < end)
        return real if seen is None else real & seen

    def arguments(self, device: torch.device) -> dict[str, Any]:
        """For one layer. A model may be spread over several devices."""
        # By name, because torch 2.11 cannot compile a loop over `vars(self)`.
        values = {name: getattr(self, name) for name in _ARGUMENTS}
        return {name: x.to(device) if isinstance(x, Tensor) else x for name, x in values.items()}


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Tensor | int,
    kv_offset: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Any,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> Mask:
    """The function that transformers calls to make each kind of mask, once for a forward pass."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    if not isinstance(batch := attention_mask, Batch):
        refuse_unread()
    if use_vmap:  # set for a model's own overlays
        refuse(_OVERLAY)
    if (pages := batch.pages) is not None:
        # A cache that keeps only a window limits a mask that has none.
        limits = [x for x in (local_size, kv_length != pages.capacity and kv_length) if x]
        return Mask((q_length, kv_length), min(limits, default=None), pages=pages)
    if mask_function is not causal_mask_function and q_length > 1:
        queries = torch.arange(q_length, device=device) + q_offset
        _check_band(mask_function, batch_size, queries, local_size)

    # A static cache's offset is a tensor that its update changes in place; this makes a new one.
    offset = q_offset - kv_offset
    if isinstance(offset, Tensor):
        offset = offset.expand(batch_size)
    mask = Mask((q_length, kv_length), local_size, offset)
    if batch.images is not None and not (batch.images.sliding_only and local_size is None):
        mask = replace(mask, images=batch.images)
    if (packed := batch.documents) is not None:
        offsets = packed.cu_seqlens
        return replace(mask, segments=Segments(offsets, offsets, packed.holes, packed.longest))
    if batch.start is None or batch.count is None:
        return replace(mask, kv_end=offset + q_length) if isinstance(offset, Tensor) else mask
    start = batch.start.to(device) - kv_offset
    if batch.slots is None:
        return replace(mask, kv_start=start, kv_end=start + batch.count.to(device))
    keys = batch.real_slots(kv_offset, kv_length)[:, None, None].to(device)
    return replace(mask, kv_start=start, bias=torch.where(keys, 0.0, -torch.inf))


def _check_band(
    visible: Callable[..., Tensor], batch_size: int, queries: Tensor, window: int | None
) -> None:
    """Refuse unless each query sees the oldest key of its window, and not the key after its own.

    Chunks hide the one; bidirectional blocks show the other.
    """
    rows = torch.arange(batch_size, device=queries.device)[:, None]
    oldest = torch.zeros_like(queries) if window is None else (queries - window + 1).clamp(min=0)
    hidden = ~visible(rows, 0, queries, oldest).all()
    refuse_if(hidden | visible(rows, 0, queries[:-1], queries[1:]).any(), _OVERLAY)
