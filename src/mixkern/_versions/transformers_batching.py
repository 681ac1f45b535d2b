"""The private API of transformers' continuous batching, from 5.27 on."""

import copy
from typing import Any

from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization
from transformers.generation.continuous_batching.cache_allocators import (
    FullAttentionCacheAllocator,
    SlidingAttentionCacheAllocator,
)
from transformers.generation.continuous_batching.model_runner import ModelRunner

from mixkern._versions.torch import without_collection


def table_width(config: ContinuousBatchingConfig, hints: Any) -> int:
    """The blocks that the engine would list for each request, if it ran FlashAttention."""
    config = copy.deepcopy(config)
    initialization.resolve_using_hints(config, hints)
    initialization.resolve_without_hints(config)
    return config.max_blocks_per_request


class _ListedRing(SlidingAttentionCacheAllocator):
    supports_block_table = True
    fill_block_table = FullAttentionCacheAllocator.fill_block_table
    get_cache_for_block_table = FullAttentionCacheAllocator.get_cache_for_block_table


class _Runner(ModelRunner):
    """These two run in its memory pool, and an earlier engine's pool may be garbage by then."""

    def compute_batch(self, *args: Any, **kwargs: Any) -> None:
        with without_collection():
            super().compute_batch(*args, **kwargs)

    def reserve_graph_pool(self, *args: Any, **kwargs: Any) -> None:
        with without_collection():
            super().reserve_graph_pool(*args, **kwargs)


class TabledManager(ContinuousBatchingManager):
    """Decodes through block tables, which stock keeps for FlashAttention with no window."""

    width: int  # of the tables; 0 turns them off
    batch_processor: Any

    def before_step(self) -> None:
        """Runs in the engine's thread. An error here fails the requests."""

    def renew_graphs(self, allowed: bool) -> None:
        """Drop the captured steps. If `allowed`, later steps are captured as the config says."""
        if self.batch_processor is None:
            self.batch_processor = self._get_batch_processor()
        buffers, runner = self.batch_processor.inputs_and_outputs, self.batch_processor.model_runner
        if buffers.compute_stream is not None:
            buffers.compute_stream.synchronize()
        buffers.clear_graphs()
        wanted = self.continuous_batching_config.cuda_graph_booleans
        runner.use_cuda_graph_varlen, runner.use_cuda_graph_decode = (x and allowed for x in wanted)

    def _generation_step(self) -> None:
        self.before_step()
        super()._generation_step()

    def _build_cache_and_batch_processor(self, shapes: Any, config: Any) -> Any:
        config.max_blocks_per_request = self.width
        processor = super()._build_cache_and_batch_processor(shapes, config)
        processor.model_runner.__class__ = _Runner
        cache = processor.cache
        for allocator in cache.cache_allocators.values():
            if type(allocator) is SlidingAttentionCacheAllocator:
                allocator.__class__ = _ListedRing
        cache.max_block_table_length = cache._infer_max_block_table_length()
        return processor
