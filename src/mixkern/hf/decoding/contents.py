"""What a call's `DynamicCache` and mask hold, and whether a graph can take that over."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache

from mixkern.hf.refusals import Obstacle

_LAYERS = {
    "DummyLayer",
    "DynamicCompressedLayer",
    "DynamicIndexedLayer",
    "DynamicLayer",
    "DynamicSlidingWindowCompressedLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "LinearAttentionLayer",
}


@dataclass(frozen=True)
class Rows:
    """The tokens that a cache holds."""

    slots: int
    real: Tensor | None  # (B, ≤ slots) bool if any is masked; later ones are real
    holes: bool
    # Whether the masked tokens' keys must come back: a cache's owner may unmask them later.
    lent: bool = False

    def mask(self) -> Tensor:
        assert self.real is not None
        return F.pad(self.real, (0, self.slots - self.real.shape[1]), value=True)


def layout_of(cache: Any) -> tuple[Any, ...]:
    """All that a graph depends on in a cache that holds a prompt."""
    check_kind(cache)
    layout = []
    for layer in cache.layers:
        # What grows with the tokens counts without that axis.
        growing = [x[:, :, :0] for x in (layer.keys, layer.values)] if has_keys(layer) else []
        growing += [x[:, :0] for x in getattr(layer, "compressed_states", {}).values()]
        states = [*getattr(layer, "conv_states", {}).values()]
        states += getattr(layer, "recurrent_states", {}).values()
        shapes = (None if x is None else (x.shape, x.dtype, x.device) for x in growing + states)
        layout.append((type(layer), getattr(layer, "sliding_window", None), *shapes))
    return tuple(layout)


def check_kind(cache: Any) -> None:
    if type(cache) is not DynamicCache or cache.offloading:
        raise Obstacle("its cache is not a DynamicCache that stays on the GPU")
    for layer in cache.layers:
        kind = type(layer)
        if kind.__name__ not in _LAYERS or kind.__module__ != Cache.__module__:
            raise Obstacle(f"its cache has a {kind.__name__}")
        if getattr(layer, "record_past", False):
            raise Obstacle("its cache records its past")


def padding_of(mask: Any) -> tuple[bool, bool]:
    """Whether any token is masked, and whether any such follows a real one."""
    if mask is None:
        return False, False
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise Obstacle("its attention_mask is no padding mask")
    real = mask.bool()
    masked, holes = torch.stack([~real.all(), (real[:, 1:] < real[:, :-1]).any()]).tolist()
    return masked, holes


def rows_of(cache: Cache, mask: Tensor | None, masked: bool, holes: bool, lent: bool) -> Rows:
    """`mask` also covers the token that comes next."""
    layers: list[Any] = [layer for layer in cache.layers if has_keys(layer)]
    if not layers:  # states have taken in their mask already, and count no slots
        return Rows(0, None, False)
    slots = layers[0].get_seq_length()
    for layer in layers:
        kept = min(slots, layer.sliding_window - 1) if layer.is_sliding else slots
        if (layer.get_seq_length(), layer.keys.shape[2]) != (slots, kept):
            raise Obstacle("its cache's layers hold different tokens")
    if mask is None:
        return Rows(slots, None, False)
    if mask.shape != (len(layers[0].keys), slots + 1):
        raise Obstacle("its attention_mask does not end with its tokens")
    if holes and any(layer.is_sliding for layer in layers):
        raise Obstacle("a window would have to count masked tokens between real ones")
    real = mask[:, :slots].to(layers[0].keys.device).bool() if masked else None
    return Rows(slots, real, holes, lent)


def holds_keys(cache: Cache | None) -> bool:
    return cache is not None and any(map(has_keys, cache.layers))


def is_compressed(cache: Any) -> bool:
    return any(getattr(layer, "compressed_states", None) for layer in cache.layers)


def bytes_per_slot(cache: Cache) -> int:
    layers: list[Any] = [layer for layer in cache.layers if has_keys(layer)]
    return sum(x.nbytes // x.shape[2] for layer in layers for x in (layer.keys, layer.values))


def has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.ndim == 4
