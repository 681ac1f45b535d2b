"""The convolution's registered ops, and its autograd."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.autograd import (
    Needs,
    Tensors,
    differentiable,
    empty_gradients,
    needed,
)
from mixkern._core.backends import use_kernels
from mixkern._core.ops import define_op
from mixkern._core.pools import through_pool
from mixkern._core.sequences import any_tokens, state_count
from mixkern.ops.conv import portable, reference
from mixkern.ops.conv.inputs import Convolution

MAX_WIDTH = 8  # the kernels unroll a filter, and a wider one takes long to compile
MAX_HELD = 16  # the step's kernel keeps a whole state in registers


def _on_kernels(call: Convolution, backend: str) -> bool:
    any_work = any_tokens(call.x, call.cu_seqlens)
    return use_kernels("causal_conv1d", backend, call.x, {"W": call.weight.shape[1]}) and any_work


def exact(call: Convolution, *_: bool) -> tuple[Tensor, Tensor]:
    """The reference, in the usual dtypes."""
    any_tokens(call.x, call.cu_seqlens)
    y, final = reference.causal_conv1d(*call)
    return y.to(call.x.dtype).contiguous(), final.to(call.x.dtype).contiguous()


def _empty_results(call: Convolution, backend: str, keep_final: bool) -> tuple[Tensor, Tensor]:
    x, (C, W) = call.x, call.weight.shape
    count = state_count(x, call.cu_seqlens) if keep_final else 0
    return x.new_empty(x.shape), x.new_empty(count, W - 1, C)


@define_op(
    "causal_conv1d",
    fake=_empty_results,
    serves=["causal_conv1d"],
    limits={"W": MAX_WIDTH},
)
def _forward(call: Convolution, backend: str, keep_final: bool) -> tuple[Tensor, Tensor]:
    if not _on_kernels(call, backend):
        return portable.forward(call, keep_final)
    from mixkern.ops.conv.kernels import forward

    return forward.forward(call, keep_final)


@define_op("causal_conv1d_backward", fake=empty_gradients)
def _backward(
    call: Convolution, backend: str, needs: Needs, dy: Tensor, dfinal: Tensor | None = None
) -> list[Tensor]:
    if not _on_kernels(call, backend):
        return needed(portable.backward(call, dy, dfinal), call.inputs, needs)
    from mixkern.ops.conv.kernels import backward

    return needed(backward.backward(call, dy, dfinal), call.inputs, needs)


@differentiable(_backward)
def convolve(call: Convolution, backend: str, keep_final: bool) -> tuple[Any, Tensors]:
    results = _forward(call, backend, keep_final)
    return (results if keep_final else results[0]), ()


@define_op(
    "causal_conv1d_pooled",
    fake=lambda call, *_: _empty_results(call, "", True),
    mutates=["call.initial"],
)
def pooled(call: Convolution, backend: str, indices: Tensor) -> tuple[Tensor, Tensor]:
    if not _on_kernels(call, backend):
        return through_pool(exact if backend == "reference" else portable.forward, call, indices)
    from mixkern._device import pools
    from mixkern.ops.conv.kernels import forward

    return pools.through_pool(forward.forward, call, indices)


@define_op(
    "causal_conv1d_step",
    fake=lambda call, *_: call.x.new_empty(call.x.shape),
    mutates=["call.initial"],
    serves=["causal_conv1d_step"],
    limits={"W": MAX_WIDTH, "the state's length": MAX_HELD},
)
def step(call: Convolution, backend: str, indices: Tensor | None) -> Tensor:
    """`call` has no T axis, and its initial states are updated."""
    assert call.initial is not None
    sizes = {"W": call.weight.shape[1], "the state's length": call.initial.shape[1]}
    if use_kernels("causal_conv1d_step", backend, call.x, sizes) and call.x.numel() > 0:
        from mixkern.ops.conv.kernels import forward

        return forward.step(call, indices)
    if backend != "reference":
        return through_pool(portable.step, call, indices)[0]

    def advance(call: Convolution, _: bool) -> tuple[Tensor, Tensor]:
        assert call.initial is not None
        state, x, W = call.initial, call.x[:, None], call.weight.shape[1]
        y, _final = exact(call._replace(x=x, initial=state[:, state.shape[1] - (W - 1) :]))
        return y[:, 0].clone(), torch.cat([state, x.to(state.dtype)], dim=1)[:, 1:]

    return through_pool(advance, call, indices)[0]
