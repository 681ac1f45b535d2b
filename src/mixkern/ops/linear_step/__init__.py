"""The projections of a decoding step, and of packed weights."""

from mixkern.ops.linear_step.api import linear_step, packed_linear

__all__ = ["linear_step", "packed_linear"]
