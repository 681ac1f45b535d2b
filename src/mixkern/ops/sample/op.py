"""The draw's registered op. Its randomness is an argument."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import use_kernels
from mixkern._core.ops import define_op
from mixkern.ops.sample import portable
from mixkern.ops.sample.inputs import Filters

MAX_TOKENS = 2**24  # they are counted in float32


def _blank(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


@define_op("sample", fake=_blank, serves=["sample"], limits={"V": MAX_TOKENS})
def draw(logits: Tensor, noise: Tensor, filters: Filters, backend: str) -> Tensor:
    if use_kernels("sample", backend, logits, {"V": logits.shape[1]}) and len(logits):
        from mixkern.ops.sample.kernels import sample

        return sample.forward(logits, noise.contiguous(), filters)
    return portable.forward(logits, noise, filters)
