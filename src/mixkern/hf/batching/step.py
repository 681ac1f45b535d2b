"""Attention in one of the engine's steps, which lays its requests end to end in one row."""

from typing import Any

from torch import Tensor

from mixkern.hf.batching.probe import Probe
from mixkern.ops.attention import append_paged, attention_paged, attention_varlen

# By name, since older versions of transformers lack some.
_CACHES = ("PagedAttentionCache", "HookedDummyCache", Probe.__name__)


def is_batched(cache: Any) -> bool:
    return cache is not None and type(cache).__name__ in _CACHES


def step_of(cache: Any, inputs: dict[str, Any]) -> "Step | Probe":
    """What attention layers receive as `mixkern_step`."""
    if isinstance(cache, Probe):
        return cache
    # The engine's first pass only learns the shapes of the keys.
    return Step(cache, inputs) if "cu_seq_lens_k" in inputs else Probe()


class Step:
    def __init__(self, cache: Any, inputs: dict[str, Any]) -> None:
        self.allocators = cache.layer_to_allocator
        # For each type of layer: where the new keys end in each request's pages, and all its keys.
        self.lengths: dict[str, tuple[Tensor, Tensor]] = {}
        if inputs.get("block_table") is None:
            return
        for kind, allocator in cache.cache_allocators.items():
            end = count = inputs["cu_seq_lens_k"][kind].diff()  # 0 for padding
            if window := _window(allocator):  # its pages are a ring
                end = (inputs["position_ids"][0] % window + 1).minimum(count)
            self.lengths[kind] = end, count

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, _: Any, given: Any, **options: Any
    ) -> Tensor:
        """(1, H, T, D) in, (1, T, H, D) out. `given` has what the cache's `update` added."""
        allocator = self.allocators[module.layer_idx]
        if not self.lengths:  # the engine has stored the new keys, and gathered the earlier ones
            q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
            return attention_varlen(
                q,
                k,
                v,
                given["cu_seq_lens_q"],
                given["cu_seq_lens_k"],
                max_seqlen_k=given["max_length_k"],
                causal=True,
                window=_window(allocator),
                **options,
            )[None]
        # Each request has one token. A ring holds just its window, whose order does not matter.
        q, k, v = (x.permute(2, 0, 1, 3) for x in (q, k, v))
        pages = given["k_cache"], given["v_cache"], given["block_table"]
        end, count = self.lengths[allocator.layer_type]
        append_paged(k, v, *pages, end)
        return attention_paged(q, *pages, count, **options).transpose(0, 1)


def _window(allocator: Any) -> int | None:
    return getattr(allocator, "sliding_window", None)
