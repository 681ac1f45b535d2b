"""RMS normalisation."""

from mixkern.ops.norm.api import gated_rms_norm, rms_norm

__all__ = ["gated_rms_norm", "rms_norm"]
