"""Attention of each token to its own choice of rows."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend, use_kernels
from mixkern._core.checks import Arguments, check_flag, check_float, check_int, wide
from mixkern._core.registry import needs_grad, register
from mixkern.ops.sparse import reference
from mixkern.ops.sparse.api.indexer import MAX_KEYS, check_keys
from mixkern.ops.sparse.portable import attention as portable


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None = None,
    *,
    ranges: Tensor | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    v_dim: int | None = None,
    return_lse: bool = False,
    backend: Backend = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend to the rows of `kv` that each token names, in one softmax with the sink.

    A row named twice counts twice. Rows that no token names have no effect, NaN or not. A token
    that names no row gives zeros.

    Args:
        q: (T, H, D).
        kv: (S, D), shared by all heads. A row is a key; its first `v_dim` entries are its value.
        indices: (T, K) rows. Those outside 0..S−1 are skipped.
        ranges: (T, R, 2) runs of rows, [start, end), clipped to 0..S.
        sinks: (H,), one more logit per head, which is not scaled and carries no value.
        scale: multiplies q·k; defaults to D^-½.
        v_dim: defaults to D.
        return_lse: also return the log of the softmax's denominator, sink included.
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        (T, H, v_dim), and with `return_lse` float32 (T, H).
    """
    check_backend(backend)
    check_flag("return_lse", return_lse)
    args = Arguments()
    q, kv = args.main("q", q, "T H D"), args.main("kv", kv, "S D")
    args.index("indices", indices, "T K")
    args.index("ranges", ranges, "T R 2")
    args.small("sinks", sinks, "H")
    check_keys("kv", kv.shape[0], MAX_KEYS)
    if indices is None and ranges is None:
        raise ValueError("indices and ranges are both None; it needs at least one of them")
    if ranges is not None and ranges.shape[2] != 2:
        raise ValueError(f"ranges has shape {tuple(ranges.shape)}; it needs (T, R, 2)")
    dim = q.shape[2]
    if dim == 0:
        raise ValueError(f"q has shape {tuple(q.shape)}; it needs D of at least 1")
    v_dim = dim if v_dim is None else check_int("v_dim", v_dim, least=1)
    if v_dim > dim:
        raise ValueError(f"v_dim is {v_dim}; it needs to be at most D={dim}")
    scale = dim**-0.5 if scale is None else check_float("scale", scale)

    if backend == "reference":
        out, lse = reference.sparse_attention(q, kv, indices, ranges, sinks, scale, v_dim)
        out, lse = out.to(q.dtype), lse.to(wide(q.dtype))
    else:
        call = _SparseAttention.apply if needs_grad(q, kv, sinks) else _forward
        out, lse = call(q, kv, indices, ranges, sinks, scale, v_dim, backend)
    return (out, lse) if return_lse else out


def _empty_results(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, v_dim, _ = rest
    return q.new_empty(*q.shape[:2], v_dim), q.new_empty(q.shape[:2], dtype=wide(q.dtype))


@register("sparse_attention", fake=_empty_results)
def _forward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None,
    ranges: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    v_dim: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    limit = f"D is {q.shape[2]}; the kernels take at most 576" if q.shape[2] > 576 else None
    if use_kernels("sparse_attention", backend, q, limit):
        from mixkern.ops.sparse.kernels import attention as kernels

        return kernels.forward(q, kv, indices, ranges, sinks, scale, v_dim)
    return portable.forward(q, kv, indices, ranges, sinks, scale, v_dim)


def _empty_gradients(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    lse, q, kv = inputs[3:6]
    return q.new_empty(q.shape), kv.new_empty(kv.shape), lse.new_empty(q.shape[1])


_backward = register("sparse_attention_backward", fake=_empty_gradients)(portable.backward)


class _SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        q, kv, indices, ranges, sinks, ctx.scale, _, _ = inputs
        out, lse = _forward(*inputs)
        ctx.save_for_backward(out, lse, q, kv, indices, ranges, sinks)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, q, kv, indices, ranges, sinks = ctx.saved_tensors
        dq, dkv, dsinks = _backward(dout, dlse, out, lse, q, kv, indices, ranges, sinks, ctx.scale)
        return (
            dq,
            dkv,
            None,
            None,
            None if sinks is None else dsinks.to(sinks.dtype),
            None,
            None,
            None,
        )
