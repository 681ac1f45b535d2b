"""A language model's head and its loss, without all the logits."""

from mixkern.ops.cross_entropy.api import linear_cross_entropy

__all__ = ["linear_cross_entropy"]
