"""Running transformers models on mixkern. transformers itself is imported on first use."""

from mixkern.hf.api import from_pretrained, patch, unpatch
from mixkern.hf.report import PatchReport

__all__ = ["PatchReport", "from_pretrained", "patch", "unpatch"]
