"""The context-parallel scan and convolution."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.backends import Backend
from mixkern._core.checks import FLOATS, Arguments, wide
from mixkern._versions.torch import untraced
from mixkern.distributed.ranks import Group
from mixkern.distributed.recurrence import Layer, Sequences, Tokens, agree, run
from mixkern.ops.conv import causal_conv1d as local_causal_conv1d
from mixkern.ops.ssd import ssd as local_ssd


@untraced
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
    group: Group = None,
) -> Any:
    """`mixkern.ssd` on shards of x, dt, B, C, z and `seq_idx`. y is sharded like x.

    `cu_seqlens` and all states describe the whole rows, and are alike on every rank.
    """
    shared = {"A": A, "D": D, "dt_bias": dt_bias}
    options = {"dt_softplus": dt_softplus, "dt_limit": dt_limit, "backend": backend}
    sequences = Sequences(initial_states, cu_seqlens, state_indices, return_final_states)
    split = {"x": x, "dt": dt, "B": B, "C": C, "z": z, "seq_idx": seq_idx}
    sharding = agree("ssd", group, split, shared | options | sequences.to_compare())
    args = Arguments()
    # These are cut into pieces. The local calls check the rest, alike on every rank.
    x = args.main("x", x, "b T H P")
    B, C = args.main("B", B, "b T G N"), args.main("C", C, "b T G N")
    z = None if z is None else args.main("z", z, "b T H P")
    args.tensor("dt", dt, "b T H", FLOATS)
    dtype = wide(x.dtype)

    def total_step(tokens: Tokens, rows: Tensor) -> Tensor:
        raw = tokens["dt"].where(rows[:, None, None], 0).to(dtype)
        raw = raw if dt_bias is None else raw + dt_bias.to(dtype)
        delta = (F.softplus(raw, threshold=50) if dt_softplus else raw).clamp(*dt_limit)
        return delta.sum(1) * rows[:, None]

    def decay(state: Tensor, step: Tensor, _: int) -> Tensor:
        rate = A.to(dtype).clamp(min=torch.finfo(dtype).min)  # a step of 0 times −inf is NaN
        return state * (step * rate).exp()[..., None, None]

    layer = Layer(local_ssd, shared | options, "H P N", None, total_step, decay)
    return run(layer, args, sharding, split | {"x": x, "B": B, "C": C, "z": z}, sequences)


@untraced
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
    group: Group = None,
) -> Any:
    """`mixkern.causal_conv1d` on shards of x and `seq_idx`, as in `ssd`."""
    shared = {"weight": weight, "bias": bias, "activation": activation, "backend": backend}
    sequences = Sequences(initial_states, cu_seqlens, state_indices, return_final_states)
    split = {"x": x, "seq_idx": seq_idx}
    sharding = agree("causal_conv1d", group, split, shared | sequences.to_compare())
    args = Arguments()
    x = args.main("x", x, "b T C")
    args.tensor("weight", weight, "C W", FLOATS)
    args.sizes["W-1"] = max(args.sizes["W"] - 1, 0)

    def nothing(_: Tokens, rows: Tensor) -> Tensor:
        return x.new_empty(len(rows), 0)

    def shift(state: Tensor, _: Tensor, length: int) -> Tensor:
        return F.pad(state[:, length:], (0, 0, 0, min(length, state.shape[1])))

    layer = Layer(local_causal_conv1d, shared, "W-1 C", args.sizes["W-1"], nothing, shift)
    return run(layer, args, sharding, split | {"x": x}, sequences)
