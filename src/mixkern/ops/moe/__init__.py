"""Grouped matrix products, and the expert layers made of them."""

from mixkern.ops.moe.api import grouped_matmul, moe_experts

__all__ = ["grouped_matmul", "moe_experts"]
