"""The Mamba-2 mixer: its scan, convolution and gated norm."""

from mixkern.ops.ssd.api import ssd, ssd_step
from mixkern.ops.ssd.conv_api import causal_conv1d, causal_conv1d_step
from mixkern.ops.ssd.norm_api import gated_rms_norm

__all__ = ["causal_conv1d", "causal_conv1d_step", "gated_rms_norm", "ssd", "ssd_step"]
