"""What lies between a step's projections and its paged attention."""

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import FLOATS, Arguments, check_flag, check_float
from mixkern.ops.attention import append_paged
from mixkern.ops.attention.paged.api import check_cache, check_scale, check_writable
from mixkern.ops.attention.paged.inputs import Cache
from mixkern.ops.rotary import rotary
from mixkern.ops.rotary.api import head_size
from mixkern.ops.rotary.inputs import Rotary, Turn
from mixkern.ops.rotary_append import op


def rotary_append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    interleaved: bool = False,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """`rotary` on q and k, then `append_paged` of k and v, in one launch. No gradients.

    The arguments that are not listed here are those of the two functions.

    Args:
        q: (B, T, Hq, D).
        k: (B, T, Hkv, D).
        v: (B, T, Hkv, Dv).
        cos, sin: (T, R/2), or (b, T, R/2) where b is 1 or B.
        kv_lens: (B,), each sequence's count of keys, the new ones included. A row whose count is 0
            writes nothing.

    Returns:
        The turned q.
    """
    check_backend(backend)
    check_flag("interleaved", interleaved)
    eps, offset = check_float("eps", eps, 0.0), check_float("offset", offset)
    args = Arguments()
    q, k = args.main("q", q, "B T Hq D"), args.main("k", k, "B T Hkv D")
    v = args.main("v", v, "B T Hkv Dv")
    args.tensor("cos", cos, None, FLOATS)
    args.tensor("sin", sin, None, FLOATS)
    head_size(tuple(q.shape), tuple(k.shape), tuple(cos.shape), tuple(sin.shape))
    args.small("q_weight", q_weight, "D")
    args.small("k_weight", k_weight, "D")
    check_cache(args, "k", k, k_cache, v_cache, page_table, kv_lens, None)
    k_scale, v_scale = check_scale(args, "k_scale", k_scale), check_scale(args, "v_scale", v_scale)
    cache = Cache(k_cache, v_cache, page_table, None, k_scale, v_scale)
    check_writable(cache)
    with torch.no_grad():
        if not torch.compiler.is_compiling():
            call = Rotary(q, k, q_weight, k_weight, Turn(cos, sin, interleaved, eps, offset))
            return op.rotate_and_append(call, v, cache, kv_lens, backend)
        # Inductor mishandles one op that writes two views of a pool, which `append_paged` avoids.
        q, k = rotary(
            q, k, cos, sin, interleaved=interleaved, q_weight=q_weight, k_weight=k_weight,
            eps=eps, offset=offset, backend=backend,
        )  # fmt: skip
        pools = k_cache, v_cache, page_table, kv_lens
        append_paged(k, v, *pools, k_scale=k_scale, v_scale=v_scale, backend=backend)
        return q
