from mixkern.ops.attention.api import attention, attention_varlen
from mixkern.ops.attention.paged.api import append_paged, attention_paged

__all__ = ["append_paged", "attention", "attention_paged", "attention_varlen"]
