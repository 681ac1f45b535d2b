"""The gated delta rule and its one-token step."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import FLOATS, Arguments, check_flag, check_float
from mixkern._core.pools import check_states
from mixkern._core.sequences import check_packing
from mixkern.ops.delta_rule import op
from mixkern.ops.delta_rule.inputs import Rule


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_states: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    state_indices: Tensor | None = None,
    return_final_states: bool = False,
    backend: Backend = "auto",
) -> Any:
    """The gated delta rule. For each value head, token after token:

        q, k ← x / sqrt(Σx² + 1e-6)        only if normalize_qk
        S ← exp(g)·S
        S ← S + k ⊗ beta·(v − Sᵀk)
        o = scale·Sᵀq

    Args:
        q, k: (b, T, Hk, K). Value head h reads key head h // (Hv / Hk).
        v: (b, T, Hv, V).
        g: the log of the decay, from -inf to 0. (b, T, Hv) is Gated DeltaNet, and (b, T, Hv, K)
            is Kimi delta attention.
        beta: (b, T, Hv), from 0 to 2.
        scale: 1 / sqrt(K) by default.
        initial_states: (sequences, Hv, K, V); zeros by default.
        cu_seqlens: offsets that cut the one row into sequences, each with its own states.
            Tokens past the last offset are padding, and give zeros.
        seq_idx: (b, T). The state restarts from zero wherever the value changes.
        state_indices: (sequences,) distinct rows of `initial_states`, which is then a pool that
            is updated in place. The call has no gradients. A sequence whose index lies outside
            the pool is padding.

    Returns:
        o like v; with `return_final_states`, also the states, float32 (sequences, Hv, K, V).
    """
    check_flag("return_final_states", return_final_states)
    args = Arguments()
    q, k, v = _check_tensors(args, "b T", q, k, v, g, beta)
    check_packing(args, cu_seqlens, seq_idx, "q")
    pooled = state_indices is not None
    check_states(args, "initial_states", initial_states, "Hv K V", state_indices, pooled)
    options = _check_options(q, scale, normalize_qk, backend)
    call = Rule(q, k, v, g, beta, initial_states, cu_seqlens, seq_idx, *options)
    if state_indices is not None:
        with torch.no_grad():
            o, final = op.pooled(call, backend, state_indices)
    elif backend == "reference":
        o, final = op.exact(call)
    else:
        return op.rule(call.inputs, call, backend, return_final_states)
    return (o, final) if return_final_states else o


def delta_rule_step(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    state_indices: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """One token of `delta_rule`, without gradients. Updates `state` in place and returns o like v.

    Args:
        state: (b, Hv, K, V), or with `state_indices` a pool of any number of rows.
        q, k: (b, Hk, K).
        v: (b, Hv, V).
        g: (b, Hv) or (b, Hv, K).
        beta: (b, Hv).
        state_indices: (b,) distinct rows of the pool. One outside it gives zeros and no write.
    """
    args = Arguments()
    q, k, v = _check_tensors(args, "b", q, k, v, g, beta)
    args.sizes["sequences"] = args.sizes["b"]
    check_states(args, "state", state, "Hv K V", state_indices, in_place=True)
    options = _check_options(q, scale, normalize_qk, backend)
    call = Rule(q, k, v, g, beta, state, None, None, *options)
    with torch.no_grad():
        return op.step(call, backend, state_indices)


def _check_tensors(
    args: Arguments, tokens: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the main inputs, as autocast casts them."""
    q, k = args.main("q", q, f"{tokens} Hk K"), args.main("k", k, f"{tokens} Hk K")
    v = args.main("v", v, f"{tokens} Hv V")
    by_channel = isinstance(g, Tensor) and g.ndim >= v.ndim
    args.tensor("g", g, f"{tokens} Hv K" if by_channel else f"{tokens} Hv", FLOATS)
    args.tensor("beta", beta, f"{tokens} Hv", FLOATS)
    Hk, Hv = args.sizes["Hk"], args.sizes["Hv"]
    if Hk == 0 or Hv % Hk:
        raise ValueError(f"q has {Hk} heads; it needs a number that divides v's {Hv} heads")
    return q, k, v


def _check_options(
    q: Tensor, scale: float | None, normalize: bool, backend: str
) -> tuple[float, bool]:
    check_backend(backend)
    check_flag("normalize_qk", normalize)
    return max(q.shape[-1], 1) ** -0.5 if scale is None else check_float("scale", scale), normalize
