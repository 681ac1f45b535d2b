"""What the references share. No other backend may use it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# Takes some rows, some tokens and the state before them. Returns their outputs and the last state.
Recurrence = Callable[[slice, slice, Tensor], tuple[Tensor, Tensor]]


def each_sequence(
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


def in_windows(scores: Tensor, start: Tensor | None, end: Tensor | None) -> Tensor:
    keys = torch.arange(scores.shape[1], device=scores.device).expand(scores.shape)
    after = keys >= (0 if start is None else start[:, None])
    return after if end is None else after & (keys < end[:, None])


def softmax_with_sink(scores: Tensor, sink: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities and the log of their denominator."""
    sink = sink.double().expand(scores.shape[:-1])[..., None]
    logits = torch.cat([scores.double(), sink], -1)
    only_sink = (sink == torch.inf) | (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(only_sink, 0)
    lse = torch.where(
        only_sink, sink.where(sink != -torch.inf, -torch.inf), logits.logsumexp(-1, True)
    )
    return logits.softmax(-1)[..., :-1].masked_fill(only_sink, 0), lse[..., 0]


def in_fp8(x: Tensor, rows: int, power_of_2: bool = True) -> Tensor:
    """Round to E4M3, with a scale for each block of `rows` × 128."""
    x = x.masked_fill(x.isinf(), torch.nan)
    padded = F.pad(x, (0, -x.shape[1] % 128, 0, -x.shape[0] % rows))
    blocks = padded.reshape(len(padded) // rows, rows, padded.shape[1] // 128, 128)
    amax = blocks.abs().nan_to_num(0).amax((1, 3), keepdim=True)
    scale = torch.where(amax == 0, 1, 448 / amax)
    # The format's scales and products are float32, which decides ties.
    scale = scale.log2().floor().exp2() if power_of_2 else scale.clamp(max=2.0**127).float()
    codes = (blocks * scale).float().to(torch.float8_e4m3fn)
    rounded = (codes.to(scale.dtype) * scale.reciprocal()).double()
    return rounded.reshape(padded.shape)[: x.shape[0], : x.shape[1]]
