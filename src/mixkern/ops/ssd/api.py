"""The Mamba-2 scan and its one-token step."""

import math
from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import FLOATS, Arguments, check_flag, check_float
from mixkern._core.pools import check_states
from mixkern._core.replay import replayed
from mixkern._core.sequences import check_packing
from mixkern.ops.ssd import op
from mixkern.ops.ssd.inputs import Scan


@replayed
def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_states: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    state_indices: Tensor | None = None,
    return_final_states: bool = False,
    backend: Backend = "auto",
) -> Any:
    """The Mamba-2 scan. For each head, token after token:

        δ = clamp(softplus(dt + dt_bias), *dt_limit)        softplus only if dt_softplus
        S ← exp(δ·A)·S + δ·x ⊗ B
        y = (S·C + D·x) · silu(z)

    Args:
        x, z: (b, T, H, P).
        dt: (b, T, H).
        A, dt_bias: (H,).
        B, C: (b, T, G, N). Head h reads group h // (H / G).
        D: (H,) or (H, P).
        initial_states: (sequences, H, P, N); zeros by default.
        cu_seqlens: offsets that cut the one row into sequences, each with its own states.
            Tokens past the last offset are padding, and give zeros.
        seq_idx: (b, T). The state restarts from zero wherever the value changes.
        state_indices: (sequences,) distinct rows of `initial_states`, which is then a pool that
            is updated in place. The call has no gradients. A sequence whose index lies outside
            the pool is padding.

    Returns:
        y like x; with `return_final_states`, also the states, float32 (sequences, H, P, N).
    """
    check_flag("return_final_states", return_final_states)
    args = Arguments()
    x, B, C, z = _check_tensors(args, "b T", x, dt, A, B, C, D, z, dt_bias)
    check_packing(args, cu_seqlens, seq_idx)
    pooled = state_indices is not None
    check_states(args, "initial_states", initial_states, "H P N", state_indices, pooled)
    options = _check_options(dt_softplus, dt_limit, backend)
    call = Scan(x, dt, A, B, C, D, z, dt_bias, initial_states, cu_seqlens, seq_idx, *options)
    if state_indices is not None:
        with torch.no_grad():
            y, final = op.pooled(call, backend, state_indices)
    elif backend == "reference":
        y, final = op.exact(call)
    else:
        return op.scan(call.inputs, call, backend, return_final_states)
    return (y, final) if return_final_states else y


@replayed
def ssd_step(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    state_indices: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """One token of `ssd`, without gradients. Updates `state` in place and returns y like x.

    Args:
        state: (b, H, P, N), or with `state_indices` a pool of any number of rows.
        x, z: (b, H, P).
        dt: (b, H).
        B, C: (b, G, N).
        state_indices: (b,) distinct rows of the pool. One outside it gives zeros and no write.
    """
    args = Arguments()
    x, B, C, z = _check_tensors(args, "b", x, dt, A, B, C, D, z, dt_bias)
    args.sizes["sequences"] = args.sizes["b"]
    check_states(args, "state", state, "H P N", state_indices, in_place=True)
    options = _check_options(dt_softplus, dt_limit, backend)
    call = Scan(x, dt, A, B, C, D, z, dt_bias, state, None, None, *options)
    with torch.no_grad():
        return op.step(call, backend, state_indices)


def _check_tensors(
    args: Arguments,
    tokens: str,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns the main inputs, as autocast casts them."""
    x = args.main("x", x, f"{tokens} H P")
    B, C = args.main("B", B, f"{tokens} G N"), args.main("C", C, f"{tokens} G N")
    z = None if z is None else args.main("z", z, f"{tokens} H P")
    args.tensor("dt", dt, f"{tokens} H", FLOATS)
    args.tensor("A", A, "H", FLOATS)
    args.small("D", D, "H P" if isinstance(D, Tensor) and D.ndim > 1 else "H")
    args.small("dt_bias", dt_bias, "H")
    H, G = args.sizes["H"], args.sizes["G"]
    if G == 0 or H % G:
        raise ValueError(f"B has {G} groups; it needs a number that divides x's {H} heads")
    return x, B, C, z


def _check_options(
    softplus: bool, limit: tuple[float, float], backend: str
) -> tuple[bool, float, float]:
    check_backend(backend)
    check_flag("dt_softplus", softplus)
    if not isinstance(limit, (tuple, list)):
        raise TypeError(f"dt_limit is {limit!r}; it needs to be a pair (low, high)")
    if len(limit) != 2:
        raise ValueError(f"dt_limit is {limit!r}; it needs to be a pair (low, high)")
    low = check_float("dt_limit's low end", limit[0], finite=False)
    return softplus, low, check_float("dt_limit's high end", limit[1], low, finite=False)
