"""The definition, in float64: the rotation's, and then the append's."""

from torch import Tensor

from mixkern.ops.attention.paged.inputs import Cache
from mixkern.ops.attention.paged.reference import append
from mixkern.ops.rotary.inputs import Rotary
from mixkern.ops.rotary.reference import rotary


def forward(call: Rotary, v: Tensor, cache: Cache, kv_lens: Tensor) -> Tensor:
    assert cache.table is not None
    k = rotary(call.k, call.k_weight, *call.turn).to(v.dtype)
    append(k, v, cache.k, cache.v, cache.table, None, cache.k_scale, cache.v_scale, kv_lens)
    return rotary(call.q, call.q_weight, *call.turn).to(v.dtype).contiguous()
