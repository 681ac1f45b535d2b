"""Hyper-connections, which keep several residual streams."""

from mixkern.ops.hyper.api import hyper_collapse, hyper_mix

__all__ = ["hyper_collapse", "hyper_mix"]
