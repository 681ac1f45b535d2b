"""A linear layer on block-scaled FP8 products."""

from mixkern.ops.fp8_linear.api import fp8_linear

__all__ = ["fp8_linear"]
