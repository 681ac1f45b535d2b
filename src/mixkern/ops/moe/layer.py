"""The expert layer's two passes, as steps that the torch backend and the kernels both have."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from mixkern._core.autograd import Needs
from mixkern._core.checks import wide
from mixkern._device.plans import planned
from mixkern.ops.moe.inputs import Activation, Experts, Gather, Routes, gathered, operand_of
from mixkern.ops.quant import Float8BlockQuantizer, GroupedTensor
from mixkern.ops.quant.operands import Operand, format_of
from mixkern.ops.quant.recipe import SQUARES


def forward(
    call: Experts,
    backend: str,
    steps: ModuleType,
    expert_ids: Tensor,
    b_up: Tensor | None,
    keep: bool,
) -> tuple[Tensor, ...]:
    """The result, and with `keep` the up projection's and the routes."""
    hidden, expert_weights, up, down, b_down, activation, fp8, cached = call
    if cached:
        up, down = _cached_weights(cached, 0), _cached_weights(cached, 2)
    elif fp8:
        up, down = _fp8_weights(up.data, backend), _fp8_weights(down.data, backend)
    options = activation, backend if fp8 else None, keep, steps
    return _layer(hidden, expert_ids, expert_weights, up, down, b_up, b_down, *options)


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
    return Operand(gathered(data, tokens), gathered(scales, tokens), None, format_of(q.recipe))


def _fp8_weights(w: Tensor, backend: Any) -> Operand:
    """In blocks of 128 × 128, which hold the same values for w and for its transpose."""
    quantizer = Float8BlockQuantizer(backend=backend)
    return operand_of(GroupedTensor.create_and_quantize(w.unbind(), quantizer, w.device), w.shape)


def _cached_weights(cached: Sequence[Tensor], index: int) -> Operand:
    return Operand(cached[2 * index], cached[2 * index + 1], None, format_of(SQUARES))


def backward(
    call: Experts,
    backend: str,
    steps: ModuleType,
    needs: Needs,
    kept: Tensor,
    routes: Routes,
    dout: Tensor,
) -> list[Tensor]:
    """The needed gradients, of: hidden, expert_weights, w_up, w_down, b_up and b_down."""
    hidden, expert_weights, up, down, b_down, activation, fp8, cached = call
    sizes, tokens, slots, rows = routes
    needs_hidden, needs_weights, needs_up, needs_down, needs_b_up, needs_b_down = needs
    dhidden = dweights = dw_up = dw_down = db_up = db_down = None

    def input_gradient(x: Tensor, w: Operand, index: int) -> Tensor:
        if not fp8:
            return steps.input_gradient(x, w, sizes)
        w = _cached_weights(cached, index) if cached else _fp8_weights(w.data.mT, backend)
        return steps.matmul(_fp8_rows(x, backend), w, sizes, None, x.dtype)

    # A row's weight is applied after the down projection's gradient, so that the weight's own
    # gradient is a product with the activation, and the projection's result need not be kept.
    weights = expert_weights.flatten()[slots].to(wide(hidden.dtype))
    dout = dout.contiguous()
    if fp8 or b_down is not None:
        dy = dout.index_select(0, tokens)
        inner = input_gradient(dy, down, 3)
    else:  # only a bias's gradients read the gathered rows
        dy, inner = dout, steps.input_gradient(dout, down, sizes, tokens)
    dkept, by_row = steps.activation_gradient(inner, kept, weights, dy, b_down, sizes, activation)
    if needs_weights:
        dweights = torch.where(rows < 0, 0, by_row[rows])
    if needs_b_down:
        db_down = steps.bias_gradient(dy, sizes, weights)
    # For the lowest peak, `dy` goes now, and `dkept` before the second weight's gradient comes.
    del dy

    if needs_hidden:
        dhidden = steps.combine(input_gradient(dkept, up, 1), rows, None)
    if needs_up:
        dw_up = weight_gradient(steps, dkept, hidden, sizes, up.data, (None, tokens))
    if needs_b_up:
        db_up = steps.bias_gradient(dkept, sizes)
    del dkept

    if needs_down:
        dw_down = weight_gradient(steps, dout, inner, sizes, down.data, (tokens, None))
    return [x for x in (dhidden, dweights, dw_up, dw_down, db_up, db_down) if x is not None]


def _by_columns(w: Tensor) -> bool:
    """Whether w is a transposed view. Autograd would copy a gradient laid out in another way."""
    return w.stride(1) == 1 and w.stride(2) > 1


def weight_gradient(
    steps: ModuleType,
    dout: Tensor,
    x: Tensor,
    sizes: Tensor,
    w: Tensor,
    tokens: Gather = (None, None),
) -> Tensor:
    if _by_columns(w):
        return steps.weight_gradient(x, dout, sizes, tokens[::-1]).mT
    return steps.weight_gradient(dout, x, sizes, tokens)


def empty_weight_gradient(w: Tensor) -> Tensor:
    return w.new_empty(w.mT.shape).mT if _by_columns(w) else w.new_empty(w.shape)
