"""The definitions, in float64 and one token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.reference import each_sequence


def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
    softplus: bool,
    low: float,
    high: float,
) -> tuple[Tensor, Tensor]:
    (_, _, H, P), (_, _, G, N) = x.shape, B.shape

    def scan(rows: slice, tokens: slice, state: Tensor) -> tuple[Tensor, Tensor]:
        xs, delta = x[rows, tokens].double(), dt[rows, tokens].double()
        Bs, Cs = (v[rows, tokens].double().repeat_interleave(H // G, dim=2) for v in (B, C))
        if dt_bias is not None:
            delta = delta + dt_bias.double()
        if softplus:
            delta = F.softplus(delta, threshold=50)
        delta = delta.clamp(low, high)
        decays = (delta * A.double()).exp()[..., None, None]
        inputs = (delta[..., None] * xs)[..., None]
        Bs, Cs, outputs = Bs[..., None, :], Cs[..., None], []
        for decay, u, b, c in zip(*(v.unbind(1) for v in (decays, inputs, Bs, Cs)), strict=True):
            state = torch.addcmul(decay * state, u, b)
            outputs.append(state @ c)
        # Without tokens, the same formula keeps the empty result in the autograd graph.
        y = torch.stack(outputs, 1) if outputs else (decays * state[:, None] + inputs * Bs) @ Cs
        y = y[..., 0]
        if D is not None:
            y = y + (D if D.ndim == 2 else D[:, None]).double() * xs
        if z is not None:
            y = y * F.silu(z[rows, tokens].double())
        return y, state

    return each_sequence(scan, x, initial, (H, P, N), cu_seqlens, seq_idx)
