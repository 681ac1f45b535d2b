"""The indexer: a cheap score for every pair of token and key."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend, use_kernels
from mixkern._core.checks import FLOATS, FP8, Arguments, check_float, check_keys, wide
from mixkern._core.ops import distinct, first_order, needs_grad, register
from mixkern.ops.indexer import portable, reference

MAX_DIM = 256


def indexer_scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None = None,
    end: Tensor | None = None,
    *,
    scale: float | None = None,
    k_scale: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Score every key for every token: `scale · Σ_h weights[t, h] · relu(q[t, h] · k[s])`.

    Args:
        q: (T, H, D), float or FP8 E4M3. Fold an FP8 q's scale into `weights`.
        k: (S, D), of q's dtype.
        weights: (T, H), of any sign.
        start, end: (T,). Token t sees keys `start[t] <= s < end[t]`, clipped to 0..S.
        scale: defaults to (D · H)^-½.
        k_scale: (S,), the positive scale of each quantized key. It multiplies that key's scores.
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        float32 (T, S), with −inf outside each window. FP8 inputs get no gradient.
    """
    q, k, scale = check_indexer(q, k, weights, start, end, scale, k_scale, backend)
    if q.dtype == FP8:
        q, k = q.detach(), k.detach()
    if backend == "reference":
        return reference.indexer_scores(q, k, weights, start, end, scale, k_scale).to(wide(q.dtype))
    return score(q, k, weights, start, end, None, scale, k_scale, backend)


def score(*inputs: Any) -> Tensor:
    """`_scores`, with gradients."""
    q, k, weights, _, _, _, _, k_scale, _ = inputs
    call = _IndexerScores.apply if needs_grad(q, k, weights, k_scale) else _scores
    return call(*distinct(*inputs))


def check_indexer(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    scale: float | None,
    k_scale: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor, float]:
    """Validate an indexer call. Returns q and k as autocast casts them, and the scale."""
    check_backend(backend)
    args = Arguments()
    q = args.main("q", q, "T H D", (*FLOATS, FP8))
    k = args.main("k", k, "S D", (*FLOATS, FP8))
    args.tensor("weights", weights, "T H", FLOATS)
    args.index("start", start, "T")
    args.index("end", end, "T")
    args.small("k_scale", k_scale, "S")
    check_keys("k", k.shape[0])
    _, heads, dim = q.shape
    if heads == 0 or dim == 0:
        raise ValueError(f"q has shape {tuple(q.shape)}; it needs H and D of at least 1")
    return q, k, (heads * dim) ** -0.5 if scale is None else check_float("scale", scale)


def kernel_limit(q: Tensor) -> str | None:
    """Why the indexer's kernel cannot take q, if it cannot."""
    dim = q.shape[2]
    return f"D is {dim}; the kernels take at most {MAX_DIM}" if dim > MAX_DIM else None


def _empty_scores(
    q: Tensor, k: Tensor, weights: Any, start: Any, end: Any, indices: Tensor | None, *_: Any
) -> Tensor:
    columns = k.shape[0] if indices is None else indices.shape[1]
    return q.new_empty(q.shape[0], columns, dtype=wide(q.dtype))


@register("indexer_scores", fake=_empty_scores)
def _scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    indices: Tensor | None,
    scale: float,
    k_scale: Tensor | None,
    backend: str,
) -> Tensor:
    """The scores in the windows or, if there are `indices`, only at those."""
    on_kernels = _on_kernels(q, indices, backend)
    if on_kernels:
        from mixkern.ops.indexer.kernels import backward as indexer_backward
        from mixkern.ops.indexer.kernels import forward as kernels
    if indices is not None:
        scores_at = indexer_backward.scores_at if on_kernels else portable.scores_at
        return scores_at(q, k, weights, indices, scale)
    out = _empty_scores(q, k, weights, start, end, None)
    if on_kernels:
        kernels.scores(q, k, weights, start, end, scale, k_scale, out, True)
    else:
        portable.scores(q, k, weights, start, end, scale, k_scale, out)
    return out


def _on_kernels(q: Tensor, indices: Tensor | None, backend: str) -> bool:
    operation = "indexer_scores" if indices is None else "indexer_loss"
    return use_kernels(operation, backend, q, kernel_limit(q))


def _empty_gradients(grad: Tensor, q: Tensor, k: Tensor, weights: Tensor, *_: Any) -> Any:
    q_shape, k_shape = ((0,), (0,)) if q.dtype == FP8 else (q.shape, k.shape)
    return q.new_empty(q_shape), *map(grad.new_empty, (k_shape, weights.shape, k.shape[:1]))


@register("indexer_scores_backward", fake=_empty_gradients)
def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    indices: Tensor | None,
    scale: float,
    k_scale: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if _on_kernels(q, indices, backend):
        from mixkern.ops.indexer.kernels import backward as kernels

        return kernels.backward(grad, q, k, weights, start, end, indices, scale, k_scale)
    return portable.backward(grad, q, k, weights, start, end, indices, scale, k_scale)


class _IndexerScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.scale, k_scale, ctx.backend = inputs
        ctx.save_for_backward(*tensors, k_scale)
        return _scores(*inputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, weights, start, end, indices, k_scale = ctx.saved_tensors
        inputs = (q, k, weights, start, end, indices, ctx.scale, k_scale, ctx.backend)
        dq, dk, dweights, dscale = _backward(grad, *inputs)
        dq_dk = (None, None) if q.dtype == FP8 else (dq, dk.to(k.dtype))
        dk_scale = None if k_scale is None else dscale.to(k_scale.dtype)
        return *dq_dk, dweights.to(weights.dtype), None, None, None, None, dk_scale, None
