"""The torch backend's expert layer for a few tokens on the CPU, as in a step of decoding.

There the number of calls counts. So Python does the routing, and all experts share one activation.
"""

from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.checks import wide
from mixkern._core.portable import widened
from mixkern.ops.moe.inputs import Experts
from mixkern.ops.moe.portable import activate

MAX_SLOTS = 128
BLOCK = 1 << 19  # of a 16-bit weight's elements, which stay in cache once they are widened


def takes(call: Experts) -> bool:
    hidden = call.hidden
    is_plain = not call.fp8 and call.up.data.dtype == call.down.data.dtype == hidden.dtype
    return hidden.is_cpu and is_plain and call.expert_weights.numel() <= MAX_SLOTS


def forward(call: Experts, expert_ids: Tensor, b_up: Tensor | None) -> Tensor:
    hidden, dtype, up = call.hidden, wide(call.hidden.dtype), call.up.data
    experts = range(up.shape[0])
    choices = zip(expert_ids.tolist(), call.expert_weights.tolist(), strict=True)
    slots = [
        (e, token, weight)
        for token, (ids, weights) in enumerate(choices)
        for e, weight in zip(ids, weights, strict=True)
        if e in experts
    ]
    out = torch.zeros_like(hidden, dtype=dtype, memory_format=torch.contiguous_format)
    if slots:
        owners, rows, weights = zip(*sorted(slots), strict=True)
        sizes: Counter[int] = Counter(owners)
        tokens = torch.tensor(rows, dtype=torch.int64, device="cpu")
        x = _products(hidden.index_select(0, tokens), up, b_up, sizes)
        (x,) = widened(hidden.dtype, activate(x, call.activation))
        y = _products(x, call.down.data, call.b_down, sizes)
        out.index_add_(0, tokens, y.mul_(y.new_tensor(weights).unsqueeze(1)))
    return out.to(hidden.dtype)


def _products(x: Tensor, w: Tensor, bias: Tensor | None, sizes: Counter[int]) -> Tensor:
    """Each expert's run of x · wᵀ + bias, in the wide dtype."""
    parts = zip(sizes, x.split_with_sizes([*sizes.values()]), strict=True)
    if x.dtype.itemsize > 2 and (bias is None or bias.dtype == x.dtype):
        return torch.cat(
            [F.linear(part, w[e], None if bias is None else bias[e]) for e, part in parts]
        )
    products = [(e, _product(part, w[e])) for e, part in parts]
    return torch.cat([y if bias is None else y.add_(bias[e]) for e, y in products])


def _product(x: Tensor, w: Tensor) -> Tensor:
    """A 16-bit product would be rounded, and the activation would double that error."""
    (N, K), dtype = w.shape, wide(x.dtype)
    x = x.to(dtype)
    if w.numel() <= BLOCK or w.dtype == dtype:
        return F.linear(x, w.to(dtype))
    if w.stride(1) == 1:
        return torch.cat([F.linear(x, part.to(dtype)) for part in w.split(BLOCK // K + 1)], 1)
    out, step = x.new_zeros(x.shape[0], N), BLOCK // N + 1
    for columns, part in zip(x.split(step, 1), w.T.split(step), strict=True):
        out.addmm_(columns, part.to(dtype))
    return out
