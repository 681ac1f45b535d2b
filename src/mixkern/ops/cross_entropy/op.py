"""The loss's registered ops, and its autograd.

A sum or a mean has one incoming gradient for all its tokens. So its forward pass forms the
gradients while it has each chunk's logits, and the backward pass only has to scale them.
"""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.autograd import Needs, Tensors, differentiable, needs_grad
from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.ops import define_op
from mixkern.ops.cross_entropy import portable
from mixkern.ops.cross_entropy.inputs import Loss

NAME = "linear_cross_entropy"
NO_GRADIENTS = (False,) * 5


def check_labels(call: Loss) -> None:
    """On the CPU only. Elsewhere that would stall the device."""
    labels, V = call.labels, len(call.weight)
    if labels.is_cpu:
        outside = labels[(labels != call.ignore_index) & ((labels < 0) | (labels >= V))]
        if len(outside):
            raise ValueError(
                f"labels holds {int(outside[0])}; each needs to be from 0 to {V - 1}, "
                f"or the ignore_index of {call.ignore_index}"
            )


def _wanted(call: Loss, needs: Needs) -> list[Any]:
    return [x for x, wanted in zip(call.inputs, needs, strict=True) if wanted]


def _unscaled_dtype(x: Tensor) -> torch.dtype:
    """A gradient could underflow float16 while it waits for a loss scale."""
    return torch.float32 if x.dtype == torch.float16 else x.dtype


def _empty_results(call: Loss, backend: str, needs: Needs, _: Tensor | None) -> list[Tensor]:
    losses = call.hidden.new_empty(call.labels.shape, dtype=wide(call.hidden.dtype))
    return [losses, *(x.new_empty(x.shape, dtype=_unscaled_dtype(x)) for x in _wanted(call, needs))]


@define_op(NAME, fake=_empty_results, serves=[NAME])
def _sweep(call: Loss, backend: str, needs: Needs, dlosses: Tensor | None) -> list[Tensor]:
    """Each token's loss, then the needed gradients of the sum of `dlosses` times those."""
    check_labels(call)
    if use_kernels(NAME, backend, call.hidden) and call.hidden.numel() > 0:
        from mixkern.ops.cross_entropy.kernels import chunks

        losses, grads = chunks.sweep(call, needs, dlosses)
    else:
        losses, grads = portable.sweep(call, needs, dlosses)
    pairs = zip(grads, call.inputs, strict=True)
    return [
        losses,
        *(g.to(_unscaled_dtype(x)) for g, x in pairs if g is not None and x is not None),
    ]


@define_op("linear_cross_entropy_rescale", fake=lambda *_: None, mutates=["gradient"])
def _rescale(gradient: Tensor, factor: Tensor, backend: str) -> None:
    if gradient.dtype != torch.float64 and use_kernels(NAME, backend, gradient):
        from mixkern.ops.cross_entropy.kernels import rescale

        rescale.rescale(gradient, factor)
    else:
        gradient *= factor


def _narrowed(grads: list[Tensor], call: Loss, needs: Needs) -> list[Tensor]:
    return [grad.to(x.dtype) for grad, x in zip(grads, _wanted(call, needs), strict=True)]


def _recomputed(call: Loss, backend: str, needs: Needs, dlosses: Tensor) -> list[Tensor]:
    return _narrowed(_sweep(call, backend, needs, dlosses)[1:], call, needs)


@differentiable(_recomputed)
def each(call: Loss, backend: str) -> tuple[Tensor, Tensors]:
    return _sweep(call, backend, NO_GRADIENTS, None)[0], ()


def _handed_over(
    call: Loss, backend: str, formed: list[Tensor], needs: Needs, share: Tensor, dloss: Tensor
) -> list[Tensor]:
    """The first backward pass gives the formed gradients away, so a later one starts again."""
    if not formed:
        return _recomputed(call, backend, needs, (share * dloss).expand(call.labels.shape))
    grads = formed.copy()
    formed.clear()
    for grad in grads:
        _rescale(grad, dloss, backend)
    return _narrowed(grads, call, needs)


@differentiable(_handed_over)
def _eager(
    call: Loss, backend: str, formed: list[Tensor], needs: Needs, share: Tensor
) -> tuple[Tensor, Tensors]:
    loss, formed[:] = _summed(call, backend, needs, share)
    return loss, (share,)


def _scaled(call: Loss, needs: Needs, *given: Tensor) -> list[Tensor]:
    *formed, dloss = given
    return _narrowed([grad.to(dloss.dtype) * dloss for grad in formed], call, needs)


@differentiable(_scaled)
def _traced(call: Loss, backend: str, needs: Needs, share: Tensor) -> tuple[Tensor, Tensors]:
    """A graph cannot keep track of what it has given away. Its compiler reuses memory itself."""
    return _summed(call, backend, needs, share)


def _summed(call: Loss, backend: str, needs: Needs, share: Tensor) -> tuple[Tensor, list[Tensor]]:
    dlosses = share.expand(call.labels.shape) if any(needs) else None
    losses, *grads = _sweep(call, backend, needs, dlosses)
    return losses.sum() * share, grads


def reduced(call: Loss, backend: str, mean: bool) -> Tensor:
    dtype, needs = wide(call.hidden.dtype), [needs_grad(x) for x in call.inputs]
    if mean:
        share = (call.labels != call.ignore_index).sum().clamp(min=1).to(dtype).reciprocal()
    else:
        share = call.hidden.new_ones((), dtype=dtype)
    if torch.compiler.is_compiling():
        return _traced(call.inputs, call, backend, needs, share)
    return _eager(call.inputs, call, backend, [], needs, share)
