"""The context-parallel delta rule. A piece takes a state S to M S + N, for a K × K matrix M."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import Backend
from mixkern._core.checks import FLOATS, Arguments, wide
from mixkern._versions.torch import untraced
from mixkern.distributed.ranks import Group
from mixkern.distributed.recurrence import Layer, Sequences, Tokens, agree, only, run
from mixkern.ops.delta_rule import delta_rule as local_delta_rule


@untraced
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
    group: Group = None,
) -> Any:
    """`mixkern.delta_rule` on shards of q, k, v, g, beta and `seq_idx`. o is sharded like v.

    `cu_seqlens` and all states describe the whole rows, and are alike on every rank.
    """
    options: dict[str, Any] = {"scale": scale, "normalize_qk": normalize_qk, "backend": backend}
    sequences = Sequences(initial_states, cu_seqlens, state_indices, return_final_states)
    split = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "seq_idx": seq_idx}
    sharding = agree("delta_rule", group, split, options | sequences.to_compare())
    args = Arguments()
    # These are cut into pieces. The local calls check the rest, alike on every rank.
    q, k = args.main("q", q, "b T Hk K"), args.main("k", k, "b T Hk K")
    v = args.main("v", v, "b T Hv V")
    by_channel = isinstance(g, Tensor) and g.ndim >= 4
    args.tensor("g", g, "b T Hv K" if by_channel else "b T Hv", FLOATS)
    args.tensor("beta", beta, "b T Hv", FLOATS)
    b, H, K = (args.sizes[axis] for axis in ("b", "Hv", "K"))

    def transition(tokens: Tokens, rows: Tensor) -> Tensor:
        """M is what the piece makes of the identity, when its values are zeros."""
        T = tokens["k"].shape[1] if rows.any() else 0
        k, g, beta = (only(tokens[name][:, :T], rows) for name in ("k", "g", "beta"))
        identity = torch.eye(K, dtype=wide(k.dtype), device=k.device).expand(b, H, K, K)
        given = torch.zeros_like(k), k, k.new_zeros(b, T, H, K), g, beta
        _, M = local_delta_rule(
            *given, **options, initial_states=identity, return_final_states=True
        )
        return only(M, rows)

    def product(state: Tensor, M: Tensor, _: int) -> Tensor:
        # In float64, which neither autocast nor TF32 narrows.
        return (M.double() @ state.double()).to(state.dtype)

    layer = Layer(local_delta_rule, options, "Hv K V", None, transition, product)
    return run(layer, args, sharding, split | {"q": q, "k": k, "v": v}, sequences)
