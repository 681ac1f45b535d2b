from mixkern.ops.attention.api import attention
from mixkern.ops.attention.paged import append_paged, attention_paged

__all__ = ["append_paged", "attention", "attention_paged"]
