"""Operations whose tokens, or experts, are spread over the ranks of a process group.

Every rank makes the same calls in the same order, and likewise runs their backward passes. The loss
is the sum of the ranks' losses, so an input that they share gets a part of its gradient on each.
torch.compile fails on tracing these calls, so each one is marked to run outside its graphs.
"""

from mixkern.distributed.delta import delta_rule
from mixkern.distributed.dense import attention
from mixkern.distributed.experts import moe_experts
from mixkern.distributed.mamba import causal_conv1d, ssd
from mixkern.distributed.sharding import shard, unshard
from mixkern.distributed.sparse import sparse_attention

__all__ = [
    "attention",
    "causal_conv1d",
    "delta_rule",
    "moe_experts",
    "shard",
    "sparse_attention",
    "ssd",
    "unshard",
]
