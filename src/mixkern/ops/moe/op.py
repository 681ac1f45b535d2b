"""The registered ops of the grouped product and the expert layer, and their autograd."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mixkern._core.autograd import (
    Needs,
    Tensors,
    differentiable,
)
from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.ops import define_op
from mixkern.ops.moe import layer, portable, portable_step
from mixkern.ops.moe.inputs import Experts, Product, Routes
from mixkern.ops.moe.layer import empty_weight_gradient, weight_gradient

MAX_GROUPS = 4096  # a program finds its group by summing all the sizes


def _steps(operation: str, backend: str, like: Tensor, groups: int) -> ModuleType:
    """The torch backend or the kernels: two modules with the same functions."""
    if use_kernels(operation, backend, like, {"E": groups}):
        from mixkern.ops.moe import kernels

        return kernels
    return portable


def _empty_product(call: Product, backend: str, bias: Any, dtype: torch.dtype) -> Tensor:
    return call.sizes.new_empty(call.x.data.shape[0], call.w.data.shape[1], dtype=dtype)


@define_op(
    "grouped_matmul", fake=_empty_product, serves=["grouped_matmul"], limits={"E": MAX_GROUPS}
)
def _product(call: Product, backend: str, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    sizes, x, w = call
    like = sizes.new_empty(0, dtype=dtype) if x.quantized else x.data
    return _steps("grouped_matmul", backend, like, len(sizes)).matmul(x, w, sizes, bias, dtype)


def _empty_product_gradients(call: Product, _: str, needs: Needs, dout: Tensor) -> list[Tensor]:
    gradients = (
        dout.new_empty(dout.shape[0], call.w.columns),
        empty_weight_gradient(call.w.data),
        dout.new_empty(call.w.data.shape[:2], dtype=wide(dout.dtype)),
    )
    return [gradient for gradient, wanted in zip(gradients, needs, strict=True) if wanted]


@define_op("grouped_matmul_backward", fake=_empty_product_gradients)
def _product_backward(call: Product, backend: str, needs: Needs, dout: Tensor) -> list[Tensor]:
    (sizes, x, w), (needs_x, needs_w, needs_bias) = call, needs
    steps = _steps("grouped_matmul", backend, dout, len(sizes))
    dout, gradients = dout.contiguous(), []
    if needs_x:
        gradients.append(steps.input_gradient(dout, w, sizes))
    if needs_w:
        values = steps.decode_rows(x, sizes, dout.dtype) if x.quantized else x.data
        gradients.append(weight_gradient(steps, dout, values, sizes, w.data))
    if needs_bias:  # autograd casts it to the bias's dtype
        gradients.append(steps.bias_gradient(dout, sizes))
    return gradients


@differentiable(_product_backward)
def multiply(
    saved: Product, backend: str, call: Product, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensors]:
    """`saved` is what the backward pass gets of the call."""
    return _product(call, backend, bias, dtype), ()


def _empty_results(call: Experts, _: str, ids: Tensor, b_up: Any, keep: bool) -> list[Tensor]:
    hidden, up, rows = call.hidden, call.up.data, ids.numel()
    out = hidden.new_empty(hidden.shape)
    if not keep:
        return [out]
    shapes = up.shape[0], rows, rows, ids.shape
    routes = [hidden.new_empty(shape, dtype=torch.int32) for shape in shapes]
    return [out, hidden.new_empty(rows, up.shape[1]), *routes]


@define_op("moe_experts", fake=_empty_results, serves=["moe_experts"], limits={"E": MAX_GROUPS})
def _experts(
    call: Experts, backend: str, expert_ids: Tensor, b_up: Tensor | None, keep: bool
) -> list[Tensor]:
    steps = _steps("moe_experts", backend, call.hidden, call.up.data.shape[0])
    if not keep and call.up.quantized and steps is not portable:
        out = steps.for_few_tokens(call, expert_ids, b_up)
        if out is not None:
            return [out]
    if not keep and steps is portable and portable_step.takes(call):
        return [portable_step.forward(call, expert_ids, b_up)]
    return list(layer.forward(call, backend, steps, expert_ids, b_up, keep))


def _empty_gradients(call: Experts, backend: str, needs: Needs, *_: Any) -> list[Tensor]:
    hidden, weights = call.hidden, (call.up.data, call.down.data)
    gradients = (
        hidden.new_empty(hidden.shape),
        hidden.new_empty(call.expert_weights.shape, dtype=wide(hidden.dtype)),
        *(empty_weight_gradient(w) for w in weights),
        *(hidden.new_empty(w.shape[:2], dtype=wide(hidden.dtype)) for w in weights),
    )
    return [gradient for gradient, wanted in zip(gradients, needs, strict=True) if wanted]


@define_op("moe_experts_backward", fake=_empty_gradients)
def _experts_backward(
    call: Experts,
    backend: str,
    needs: Needs,
    kept: Tensor,
    sizes: Tensor,
    tokens: Tensor,
    slots: Tensor,
    rows: Tensor,
    dout: Tensor,
) -> list[Tensor]:
    steps = _steps("moe_experts", backend, call.hidden, len(sizes))
    routes = Routes(sizes, tokens, slots, rows)
    return layer.backward(call, backend, steps, needs, kept, routes, dout)


@differentiable(_experts_backward)
def run_experts(
    call: Experts, backend: str, expert_ids: Tensor, b_up: Tensor | None, keep: bool
) -> tuple[Tensor, Tensors]:
    out, *kept = _experts(call, backend, expert_ids, b_up, keep)
    return out, kept
