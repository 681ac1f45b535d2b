"""Sparse attention's registered ops, and its autograd."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.autograd import (
    Needs,
    Tensors,
    differentiable,
    empty_gradients,
    needed,
)
from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.ops import define_op
from mixkern.ops.sparse_attention import portable
from mixkern.ops.sparse_attention.inputs import SparseAttention

MAX_DIM = 576


def _on_kernels(q: Tensor, backend: str) -> bool:
    return use_kernels("sparse_attention", backend, q, {"D": q.shape[2]})


def _empty_results(call: SparseAttention, backend: str) -> tuple[Tensor, Tensor]:
    q = call.q
    return q.new_empty(*q.shape[:2], call.v_dim), q.new_empty(q.shape[:2], dtype=wide(q.dtype))


@define_op(
    "sparse_attention", fake=_empty_results, serves=["sparse_attention"], limits={"D": MAX_DIM}
)
def _forward(call: SparseAttention, backend: str) -> tuple[Tensor, Tensor]:
    if not _on_kernels(call.q, backend):
        return portable.forward(*call)
    from mixkern.ops.sparse_attention.kernels import forward

    return forward.forward(*call)


@define_op("sparse_attention_backward", fake=empty_gradients)
def _backward(
    call: SparseAttention,
    backend: str,
    needs: Needs,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor,
) -> list[Tensor]:
    q, kv, kv_scale, indices, ranges, sinks, scale, _ = call
    _, needs_kv, needs_sinks = needs
    run = portable.backward
    if _on_kernels(q, backend):
        from mixkern.ops.sparse_attention.kernels import backward

        run = backward.backward
    dkv, dsinks = lse.new_zeros(kv.shape) if needs_kv else None, None
    dq, delta = run(dout, dlse, out, lse, q, kv, kv_scale, indices, ranges, scale, dkv)
    if needs_sinks and sinks is not None:
        sinks = sinks.to(lse.dtype)
        # An infinite sink has all of the softmax, or none.
        share = torch.where(sinks.isinf(), sinks > 0, (sinks - lse).exp())
        dsinks = -(share * delta).sum(0)
    return needed((dq, dkv, dsinks), call.inputs, needs)


@differentiable(_backward)
def attend(call: SparseAttention, backend: str) -> tuple[tuple[Tensor, Tensor], Tensors]:
    results = _forward(call, backend)
    return results, results


def _empty_target(q: Tensor, kv: Tensor, kv_scale: Any, indices: Tensor, *_: Any) -> Tensor:
    return q.new_empty(indices.shape, dtype=wide(q.dtype))


@define_op("sparse_attention_target", fake=_empty_target)
def target(
    q: Tensor,
    kv: Tensor,
    kv_scale: Tensor | None,
    indices: Tensor,
    lse: Tensor,
    scale: float,
    backend: str,
) -> Tensor:
    if not _on_kernels(q, backend):
        return portable.target(q, kv, kv_scale, indices, lse, scale)
    from mixkern.ops.sparse_attention.kernels import backward

    return backward.target(q, kv, kv_scale, indices, lse, scale)
