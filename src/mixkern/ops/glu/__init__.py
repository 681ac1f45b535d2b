"""The gate of a feed-forward layer."""

from mixkern.ops.glu.api import glu

__all__ = ["glu"]
