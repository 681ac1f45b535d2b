from mixkern.ops.attention.api import attention

__all__ = ["attention"]
