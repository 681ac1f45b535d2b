"""A stand-in for the engine's cache and for attention, which notes how each layer uses them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Use(NamedTuple):
    """One call of the attention function."""

    layer: int | None  # the place in the cache that it had just updated, if that is its own
    window: int | None
    direct: bool  # whether it takes the cached keys and values as they are
    stored: tuple[torch.Size, ...]  # their shapes


class Probe:
    def __init__(self) -> None:
        self.updated: list[int] = []
        self.uses: list[Use] = []

    def run(self, model: Any) -> None:
        zero = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        model(input_ids=zero, position_ids=zero, cache=self, use_cache=False, block_table=self)

    def update(self, k: Tensor, v: Tensor, layer: int, kwargs: Any = None) -> tuple[Tensor, Tensor]:
        self.updated.append(layer)
        # The engine's keywords have to come here, and what it adds to them has to go on.
        if kwargs and kwargs.get("block_table") is self:
            kwargs["k_cache"] = layer, k, v
        return k, v

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, given: Any, **_: Any
    ) -> Tensor:
        layer, *stored = given.get("k_cache") or (None,)
        own = layer if layer == getattr(module, "layer_idx", None) else None
        direct = [*map(id, stored)] == [id(k), id(v)]
        shapes = tuple(x.shape for x in stored)
        self.uses.append(Use(own, getattr(mask, "window", None), direct, shapes))
        return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3])

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0
