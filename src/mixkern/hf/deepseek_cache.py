"""Where deepseek_v4 keeps its compressed entries between passes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicSlidingWindowLayer

from mixkern.hf.refusals import refuse


class CompressedLayer(DynamicSlidingWindowLayer):
    """What transformers 5.27's cache layer offers, for the versions before it.

    Theirs has one count of entries for the whole batch, and beam search does not reorder it.
    """

    def __init__(self, sliding_window: int) -> None:
        super().__init__(sliding_window=sliding_window)
        self.compressed_states: dict[str, Tensor] = {}
        self.compression_tails: dict[str, Tensor] = {}

    def update_compressed_states(
        self,
        states: Tensor,
        counts: Tensor,
        _: int,
        *,
        group_size: int,
        name: str,
        tail: Tensor,
        groups: Tensor,
    ) -> Tensor:
        """Write `states` after each row's complete entries, and return all the entries."""
        self.compression_tails[name] = tail
        if (entries := self.compressed_states.get(name)) is not None:
            room = self.cumulative_length // group_size + 1 - entries.shape[1]
            places = counts[:, :1] // group_size + torch.arange(states.shape[1], device=tail.device)
            entries = F.pad(entries, (0, 0, 0, room))
            states = entries.scatter_(1, places[..., None].expand_as(states), states)
        self.compressed_states[name] = states
        return states

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        self._change_rows(lambda x: x[beam_idx.to(x.device)])

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self._change_rows(lambda x: x[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        self._change_rows(lambda x: x.repeat_interleave(repeats, 0))

    def reset(self) -> None:
        CompressedLayer.__init__(self, self.sliding_window)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            refuse("assisted decoding, or cropping a deepseek_v4 cache, before transformers 5.27")
        super().crop(0)

    def _change_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        for tensors in (self.compressed_states, self.compression_tails):
            tensors.update({name: change(x) for name, x in tensors.items()})


def compressed_layer(cache: Cache, index: int) -> Any:
    """Layer `index` of the cache. An empty one of the older kind is replaced first."""
    layer = cache.layers[index] if index < len(cache.layers) else None
    if hasattr(layer, "update_compressed_states"):
        return layer
    if not isinstance(layer, DynamicSlidingWindowLayer) or layer.get_seq_length():
        refuse(
            "this cache for deepseek_v4; it needs a DynamicCache(config=model.config) that only "
            "the patched model has filled, or a static cache on transformers 5.27 or newer"
        )
    cache.layers[index] = CompressedLayer(layer.sliding_window)
    return cache.layers[index]
