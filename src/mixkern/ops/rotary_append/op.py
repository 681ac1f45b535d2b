"""The registered op that turns a step's heads and appends them."""

from typing import Any

from torch import Tensor

from mixkern._core.backends import use_kernels
from mixkern._core.checks import MAX_ROWS
from mixkern._core.ops import define_op
from mixkern.ops.attention.paged.inputs import Cache, check_contents
from mixkern.ops.rotary.inputs import Rotary
from mixkern.ops.rotary_append import portable, reference

MAX_DIM = 1024  # a warp holds a head


def _blank(call: Rotary, *_: Any) -> Tensor:
    return call.q.new_empty(call.q.shape)


@define_op(
    "rotary_append",
    fake=_blank,
    mutates=["cache.k", "cache.v"],
    serves=["rotary_append"],
    limits={"D": MAX_DIM, "Dv": MAX_DIM, "tokens × heads": MAX_ROWS},
)
def rotate_and_append(
    call: Rotary, v: Tensor, cache: Cache, kv_lens: Tensor, backend: str
) -> Tensor:
    B, T, Hq, D = call.q.shape
    if v.is_cpu:
        check_contents(cache, kv_lens, T, 0)
    sizes = {"D": D, "Dv": v.shape[3], "tokens × heads": B * T * (Hq + v.shape[2])}
    if use_kernels("rotary_append", backend, v, sizes) and call.q.numel() and v.numel():
        from mixkern.ops.rotary_append.kernels import append

        if cache.table is not None and cache.table.stride(1) != 1:
            cache = cache._replace(table=cache.table.contiguous())
        return append.forward(call, v, cache, kv_lens.contiguous())
    return (reference if backend == "reference" else portable).forward(call, v, cache, kv_lens)
