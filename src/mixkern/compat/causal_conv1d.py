"""The functions of causal-conv1d, with their signatures and channels-first layouts."""

from typing import Any, Literal

import torch
from torch import Tensor

from mixkern._core.backends import LIMITS
from mixkern._core.checks import check_choice
from mixkern._core.ops import full_precision
from mixkern.ops.conv import causal_conv1d, causal_conv1d_step

MAX_HELD = LIMITS["causal_conv1d_step"]["the state's length"]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """x is (batch, dim, seqlen), states (batch, dim, width − 1). A negative seq_idx gives zeros."""
    with full_precision(x):  # causal-conv1d keeps x's dtype under autocast
        y, final = causal_conv1d(
            x.mT,
            weight,
            bias,
            activation=_activation(activation),
            initial_states=None if initial_states is None else initial_states.mT,
            seq_idx=seq_idx,
            return_final_states=True,
        )
    if seq_idx is not None:
        y = y.masked_fill(seq_idx[..., None] < 0, 0)
    if not return_final_states:
        return y.mT
    return y.mT, final.mT if final_states_out is None else final_states_out.copy_(final.mT)


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """x is (batch, dim) or (batch, dim, seqlen), and conv_state (batch, dim, ≥ width − 1).

    With `cache_seqlens`, conv_state is a circular buffer that is written from that place on.
    """
    silu, held, needed = _activation(activation), conv_state.shape[-1], weight.shape[-1] - 1
    if held < needed:
        raise ValueError(f"conv_state holds {held} tokens; it needs at least {needed}")
    if x.ndim == 2 and cache_seqlens is None and held <= MAX_HELD:
        with full_precision(x):
            return causal_conv1d_step(
                conv_state.mT, x, weight, bias, activation=silu, state_indices=conv_state_indices
            )

    tokens = x if x.ndim == 3 else x[..., None]
    used: Any = slice(None)
    rows = used
    if conv_state_indices is not None:
        used = (conv_state_indices >= 0) & (conv_state_indices < len(conv_state))
        rows = conv_state_indices[used]
    state, fresh = conv_state[rows], tokens[used]
    if cache_seqlens is not None:
        state = _rotated(state, cache_seqlens[used])
    y = torch.zeros_like(tokens)
    before = state[..., held - needed :]
    y[used] = causal_conv1d_fn(fresh, weight, bias, initial_states=before, activation=silu)
    state = torch.cat([state, fresh.to(state.dtype)], dim=-1)[..., tokens.shape[-1] :]
    if cache_seqlens is not None:
        state = _rotated(state, -(cache_seqlens[used] + tokens.shape[-1]))
    conv_state[rows] = state
    return y.view(x.shape)


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """Each sequence's last tokens, from x (tokens, dim): (sequences, dim, state_len)."""
    tokens = cu_seqlens[1:, None] + torch.arange(-state_len, 0, device=x.device)
    before_start = tokens < cu_seqlens[:-1, None]
    if len(x) == 0:
        return x.new_zeros(*tokens.shape, x.shape[1]).mT
    return x[tokens.clamp(0, len(x) - 1)].masked_fill(before_start[..., None], 0).mT


def _activation(name: str | None) -> Literal["silu"] | None:
    check_choice("activation", name, (None, "silu", "swish"))
    return None if name is None else "silu"


def _rotated(state: Tensor, first: Tensor) -> Tensor:
    """Each row's circular buffer, read from its place `first`."""
    places = first[:, None, None] + torch.arange(state.shape[-1], device=state.device)
    return state.gather(-1, (places % state.shape[-1]).expand_as(state))
