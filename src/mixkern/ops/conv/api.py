"""The causal depthwise convolution and its one-token step."""

from typing import Any, Literal

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend, use_kernels
from mixkern._core.checks import FLOATS, Arguments, check_choice, check_flag
from mixkern._core.ops import (
    distinct,
    empty_gradients,
    first_order,
    needs_grad,
    present,
    register_call,
    restored,
)
from mixkern._core.pools import Forward, check_states, through_pool
from mixkern._core.sequences import any_tokens, check_packing, state_count
from mixkern.ops.conv import portable, reference
from mixkern.ops.conv.inputs import Convolution

MAX_WIDTH = 8  # the kernels unroll a filter, and a wider one takes long to compile


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu"] | None = None,
    initial_states: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    state_indices: Tensor | None = None,
    return_final_states: bool = False,
    backend: Backend = "auto",
) -> Any:
    """A depthwise convolution over the current token and the W − 1 before it.

    Args:
        x: (b, T, C), channels last.
        weight: (C, W). Its last tap meets the current token.
        bias: (C,).
        initial_states: (sequences, W − 1, C), the inputs before the first; zeros by default.
        cu_seqlens, seq_idx, state_indices: as in `ssd`.

    Returns:
        y like x; with `return_final_states`, also the last W − 1 inputs, in x's dtype.
    """
    check_flag("return_final_states", return_final_states)
    args = Arguments()
    x = check_tensors(args, "b T C", x, weight, bias, activation, backend)
    check_packing(args, cu_seqlens, seq_idx)
    pooled = state_indices is not None
    check_states(args, "initial_states", initial_states, "W-1 C", state_indices, pooled)
    call = Convolution(x, weight, bias, initial_states, cu_seqlens, seq_idx, activation == "silu")
    if pooled:
        with torch.no_grad():
            y, final = _pooled(*call, state_indices, backend)
    elif backend == "reference":
        y, final = _reference(call)
    elif needs_grad(x, weight, bias, initial_states):
        return _Convolution.apply(*distinct(*call), return_final_states, backend)
    else:
        y, final = _forward(*call, return_final_states, backend)
    return (y, final) if return_final_states else y


def causal_conv1d_step(
    state: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu"] | None = None,
    state_indices: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """One token of `causal_conv1d`, without gradients. Updates `state` in place and returns y.

    Args:
        state: (b, W − 1, C), or with `state_indices` a pool of any number of rows.
        x: (b, C).
        state_indices: (b,) distinct rows of the pool. One outside it gives zeros and no write.
    """
    return step_holding("W-1", state, x, weight, bias, activation, state_indices, backend)


def step_holding(
    tokens: str,
    state: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    state_indices: Tensor | None,
    backend: str,
) -> Tensor:
    """`causal_conv1d_step` on a state whose second axis, `tokens`, may be longer than W − 1."""
    args = Arguments()
    x = check_tensors(args, "b C", x, weight, bias, activation, backend)
    args.sizes["sequences"] = args.sizes["b"]
    check_states(args, "state", state, f"{tokens} C", state_indices, in_place=True)
    with torch.no_grad():
        return _step(
            x, weight, bias, state, None, None, activation == "silu", state_indices, backend
        )


def check_tensors(
    args: Arguments,
    axes: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    backend: str,
) -> Tensor:
    check_backend(backend)
    check_choice("activation", activation, (None, "silu"))
    x = args.main("x", x, axes)
    args.tensor("weight", weight, "C W", FLOATS)
    args.small("bias", bias, "C")
    if args.sizes["W"] == 0:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; it needs at least one tap")
    args.sizes["W-1"] = args.sizes["W"] - 1
    return x


def _on_kernels(call: Convolution, backend: str) -> bool:
    W = call.weight.shape[1]
    limit = f"W is {W}; the kernels take at most {MAX_WIDTH}" if W > MAX_WIDTH else None
    any_work = any_tokens(call.x, call.cu_seqlens)
    return use_kernels("causal_conv1d", backend, call.x, limit) and any_work


def _reference(call: Convolution) -> tuple[Tensor, Tensor]:
    any_tokens(call.x, call.cu_seqlens)
    y, final = reference.causal_conv1d(*call)
    return y.to(call.x.dtype).contiguous(), final.to(call.x.dtype).contiguous()


def _empty_results(call: Convolution, keep_final: bool) -> tuple[Tensor, Tensor]:
    x, (C, W) = call.x, call.weight.shape
    count = state_count(x, call.cu_seqlens) if keep_final else 0
    return x.new_empty(x.shape), x.new_empty(count, W - 1, C)


@register_call("causal_conv1d", fake=lambda call, keep_final, _: _empty_results(call, keep_final))
def _forward(call: Convolution, keep_final: bool, backend: str) -> tuple[Tensor, Tensor]:
    if not _on_kernels(call, backend):
        return portable.forward(call, keep_final)
    from mixkern.ops.conv.kernels import forward as conv

    return conv.forward(call, keep_final)


@register_call("causal_conv1d_backward", fake=lambda call, *_: empty_gradients(call))
def _backward(call: Convolution, dy: Tensor, dfinal: Tensor | None, backend: str) -> list[Tensor]:
    if not _on_kernels(call, backend):
        return present(portable.backward(call, dy, dfinal), call)
    from mixkern.ops.conv.kernels import backward as conv_backward

    return present(conv_backward.backward(call, dy, dfinal), call)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.save_for_backward(*args[:6])
        ctx.silu, ctx.backend = args[6], args[-1]
        results = _forward(*args)
        return results if args[-2] else results[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor | None = None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        found = _backward(*tensors, ctx.silu, dy, dfinal, ctx.backend)
        return *restored(found, tensors[:4]), *[None] * 5


@register_call(
    "causal_conv1d_pooled", fake=lambda call, *_: _empty_results(call, True), mutates=("initial",)
)
def _pooled(call: Convolution, indices: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    if not _on_kernels(call, backend):
        return through_pool(_without_kernels(backend), call, indices)
    from mixkern._device import pools
    from mixkern.ops.conv.kernels import forward as conv

    return pools.through_pool(conv.forward, call, indices)


@register_call(
    "causal_conv1d_step", fake=lambda call, *_: call.x.new_empty(call.x.shape), mutates=("initial",)
)
def _step(call: Convolution, indices: Tensor | None, backend: str) -> Tensor:
    if not _on_kernels(call, backend):

        def advance(call: Convolution, _: bool) -> tuple[Tensor, Tensor]:
            assert call.initial is not None
            state, x, W = call.initial, call.x[:, None], call.weight.shape[1]
            reached = call._replace(x=x, initial=state[:, state.shape[1] - (W - 1) :])
            y = _without_kernels(backend)(reached, False)[0]
            return y[:, 0].clone(), torch.cat([state, x.to(state.dtype)], dim=1)[:, 1:]

        return through_pool(advance, call, indices)[0]
    from mixkern.ops.conv.kernels import forward as conv

    return conv.step(call, indices)


def _without_kernels(backend: str) -> Forward[Convolution]:
    return (lambda call, _: _reference(call)) if backend == "reference" else portable.forward
