"""The projections of a decoding step."""

from mixkern.ops.linear_step.api import linear_step

__all__ = ["linear_step"]
