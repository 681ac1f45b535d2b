"""The torch backends of the rotation and the append, in turn."""

from torch import Tensor

from mixkern.ops.attention.paged.inputs import Cache
from mixkern.ops.attention.paged.portable import append
from mixkern.ops.rotary import portable
from mixkern.ops.rotary.inputs import Rotary


def forward(call: Rotary, v: Tensor, cache: Cache, kv_lens: Tensor) -> Tensor:
    q, k = portable.forward(call)
    append(k, v, cache, kv_lens)
    return q
