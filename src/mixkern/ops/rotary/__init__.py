"""Rotary position embeddings."""

from mixkern.ops.rotary.api import rotary

__all__ = ["rotary"]
