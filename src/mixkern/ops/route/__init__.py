"""Choosing each token's experts."""

from mixkern.ops.route.api import route

__all__ = ["route"]
