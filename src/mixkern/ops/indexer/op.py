"""The indexer's registered ops, and its autograd."""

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
from mixkern.ops.indexer import portable, selection
from mixkern.ops.indexer.inputs import Indexer
from mixkern.ops.topk.op import empty_indices

MAX_DIM = 256


def _on_kernels(q: Tensor, backend: str, indices: Tensor | None) -> bool:
    operation = "indexer_scores" if indices is None else "indexer_loss"
    return use_kernels(operation, backend, q, {"D": q.shape[2]})


def _empty_scores(call: Indexer, backend: str, indices: Tensor | None) -> Tensor:
    q, columns = call.q, call.k.shape[0] if indices is None else indices.shape[1]
    return q.new_empty(q.shape[0], columns, dtype=wide(q.dtype))


@define_op(
    "indexer_scores",
    fake=_empty_scores,
    serves=["indexer_scores", "indexer_loss"],
    limits={"D": MAX_DIM},
)
def _forward(call: Indexer, backend: str, indices: Tensor | None) -> Tensor:
    """The scores in the windows or, if there are `indices`, only at those."""
    on_kernels = _on_kernels(call.q, backend, indices)
    if on_kernels:
        from mixkern.ops.indexer.kernels import backward, forward
    if indices is not None:
        scores_at = backward.scores_at if on_kernels else portable.scores_at
        return scores_at(call.q, call.k, call.weights, indices, call.scale)
    out = _empty_scores(call, backend, None)
    if on_kernels:
        forward.scores(*call, out, True)
    else:
        portable.scores(*call, out)
    return out


@define_op(
    "indexer_scores_backward",
    fake=lambda call, backend, _, needs, grad: empty_gradients(call, backend, needs),
)
def _backward(
    call: Indexer, backend: str, indices: Tensor | None, needs: Needs, grad: Tensor
) -> list[Tensor]:
    q, k, weights, start, end, scale, k_scale = call
    run = portable.backward
    if _on_kernels(q, backend, indices):
        from mixkern.ops.indexer.kernels import backward

        run = backward.backward
    return needed(run(grad, q, k, weights, start, end, indices, scale, k_scale), call.inputs, needs)


@differentiable(_backward)
def score(call: Indexer, backend: str, indices: Tensor | None) -> tuple[Tensor, Tensors]:
    return _forward(call, backend, indices), ()


@define_op(
    "indexer_topk",
    fake=lambda call, _, topk: empty_indices(call.q, topk),
    serves=["indexer_topk"],
    limits={"D": MAX_DIM},
)
def score_and_select(call: Indexer, backend: str, topk: int) -> Tensor:
    on_kernels = use_kernels("indexer_topk", backend, call.q, {"D": call.q.shape[2]})
    out = empty_indices(call.q, topk)
    selection.choose_keys(call, out, on_kernels)
    return out
