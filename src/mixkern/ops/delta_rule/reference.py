"""The definition, in float64 and one token at a time."""

import torch
from torch import Tensor

from mixkern._core.reference import each_sequence


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
    scale: float,
    normalize: bool,
) -> tuple[Tensor, Tensor]:
    (_, _, Hk, K), (_, _, Hv, V) = q.shape, v.shape

    def token(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, decay, rate = inputs
        state = decay[..., None] * state
        error = value[..., None, :] - key[..., None, :] @ state
        state = state + key[..., None] * (rate[..., None] * error)
        return scale * (query[..., None, :] @ state)[..., 0, :], state

    def scan(rows: slice, tokens: slice, state: Tensor) -> tuple[Tensor, Tensor]:
        qs, ks, vs, gs, betas = (x[rows, tokens].double() for x in (q, k, v, g, beta))
        if normalize:
            qs, ks = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (qs, ks))
        qs, ks = (x.repeat_interleave(Hv // Hk, dim=2) for x in (qs, ks))
        inputs = qs, ks, vs, (gs if g.ndim == 4 else gs[..., None]).exp(), betas[..., None]
        outputs = []
        for one in zip(*(x.unbind(1) for x in inputs), strict=True):
            o, state = token(state, *one)
            outputs.append(o)
        # Without tokens, the same formula keeps the empty result in the autograd graph.
        return torch.stack(outputs, 1) if outputs else token(state[:, None], *inputs)[0], state

    return each_sequence(scan, v, initial, (Hv, K, V), cu_seqlens, seq_idx)
