"""Rotary and the paged append of a decoding step."""

from mixkern.ops.rotary_append.api import rotary_append

__all__ = ["rotary_append"]
