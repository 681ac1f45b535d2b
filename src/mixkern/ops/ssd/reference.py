"""The definitions, in float64 and one token at a time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# Takes some rows, some tokens and the state before them. Returns their outputs and the last state.
Recurrence = Callable[[slice, slice, Tensor], tuple[Tensor, Tensor]]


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

    return _each_sequence(scan, x, initial, (H, P, N), cu_seqlens, seq_idx)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor]:
    C, W = weight.shape

    def convolve(rows: slice, tokens: slice, state: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([state, x[rows, tokens].double()], dim=1)
        T = inputs.shape[1] - (W - 1)
        y = torch.stack([inputs[:, w : w + T] * weight[:, w].double() for w in range(W)]).sum(0)
        if bias is not None:
            y = y + bias.double()
        return F.silu(y) if silu else y, inputs[:, T:]

    return _each_sequence(convolve, x, initial, (W - 1, C), cu_seqlens, seq_idx)


def gated_rms_norm(
    x: Tensor, weight: Tensor, z: Tensor | None, eps: float, size: int, norm_before_gate: bool
) -> Tensor:
    gate = 1.0 if z is None else F.silu(z.double())
    before, after = (1.0, gate) if norm_before_gate else (gate, 1.0)
    groups = (x.double() * before).unflatten(-1, (x.shape[-1] // size, size))
    normed = groups / (groups.square().mean(-1, keepdim=True) + eps).sqrt()
    return normed.flatten(-2) * weight.double() * after


def _each_sequence(
    recur: Recurrence,
    x: Tensor,
    initial: Tensor | None,
    state_shape: tuple[int, ...],
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
) -> tuple[Tensor, Tensor]:
    b, T = x.shape[:2]
    count = b if cu_seqlens is None else len(cu_seqlens) - 1
    first = x.new_zeros(count, *state_shape).double() if initial is None else initial.double()
    y, final = torch.zeros_like(x, dtype=torch.float64), first.clone()
    # An empty run keeps the result in the autograd graph when there is no other.
    y[:0, :0] = recur(slice(0), slice(0), first[:0])[0]
    if cu_seqlens is not None:
        offsets = cu_seqlens.tolist()
        for i in range(count):
            tokens = slice(offsets[i], offsets[i + 1])
            y[:, tokens], final[i : i + 1] = recur(slice(None), tokens, first[i : i + 1])
    elif seq_idx is not None:
        for i, ids in enumerate(seq_idx.tolist()):
            row, state = slice(i, i + 1), first[i : i + 1]
            starts = [t for t in range(T) if t == 0 or ids[t] != ids[t - 1]]
            for tokens in map(slice, starts, [*starts[1:], T]):
                y[row, tokens], final[row] = recur(row, tokens, state)
                state = torch.zeros_like(state)
    else:
        y, final = recur(slice(None), slice(None), first)
    return y, final
