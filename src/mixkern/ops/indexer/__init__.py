"""The indexer, which chooses the keys of sparse attention."""

from mixkern.ops.indexer.api import indexer_scores
from mixkern.ops.indexer.loss import indexer_loss

__all__ = ["indexer_loss", "indexer_scores"]
