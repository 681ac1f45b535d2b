"""The expert layer: its steps in order, as two registered ops, and its autograd."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from mixkern._core.checks import wide
from mixkern._core.ops import distinct, first_order, needs_grad, register
from mixkern._device.plans import planned
from mixkern.ops.moe.inputs import Activation, Operand, operand_of, unflatten
from mixkern.ops.moe.op import empty_weight_gradient, spread, steps_for, weight_gradient
from mixkern.ops.quant import Float8BlockQuantizer, GroupedTensor


def moe_experts(
    hidden: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_up: Operand,
    w_down: Operand,
    b_up: Tensor | None,
    b_down: Tensor | None,
    activation: Activation,
    fp8: bool,
    backend: str,
) -> Tensor:
    leaves = hidden, expert_weights, w_up.data, w_down.data, b_up, b_down
    if needs_grad(*leaves):
        return _Experts.apply(
            *distinct(*leaves), expert_ids, w_up, w_down, (*activation, fp8, backend)
        )
    weights = *w_up.flatten(), *w_down.flatten(), b_up, b_down
    return _forward(hidden, expert_ids, expert_weights, *weights, *activation, fp8, backend, False)[
        0
    ]


def _empty_results(hidden: Tensor, expert_ids: Tensor, *rest: Any) -> list[Tensor]:
    up, keep, rows = rest[1][0], rest[-1], expert_ids.numel()
    out = hidden.new_empty(hidden.shape)
    if not keep:
        return [out]
    shapes = up.shape[0], rows, rows, expert_ids.shape
    routes = [hidden.new_empty(shape, dtype=torch.int32) for shape in shapes]
    return [out, hidden.new_empty(rows, up.shape[1]), *routes]


@register("moe_experts", fake=_empty_results)
def _forward(
    hidden: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_up: Sequence[Tensor],
    up_format: str,
    w_down: Sequence[Tensor],
    down_format: str,
    b_up: Tensor | None,
    b_down: Tensor | None,
    name: str,
    limit: float | None,
    fp8: bool,
    backend: str,
    keep: bool,
) -> list[Tensor]:
    """The result, and with `keep` what the backward pass needs."""
    up, down = unflatten(w_up, up_format), unflatten(w_down, down_format)
    steps = steps_for("moe_experts", backend, hidden, up.data.shape[0])
    if fp8:
        up, down = _fp8_weights(up.data, backend), _fp8_weights(down.data, backend)
    options = Activation(name, limit), backend if fp8 else None, keep, steps
    return list(_layer(hidden, expert_ids, expert_weights, up, down, b_up, b_down, *options))


@planned
def _layer(
    hidden: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Operand,
    down: Operand,
    b_up: Tensor | None,
    b_down: Tensor | None,
    activation: Activation,
    fp8_backend: str | None,
    keep: bool,
    steps: ModuleType,
) -> tuple[Tensor, ...]:
    routes, dtype = steps.route(expert_ids, len(up.data)), hidden.dtype
    x, tokens = Operand(hidden), routes.tokens
    if fp8_backend:
        x, tokens = _fp8_rows(hidden, fp8_backend, tokens), None
    inner, kept = steps.activated_matmul(x, tokens, up, routes.sizes, b_up, dtype, activation, keep)
    x = _fp8_rows(inner, fp8_backend) if fp8_backend else Operand(inner)
    y = steps.matmul(x, down, routes.sizes, b_down, dtype)
    del x, inner
    out = steps.combine(y, routes.rows, expert_weights)
    return (out, kept, *routes) if keep else (out,)


def _fp8_rows(x: Tensor, backend: Any, tokens: Tensor | None = None) -> Operand:
    """x, or x[tokens], in blocks of 1 × 128. A row's bits do not depend on its group."""
    q = Float8BlockQuantizer(block_scaling_dim=1, backend=backend)(x)
    data, scales = cast(tuple[Tensor, Tensor], (q.data, q.scale_inv))
    if tokens is not None:
        data, scales = data.index_select(0, tokens), scales.index_select(0, tokens)
    return Operand(data, scales, None, q.recipe)


