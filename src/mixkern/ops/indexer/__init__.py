"""The indexer, which chooses the keys of sparse attention."""

from mixkern.ops.indexer.api import indexer_loss, indexer_scores, indexer_topk

__all__ = ["indexer_loss", "indexer_scores", "indexer_topk"]
