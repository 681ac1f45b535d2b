"""The cache that a graph reads and writes, and moving a `DynamicCache` into it and out again.

Its buffers keep their addresses, and nothing that a step can read on the host ever changes.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from mixkern._core.checks import FP8, autocast
from mixkern.hf.decoding.contents import Rows, has_keys
from mixkern.hf.inputs.pages import PAGE, Pages, in_pages, width_for
from mixkern.hf.refusals import Obstacle
from mixkern.ops.attention import append_paged

_TABLE_STEP = 512 // PAGE  # tables in steps of this many pages all get the same compiled kernels
_FP8_PEAK = 8.0  # where a prompt's largest value is stored, which leaves room for larger ones


class KeysLayer(CacheLayerMixin):
    """Keys and values as (B, slots, H, D)."""

    is_compileable = True
    pages: Pages  # the cache sets these two
    slots: Tensor

    def __init__(self, source: Any, fp8: bool) -> None:
        CacheLayerMixin.__init__(self)
        self.is_sliding = source.is_sliding
        self.window: int | None = source.sliding_window if source.is_sliding else None
        self.pools: list[Tensor] = []
        self.scales: list[Tensor] = []
        self.dtypes: list[torch.dtype] = []
        self.masked: list[Tensor] = []  # the rows, slots, keys and values that the pools leave out
        self.fp8, self.is_initialized = fp8, True

    def update(self, k: Any, v: Any, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        arguments = self.pages.of(*self.pools)
        if not (hasattr(k, "append_with") and k.append_with(v, arguments)):
            append_paged(k.transpose(1, 2), v.transpose(1, 2), **arguments)
        return self.pools[0].transpose(1, 2), self.pools[1].transpose(1, 2)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.window or self.pages.capacity, 0

    def get_seq_length(self) -> Any:
        return self.slots

    def get_max_length(self) -> int:
        return self.window or -1

    def lazy_initialization(self, *_: Any, **__: Any) -> None:
        raise Obstacle("a layer starts its cache after the prompt")

    def take_keys(self, source: Any, rows: Rows, counts: Tensor) -> None:
        given = [x.transpose(1, 2) for x in (source.keys, source.values)]
        if not self.pools:
            # Under autocast a rotation may have widened them, and attention would narrow them.
            dtype = FP8 if self.fp8 else autocast(given[1][:0]).dtype
            width = width_for(self.window, self.pages.capacity)
            self.pools = [x.new_zeros(len(x), width, *x.shape[2:], dtype=dtype) for x in given]
            self.scales = [x.new_ones(x.shape[2], dtype=torch.float32) for x in given * self.fp8]
            self.dtypes = [x.dtype for x in given]
        for scale, x in zip(self.scales, given, strict=False):
            peak = torch.linalg.vector_norm(x, torch.inf, (0, 1, 3)).float().nan_to_num(1.0, 1.0)
            # A power of two, so that taking the same keys in again does not round them again.
            scale.copy_((peak.where(peak > 0, 1.0) / _FP8_PEAK).log2().ceil().exp2())
        if rows.lent and rows.real is not None:
            first = rows.slots - given[0].shape[1]
            row, slot = (~rows.real[:, first:]).nonzero().unbind(1)
            self.masked = [row, slot + first, *(x[row, slot] for x in given)]
        if rows.holes:  # the masked tokens move to the front, where the append drops them
            order = rows.mask().byte().argsort(dim=1, stable=True)[..., None, None]
            given = [x.take_along_dim(order, 1) for x in given]
        scales = dict(zip(("k_scale", "v_scale"), self.scales, strict=False))
        table = self.pages.tables[self.pools[0].shape[1]]
        k, v = (x.to(given[1].dtype) for x in given)
        append_paged(k, v, *map(in_pages, self.pools), table, counts, **scales)  # type: ignore
        source.keys = source.values = None

    def give_keys(self, target: Any, rows: Rows) -> None:
        kept = min(rows.slots, (self.window or rows.slots + 1) - 1)
        (B, width), device = self.pools[0].shape[:2], self.pools[0].device
        if rows.real is None:
            places = torch.arange(rows.slots - kept, rows.slots, device=device).expand(B, -1)
        else:
            mask = rows.mask()
            places = (mask.cumsum(1) - 1).where(mask, -1)[:, rows.slots - kept :]
        index, found = torch.arange(B, device=device)[:, None], []
        for i, pool in enumerate(self.pools):
            bits = pool.view(torch.uint8) if self.fp8 else pool
            x = bits[index, places % width].masked_fill_((places < 0)[..., None, None], 0)
            if self.fp8:
                x = x.view(FP8).float() * self.scales[i][:, None]
            found.append(x.to(self.dtypes[i]).transpose(1, 2).contiguous())
        if self.masked:
            (row, slot, *masked), self.masked = self.masked, []
            slot = slot - (rows.slots - kept)
            for x, own in zip(found, masked, strict=True):
                x[row[slot >= 0], :, slot[slot >= 0]] = own[slot >= 0]
        target.keys, target.values = found
        if self.is_sliding:
            target.cumulative_length = rows.slots

    def widen(self, capacity: int) -> None:
        """A row that grows has not gone around yet, so its keys keep their places."""
        for i, pool in enumerate(self.pools):
            self.pools[i] = _widened(pool, width_for(self.window, capacity))

    def buffers(self) -> list[Tensor]:
        return self.pools


class CompressedLayer(KeysLayer):
    """With the entries that a compressor makes of every `rate` tokens, and the tokens that wait."""

    record_past = False

    def __init__(self, source: Any, fp8: bool, rate: int) -> None:
        super().__init__(source, fp8)
        self.rate = rate
        self.compressed_states: dict[str, Tensor] = {}
        self.compression_tails: dict[str, Tensor] = {}

    def update_compressed_states(
        self, states: Tensor, running: Tensor, *_: Any, name: str, tail: Tensor, **__: Any
    ) -> Tensor:
        self.compression_tails[name].copy_(tail)
        places = (running[:, -2:-1, None] // self.rate).expand_as(states)
        return self.compressed_states[name].scatter_(1, places, states)

    def take_keys(self, source: Any, rows: Rows, counts: Tensor) -> None:
        for name, entries in source.compressed_states.items():
            tail = source.compression_tails[name]
            if name not in self.compressed_states:
                self.compressed_states[name] = _widened(entries[:, :0], self._entries())
                self.compression_tails[name] = torch.empty_like(tail)
            self.compressed_states[name][:, : entries.shape[1]] = entries
            self.compression_tails[name].copy_(tail)
        super().take_keys(source, rows, counts)

    def give_keys(self, target: Any, rows: Rows) -> None:
        super().give_keys(target, rows)
        for name, entries in self.compressed_states.items():
            target.compressed_states[name] = entries[:, : -(-rows.slots // self.rate)].clone()
            target.compression_tails[name] = self.compression_tails[name].clone()

    def widen(self, capacity: int) -> None:
        super().widen(capacity)
        for name, entries in self.compressed_states.items():
            self.compressed_states[name] = _widened(entries, self._entries(capacity))

    def buffers(self) -> list[Tensor]:
        return [*self.pools, *self.compressed_states.values(), *self.compression_tails.values()]

    def _entries(self, capacity: int | None = None) -> int:
        return -(-(capacity or self.pages.capacity) // self.rate)


class StatesLayer(LinearAttentionLayer):
    """A convolution's inputs and a scan's state, which the mixers' steps change in place."""

    def __init__(self, source: Any) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=len(source.conv_states))
        self.has_previous_state = dict(source.has_previous_state)

    def increase_count(self, state_idx: int) -> None:
        """The host counts the steps."""

    def get_seq_length(self) -> Any:
        return self.slots

    def take_states(self, source: Any) -> None:
        for ours, theirs, key in self._places(source):
            if ours[key] is None:
                ours[key] = torch.empty_like(theirs[key])
            ours[key].copy_(theirs[key])

    def give_states(self, target: Any, steps: int) -> None:
        for ours, theirs, key in self._places(target):
            theirs[key].copy_(ours[key])
        if hasattr(target, "increase_count"):  # from transformers 5.25
            target.cumulative_length_linear.add_(steps * target.has_previous_state[0])

    def _places(self, other: Any) -> Iterator[tuple[Any, Any, int]]:
        for name in "conv_states", "recurrent_states":
            ours, theirs = getattr(self, name), getattr(other, name)
            yield from ((ours, theirs, key) for key, x in theirs.items() if x is not None)


