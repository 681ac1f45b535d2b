"""A mask as a few numbers for each sequence, in place of a tokens × tokens tensor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, prepare_padding_mask
from transformers.utils.import_utils import is_tracing

from mixkern.hf.refusals import refuse, refuse_if

_OVERLAY = "a mask other than causal, sliding or padding (packed, chunked or bidirectional)"
_ARGUMENTS = ("window", "q_offset", "kv_start", "kv_end", "bias")


@dataclass
class Mask:
    """Arguments of `mixkern.attention`, with positions counted from the first key in the cache."""

    lengths: tuple[int, int]  # Tq and Tk
    window: int | None
    q_offset: Tensor | int
    kv_start: Tensor | None = None
    kv_end: Tensor | None = None
    bias: Tensor | None = None  # (B, 1, 1, Tk), only where padding lies between tokens

    # `generate` and the models take a 4-D mask as finished, and pass it on.
    ndim: ClassVar[int] = 4

    def contiguous(self) -> Self:
        return self

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """`mask[:, :, -n:, :]`: Gemma 4 runs its last layers on the last n queries only."""
        whole, start = slice(None), index[2].start or 0
        if index != (whole, whole, slice(index[2].start, None), whole):
            refuse(_OVERLAY)
        queries, keys = self.lengths
        dropped = max(queries + start, 0) if start < 0 else start
        return replace(self, lengths=(queries - dropped, keys), q_offset=self.q_offset + dropped)

    def arguments(self, query: Tensor, key: Tensor) -> dict[str, Any]:
        """For one layer's (B, H, T, D) inputs. A model may be spread over several devices."""
        if (lengths := (query.shape[2], key.shape[2])) != self.lengths:
            refuse(f"{lengths} queries and keys under a mask that was made for {self.lengths}")
        # By name, because torch 2.11 cannot compile a loop over `vars(self)`.
        values = {name: getattr(self, name) for name in _ARGUMENTS}
        return {
            name: x.to(key.device) if isinstance(x, Tensor) else x for name, x in values.items()
        }


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Tensor | int,
    kv_offset: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | Mask | None,
    device: torch.device,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    use_vmap: bool = False,
    **_: Any,
) -> Mask:
    """The function that transformers calls to make each kind of mask, once for a forward pass."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    if use_vmap:  # set for a model's own overlays
        refuse(_OVERLAY)
    if mask_function is not causal_mask_function and q_length > 1:
        queries = torch.arange(q_length, device=device) + q_offset
        _check_band(mask_function, batch_size, queries, local_size)

    # A static cache's offset is a tensor that its update changes in place; this makes a new one.
    offset = q_offset - kv_offset
    if isinstance(offset, Tensor):
        offset = offset.expand(batch_size)
    mask = Mask((q_length, kv_length), local_size, offset)
    if attention_mask is None:
        return mask

    tokens = attention_mask.shape[1]
    if not is_tracing(attention_mask):  # in a graph, the guard has refused holes
        if attention_mask.all():
            # The flag is off in steps that `generate` may compile, which must all look alike.
            if allow_is_causal_skip and tokens >= kv_offset + kv_length:
                return mask
        elif has_holes(attention_mask):
            if local_size is not None and tokens > local_size:
                refuse("padding between tokens under a sliding window, which would count it")
            keys = prepare_padding_mask(attention_mask, kv_length, kv_offset)
            keys = keys[:, None, None, kv_offset : kv_offset + kv_length]
            mask.bias = torch.where(keys, 0.0, -torch.inf)
            return mask
    count, first = attention_mask.sum(1), attention_mask.byte().argmax(1)
    mask.kv_start = first - kv_offset
    mask.kv_end = mask.kv_start + count
    return mask


def has_holes(mask: Tensor) -> Tensor:
    """Whether padding lies between the tokens of any row."""
    return (mask[:, 0] + (mask[:, 1:] > mask[:, :-1]).sum(1) > 1).any()


def _check_band(
    visible: Callable[..., Tensor], batch_size: int, queries: Tensor, window: int | None
) -> None:
    """Refuse unless each query sees the oldest key of its window, and not the key after its own.

    Documents and chunks hide the one; bidirectional blocks show the other.
    """
    rows = torch.arange(batch_size, device=queries.device)[:, None]
    oldest = torch.zeros_like(queries) if window is None else (queries - window + 1).clamp(min=0)
    hidden = ~visible(rows, 0, queries, oldest).all()
    refuse_if(hidden | visible(rows, 0, queries[:-1], queries[1:]).any(), _OVERLAY)
