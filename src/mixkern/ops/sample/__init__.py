"""Drawing the next token."""

from mixkern.ops.sample.api import sample

__all__ = ["sample"]
