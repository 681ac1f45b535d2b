"""The Mamba-2 scan."""

from mixkern.ops.ssd.api import ssd, ssd_step

__all__ = ["ssd", "ssd_step"]
