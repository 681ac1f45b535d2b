"""Attention of each token to its own choice of rows."""

from mixkern.ops.sparse_attention.api import sparse_attention
from mixkern.ops.sparse_attention.layers import grouped_output_lora, softmax_with_sink

__all__ = ["grouped_output_lora", "softmax_with_sink", "sparse_attention"]
