"""Two steps around sparse attention. Every backend but the reference runs PyTorch's own kernels."""

import math

import torch
from torch import Tensor

from mixkern._core.autograd import Needs, Tensors, differentiable
from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import Arguments, check_float, wide
from mixkern._core.ops import define_op
from mixkern._core.reference import softmax_with_sink as exact_softmax
from mixkern.ops.sparse_attention import reference


def softmax_with_sink(scores: Tensor, sink: Tensor | float, *, backend: Backend = "auto") -> Tensor:
    """Softmax over the last axis, with one more logit that takes a share and is then dropped.

    A row of −inf gives zeros. A sink of −inf is none, and one of +inf gives zeros.

    Args:
        scores: (..., N).
        sink: a number, or a tensor that broadcasts to `scores.shape[:-1]`.
        backend: "auto", "triton", "torch" or "reference".
    """
    check_backend(backend)
    args = Arguments()
    scores = args.main("scores", scores, None)
    if scores.ndim == 0:
        raise ValueError("scores has shape (); it needs at least one axis")
    dtype, rows = wide(scores.dtype), scores.shape[:-1]
    if not isinstance(sink, Tensor):
        sink = scores.new_full((), check_float("sink", sink, finite=False), dtype=dtype)
    args.small("sink", sink, None)
    pairs = zip(reversed(sink.shape), reversed(rows), strict=False)
    if sink.ndim > len(rows) or any(size != 1 and size != needed for size, needed in pairs):
        raise ValueError(
            f"sink has shape {tuple(sink.shape)}; it needs to broadcast to {tuple(rows)}"
        )
    if backend == "reference":
        return exact_softmax(scores, sink)[0].to(scores.dtype)
    sink = sink.to(dtype).expand(rows)[..., None]
    # These rows would be NaN. Leaving them a finite sink and nothing else gives their zeros.
    only_sink = (sink == torch.inf) | (scores == -torch.inf).all(-1, keepdim=True)
    parts = scores.to(dtype).masked_fill(only_sink, -torch.inf), sink.masked_fill(only_sink, 0)
    return torch.cat(parts, -1).softmax(-1)[..., :-1].to(scores.dtype).contiguous()


def grouped_output_lora(
    o: Tensor, wo_a: Tensor, wo_b: Tensor, *, backend: Backend = "auto"
) -> Tensor:
    """Project each group of heads through its own `wo_a[g]`, then all of them through `wo_b`.

    Args:
        o: (..., H, D).
        wo_a: (G, R, H·D/G), where G divides H.
        wo_b: (hidden, G·R).
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        (..., hidden).
    """
    check_backend(backend)
    args = Arguments()
    o = args.main("o", o, None)
    wo_a, wo_b = args.main("wo_a", wo_a, "G R H·D/G"), args.main("wo_b", wo_b, "hidden G·R")
    if o.ndim < 2:
        raise ValueError(f"o has shape {tuple(o.shape)}; it needs (..., H, D)")
    (heads, dim), (groups, rank, width) = o.shape[-2:], wo_a.shape
    if groups == 0 or heads % groups or width != heads // groups * dim:
        raise ValueError(
            f"wo_a has shape {tuple(wo_a.shape)}; it needs (G, R, H·D/G), "
            f"where D={dim} and G divides H={heads}"
        )
    if wo_b.shape[1] != groups * rank:
        raise ValueError(
            f"wo_b has shape {tuple(wo_b.shape)}; it needs (hidden, G·R={groups * rank})"
        )
    if backend == "reference":
        return reference.grouped_output_lora(o, wo_a, wo_b).to(o.dtype)
    x = o.reshape(math.prod(o.shape[:-2]), groups, width)
    low_rank = _project((x, wo_a), x, wo_a)
    return torch.nn.functional.linear(low_rank.view(*o.shape[:-2], groups * rank), wo_b)


def _empty_projection(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:2], weight.shape[1])


@define_op("project_groups", fake=_empty_projection)
def _project_groups(x: Tensor, weight: Tensor) -> Tensor:
    """(N, G, C) by (G, R, C) to (N, G, R). The product reads and writes through strides."""
    out = _empty_projection(x, weight)
    torch.bmm(x.transpose(0, 1), weight.mT, out=out.transpose(0, 1))
    return out


def _gradients(x: Tensor, weight: Tensor, needs: Needs, grad: Tensor) -> list[Tensor]:
    needs_x, needs_weight = needs
    found = [_project_groups(grad, weight.mT)] if needs_x else []
    return [*found, grad.permute(1, 2, 0) @ x.transpose(0, 1)] if needs_weight else found


@differentiable(_gradients)
def _project(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensors]:
    return _project_groups(x, weight), ()
