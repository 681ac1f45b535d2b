"""The causal depthwise convolution."""

from mixkern.ops.conv.api import causal_conv1d, causal_conv1d_step

__all__ = ["causal_conv1d", "causal_conv1d_step"]
