"""Each row's largest scores."""

from mixkern.ops.topk.api import indexer_topk, select_topk

__all__ = ["indexer_topk", "select_topk"]
