"""Each row's largest scores."""

from mixkern.ops.topk.api import select_topk

__all__ = ["select_topk"]