class HybridLayer(KeysLayer, StatesLayer):
    def __init__(self, source: Any, fp8: bool) -> None:
        KeysLayer.__init__(self, source, fp8)
        StatesLayer.__init__(self, source)


class StepCache(Cache):
    def __init__(self, source: Cache, config: Any, fp8: bool, lengths: Tensor, slots: Tensor):
        super().__init__(layers=[_twin(x, config, i, fp8) for i, x in enumerate(source.layers)])
        self.keyed = {i for i, layer in enumerate(source.layers) if has_keys(layer)}
        self.lengths = lengths
        for layer in self.layers:
            layer.slots = slots

    def paginate(self, capacity: int, holes: bool) -> None:
        """Make the tables for this capacity, and bring the layers that hold keys up to it."""
        layers: list[KeysLayer] = [self.layers[i] for i in self.keyed]
        for layer in layers:
            layer.widen(capacity)
        device, pages = self.lengths.device, capacity // PAGE
        rows = torch.arange(len(self.lengths), dtype=torch.int32, device=device)[:, None]
        columns = torch.arange(pages + -pages % _TABLE_STEP, dtype=torch.int32, device=device)
        widths = {width_for(layer.window, capacity) for layer in layers}
        tables = {x: rows * (x // PAGE) + columns % (x // PAGE) for x in widths}
        self.scales: dict[int, Any] = {}
        self.pages = Pages(self.lengths, capacity, tables, self.scales, holes)
        for layer in self.layers:
            layer.pages = self.pages
        self._list_scales()

    def take(self, source: Cache, rows: Rows, counts: Tensor) -> None:
        """Each layer's keys are freed in `source` as they arrive, so they are never held twice."""
        for i, (ours, theirs) in enumerate(zip(self.layers, source.layers, strict=True)):
            if i in self.keyed:
                ours.take_keys(theirs, rows, counts)
            if isinstance(ours, StatesLayer):
                ours.take_states(theirs)
        self._list_scales()

    def give(self, target: Cache, rows: Rows, steps: int, keep: bool) -> None:
        """It undoes a `take` that failed, too. Unless `keep`, our keys are freed as they leave."""
        for i, (ours, theirs) in enumerate(zip(self.layers, target.layers, strict=True)):
            if i in self.keyed and theirs.keys is None:
                ours.give_keys(theirs, rows)
                ours.pools = ours.pools if keep else []
            if isinstance(ours, StatesLayer) and steps:
                ours.give_states(theirs, steps)

    def carried(self) -> list[Tensor]:
        """The buffers that a step would leave otherwise if it ran twice."""
        names = "conv_states", "recurrent_states", "compression_tails"
        found = (x for y in self.layers for name in names for x in getattr(y, name, {}).values())
        return [x for x in found if x is not None]

    def nbytes(self) -> int:
        keys = (x for i in self.keyed for x in self.layers[i].buffers())
        return sum(x.nbytes for x in (*keys, *self.carried()))

    def _list_scales(self) -> None:
        layers = (self.layers[i] for i in self.keyed)
        self.scales.update({x.pools[0].data_ptr(): x.scales for x in layers if x.scales})


def _twin(source: Any, config: Any, index: int, fp8: bool) -> Any:
    has_states = isinstance(source, LinearAttentionLayer)
    if not isinstance(source, CacheLayerMixin):
        return StatesLayer(source) if has_states else type(source)()
    if getattr(source, "compressed_states", None):
        return CompressedLayer(source, fp8, config.compress_rates[config.layer_types[index]])
    return HybridLayer(source, fp8) if has_states else KeysLayer(source, fp8)


def _widened(x: Tensor, width: int) -> Tensor:
    if x.shape[1] == width:
        return x
    wider = x.new_zeros(len(x), width, *x.shape[2:])
    wider[:, : x.shape[1]] = x
    return wider
