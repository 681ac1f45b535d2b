"""The causal depthwise convolution and its one-token step."""

from typing import Any, Literal

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import FLOATS, Arguments, check_choice, check_flag
from mixkern._core.pools import check_states
from mixkern._core.replay import replayed
from mixkern._core.sequences import check_packing
from mixkern.ops.conv import op
from mixkern.ops.conv.inputs import Convolution


@replayed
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
    x = _check_tensors(args, "b T C", x, weight, bias, activation, backend)
    check_packing(args, cu_seqlens, seq_idx)
    pooled = state_indices is not None
    check_states(args, "initial_states", initial_states, "W-1 C", state_indices, pooled)
    call = Convolution(x, weight, bias, initial_states, cu_seqlens, seq_idx, activation == "silu")
    if state_indices is not None:
        with torch.no_grad():
            y, final = op.pooled(call, backend, state_indices)
    elif backend == "reference":
        y, final = op.exact(call)
    else:
        return op.convolve(call.inputs, call, backend, return_final_states)
    return (y, final) if return_final_states else y


@replayed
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
        state: (b, W − 1, C), or with `state_indices` a pool of any number of rows. It may hold
            more than W − 1 tokens: all of them move up, and the last W − 1 are read.
        x: (b, C).
        state_indices: (b,) distinct rows of the pool. One outside it gives zeros and no write.
    """
    args = Arguments()
    x = _check_tensors(args, "b C", x, weight, bias, activation, backend)
    args.sizes["sequences"] = args.sizes["b"]
    longer = isinstance(state, Tensor) and state.ndim == 3 and state.shape[1] > args.sizes["W-1"]
    check_states(args, "state", state, "held C" if longer else "W-1 C", state_indices, True)
    call = Convolution(x, weight, bias, state, None, None, activation == "silu")
    with torch.no_grad():
        return op.step(call, backend, state_indices)


def _check_tensors(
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
