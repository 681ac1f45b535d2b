"""The convolution's definition, in float64."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.reference import each_sequence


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

    return each_sequence(convolve, x, initial, (W - 1, C), cu_seqlens, seq_idx)
