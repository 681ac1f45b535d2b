"""The expert layer: its steps in order, as two registered ops, and its autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixkern._core.checks import wide
from mixkern._core.registry import needs_grad, register
from mixkern.ops.moe.dispatch import empty_weight_gradient, spread, steps_for, weight_gradient
from mixkern.ops.moe.operand import Activation, Operand, unflatten


def moe_experts(
    hidden: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_up: Operand,
    w_down: Operand,
    b_up: Tensor | None,
    b_down: Tensor | None,
    activation: Activation,
    backend: str,
) -> Tensor:
    leaves = hidden, expert_weights, w_up.data, w_down.data, b_up, b_down
    if needs_grad(*leaves):
        return _Experts.apply(*leaves, expert_ids, w_up, w_down, activation, backend)
    weights = *w_up.flatten(), *w_down.flatten(), b_up, b_down
    return _forward(hidden, expert_ids, expert_weights, *weights, *activation, False, backend)[0]


def _empty_results(hidden: Tensor, expert_ids: Tensor, *rest: Any) -> list[Tensor]:
    up, keep, rows = rest[1][0], rest[-2], expert_ids.numel()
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
    keep: bool,
    backend: str,
) -> list[Tensor]:
    """The result, and with `keep` what the backward pass needs."""
    up, down, dtype = unflatten(w_up, up_format), unflatten(w_down, down_format), hidden.dtype
    steps = steps_for("moe_experts", backend, hidden, len(up.data))
    routes = steps.route(expert_ids, len(up.data))
    inner, kept = steps.activated_matmul(
        Operand(hidden), routes.tokens, up, routes.sizes, b_up, dtype, Activation(name, limit), keep
    )
    y = steps.matmul(Operand(inner), down, routes.sizes, b_down, dtype)
    del inner
    out = steps.combine(y, routes.rows, expert_weights)
    return [out, kept, *routes] if keep else [out]


def _empty_gradients(dout: Tensor, saved: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    (up, *_), _, (down, *_), *_, needs, _ = rest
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
    needs: Sequence[bool],
    backend: str,
) -> list[Tensor]:
    """Those of the six gradients that `needs` asks for."""
    hidden, expert_weights, kept, sizes, tokens, slots, rows = saved
    up, down = unflatten(w_up, up_format), unflatten(w_down, down_format)
    steps = steps_for("moe_experts", backend, hidden, len(sizes))
    dhidden = dweights = dw_up = dw_down = db_up = db_down = None

    # A row's weight is applied after the down projection's gradient, so that the weight's own
    # gradient is a product with the activation, and the projection's result need not be kept.
    weights = expert_weights.flatten()[slots].to(wide(hidden.dtype))
    dy = dout.contiguous().index_select(0, tokens)
    inner = steps.input_gradient(dy, down, sizes)
    dkept, by_row = steps.activation_gradient(
        inner, kept, weights, dy, b_down, sizes, Activation(name, limit)
    )
    if needs[1]:
        dweights = torch.where(rows < 0, 0, by_row[rows])
    if needs[3]:
        dw_down = weight_gradient(steps, dy, inner, sizes, down.data)
    if needs[5]:
        db_down = steps.bias_gradient(dy, sizes, weights)
    del dy, inner

    if needs[0]:
        dhidden = steps.combine(steps.input_gradient(dkept, up, sizes), rows, None)
    if needs[2]:
        dw_up = weight_gradient(steps, dkept, hidden.index_select(0, tokens), sizes, up.data)
    if needs[4]:
        db_up = steps.bias_gradient(dkept, sizes)
    return [x for x in (dhidden, dweights, dw_up, dw_down, db_up, db_down) if x is not None]


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        hidden, weights, _, _, b_up, b_down, ids, w_up, w_down, ctx.activation, ctx.backend = inputs
        (up, ctx.up_format), (down, ctx.down_format) = w_up.flatten(), w_down.flatten()
        experts, (name, limit) = (up, ctx.up_format, down, ctx.down_format), ctx.activation
        out, *kept = _forward(
            hidden, ids, weights, *experts, b_up, b_down, name, limit, True, ctx.backend
        )
        ctx.save_for_backward(b_down, hidden, weights, *kept, *up, *down)
        ctx.counts = len(up), len(down)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        b_down, *saved = ctx.saved_tensors
        first, second = -sum(ctx.counts), -ctx.counts[1]
        experts = saved[first:second], ctx.up_format, saved[second:], ctx.down_format, b_down
        needs, (name, limit) = ctx.needs_input_grad, ctx.activation
        gradients = _backward(dout, saved[:first], *experts, name, limit, needs[:6], ctx.backend)
        return tuple(spread(gradients, needs))