def _fp8_weights(w: Tensor, backend: Any) -> Operand:
    """In blocks of 128 × 128, which hold the same values for w and for its transpose."""
    quantizer = Float8BlockQuantizer(backend=backend)
    return operand_of(GroupedTensor.create_and_quantize(w.unbind(), quantizer, w.device), w.shape)


def _empty_gradients(dout: Tensor, saved: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    (up, *_), _, (down, *_), *_, needs = rest
    gradients = (
        dout.new_empty(dout.shape),
        dout.new_empty(saved[1].shape, dtype=wide(dout.dtype)),
        *(empty_weight_gradient(w) for w in (up, down)),
        *(dout.new_empty(w.shape[:2], dtype=wide(dout.dtype)) for w in (up, down)),
    )
    return [gradient for gradient, needed in zip(gradients, needs, strict=True) if needed]


@register("moe_experts_backward", fake=_empty_gradients)
def _backward(
    dout: Tensor,
    saved: Sequence[Tensor],
    w_up: Sequence[Tensor],
    up_format: str,
    w_down: Sequence[Tensor],
    down_format: str,
    b_down: Tensor | None,
    name: str,
    limit: float | None,
    fp8: bool,
    backend: str,
    needs: Sequence[bool],
) -> list[Tensor]:
    """Those of the six gradients that `needs` asks for."""
    hidden, expert_weights, kept, sizes, tokens, slots, rows = saved
    up, down = unflatten(w_up, up_format), unflatten(w_down, down_format)
    steps = steps_for("moe_experts", backend, hidden, len(sizes))
    dhidden = dweights = dw_up = dw_down = db_up = db_down = None

    def input_gradient(x: Tensor, w: Operand) -> Tensor:
        if not fp8:
            return steps.input_gradient(x, w, sizes)
        operands = _fp8_rows(x, backend), _fp8_weights(w.data.mT, backend)
        return steps.matmul(*operands, sizes, None, x.dtype)

    # A row's weight is applied after the down projection's gradient, so that the weight's own
    # gradient is a product with the activation, and the projection's result need not be kept.
    weights = expert_weights.flatten()[slots].to(wide(hidden.dtype))
    dout = dout.contiguous()
    dy = dout.index_select(0, tokens)
    inner = input_gradient(dy, down)
    dkept, by_row = steps.activation_gradient(
        inner, kept, weights, dy, b_down, sizes, Activation(name, limit)
    )
    if needs[1]:
        dweights = torch.where(rows < 0, 0, by_row[rows])
    if needs[5]:
        db_down = steps.bias_gradient(dy, sizes, weights)
    # For the lowest peak, `dkept` goes before the second weight's gradient comes, and `dy` is
    # gathered again for that.
    del dy

    if needs[0]:
        dhidden = steps.combine(input_gradient(dkept, up), rows, None)
    if needs[2]:
        dw_up = weight_gradient(steps, dkept, hidden.index_select(0, tokens), sizes, up.data)
    if needs[4]:
        db_up = steps.bias_gradient(dkept, sizes)
    del dkept

    if needs[3]:
        dy = dout.index_select(0, tokens)
        dw_down = weight_gradient(steps, dy, inner, sizes, down.data)
    return [x for x in (dhidden, dweights, dw_up, dw_down, db_up, db_down) if x is not None]


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        hidden, weights, _, _, b_up, b_down, ids, w_up, w_down, ctx.options = inputs
        (up, ctx.up_format), (down, ctx.down_format) = w_up.flatten(), w_down.flatten()
        experts = up, ctx.up_format, down, ctx.down_format, b_up, b_down
        name, limit, fp8, backend = ctx.options
        out, *kept = _forward(hidden, ids, weights, *experts, name, limit, fp8, backend, True)
        ctx.save_for_backward(b_down, hidden, weights, *kept, *up, *down)
        ctx.counts = len(up), len(down)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        b_down, *saved = ctx.saved_tensors
        first, second, needs = -sum(ctx.counts), -ctx.counts[1], ctx.needs_input_grad
        experts = saved[first:second], ctx.up_format, saved[second:], ctx.down_format, b_down
        gradients = _backward(dout, saved[:first], *experts, *(*ctx.options, needs[:6]))
        return tuple(spread(gradients, needs))
