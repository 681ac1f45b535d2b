"""The registered ops of `grouped_matmul`, and its autograd."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.ops import distinct, first_order, needs_grad, register
from mixkern.ops.moe import portable
from mixkern.ops.moe.inputs import Operand, unflatten

MAX_GROUPS = 4096  # a program finds its group by summing all the sizes


def kernel_limit(groups: int) -> str | None:
    """Why the kernels cannot take so many groups, if they cannot."""
    return f"E is {groups}; the kernels take at most {MAX_GROUPS}" if groups > MAX_GROUPS else None


def steps_for(operation: str, backend: str, like: Tensor, groups: int) -> ModuleType:
    """The torch backend or the kernels: two modules with the same functions."""
    if use_kernels(operation, backend, like, kernel_limit(groups)):
        from mixkern.ops.moe import kernels

        return kernels
    return portable


def by_columns(w: Tensor) -> bool:
    """Whether w is a transposed view. Autograd would copy a gradient laid out in another way."""
    return w.stride(1) == 1 and w.stride(2) > 1


def weight_gradient(steps: ModuleType, dout: Tensor, x: Tensor, sizes: Tensor, w: Tensor) -> Tensor:
    if by_columns(w):
        return steps.weight_gradient(x, dout, sizes).mT
    return steps.weight_gradient(dout, x, sizes)


def empty_weight_gradient(w: Tensor) -> Tensor:
    return w.new_empty(w.mT.shape).mT if by_columns(w) else w.new_empty(w.shape)


def grouped_matmul(
    source: Tensor, x: Operand, w: Operand, sizes: Tensor, bias: Tensor | None, backend: str
) -> Tensor:
    """`source` has the result's dtype, and takes x's gradient if it needs one."""
    if needs_grad(source, w.data, bias):
        return _GroupedMatmul.apply(*distinct(source, w.data, bias), x, w, sizes, backend)
    return _forward(sizes, *x.flatten(), *w.flatten(), bias, source.dtype, backend)


def _empty_result(sizes: Tensor, x: Sequence[Tensor], _: str, *rest: Any) -> Tensor:
    w, _, _, dtype, _ = rest
    return sizes.new_empty(x[0].shape[0], w[0].shape[1], dtype=dtype)


@register("grouped_matmul", fake=_empty_result)
def _forward(
    sizes: Tensor,
    x: Sequence[Tensor],
    x_format: str,
    w: Sequence[Tensor],
    w_format: str,
    bias: Tensor | None,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    like = sizes.new_empty(0, dtype=dtype) if x_format else x[0]
    steps = steps_for("grouped_matmul", backend, like, len(sizes))
    return steps.matmul(unflatten(x, x_format), unflatten(w, w_format), sizes, bias, dtype)


def _empty_gradients(dout: Tensor, sizes: Tensor, *rest: Any) -> list[Tensor]:
    _, _, w, w_format, needs, _ = rest
    gradients = (
        dout.new_empty(dout.shape[0], unflatten(w, w_format).columns),
        empty_weight_gradient(w[0]),
        dout.new_empty(w[0].shape[:2], dtype=wide(dout.dtype)),
    )
    return [gradient for gradient, needed in zip(gradients, needs, strict=True) if needed]


@register("grouped_matmul_backward", fake=_empty_gradients)
def _backward(
    dout: Tensor,
    sizes: Tensor,
    x: Sequence[Tensor],
    x_format: str,
    w: Sequence[Tensor],
    w_format: str,
    needs: Sequence[bool],
    backend: str,
) -> list[Tensor]:
    """Those of the gradients of x, w and the bias that `needs` asks for."""
    steps = steps_for("grouped_matmul", backend, dout, len(sizes))
    dout, gradients = dout.contiguous(), []
    if needs[0]:
        gradients.append(steps.input_gradient(dout, unflatten(w, w_format), sizes))
    if needs[1]:
        values = steps.decode_rows(unflatten(x, x_format), sizes, dout.dtype) if x_format else x[0]
        gradients.append(weight_gradient(steps, dout, values, sizes, w[0]))
    if needs[2]:
        gradients.append(steps.bias_gradient(dout, sizes))
    return gradients


def spread(gradients: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """The gradients in their inputs' places. Autograd casts each to its input's dtype."""
    found = iter(gradients)
    return [next(found) if needed else None for needed in needs]


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        source, _, bias, x, w, sizes, ctx.backend = inputs
        (x, ctx.x_format), (w, ctx.w_format) = x.flatten(), w.flatten()
        ctx.save_for_backward(sizes, *x, *w)
        ctx.x_count = len(x)
        return _forward(sizes, x, ctx.x_format, w, ctx.w_format, bias, source.dtype, ctx.backend)

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        sizes, *saved = ctx.saved_tensors
        x, w, needs = saved[: ctx.x_count], saved[ctx.x_count :], ctx.needs_input_grad
        gradients = _backward(dout, sizes, x, ctx.x_format, w, ctx.w_format, needs[:3], ctx.backend)
        return tuple(spread(gradients, needs))
