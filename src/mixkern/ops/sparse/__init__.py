"""DeepSeek sparse attention: score the keys, pick the best, attend to those."""

from mixkern.ops.sparse.api.attention import sparse_attention
from mixkern.ops.sparse.api.indexer import indexer_scores
from mixkern.ops.sparse.api.layers import grouped_output_lora, softmax_with_sink
from mixkern.ops.sparse.api.loss import indexer_loss
from mixkern.ops.sparse.api.topk import indexer_topk, select_topk

__all__ = [
    "grouped_output_lora",
    "indexer_loss",
    "indexer_scores",
    "indexer_topk",
    "select_topk",
    "softmax_with_sink",
    "sparse_attention",
]
