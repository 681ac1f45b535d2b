"""What both passes of a linear layer know of its weight."""

from typing import NamedTuple

import torch
from torch import Tensor

from mixkern.ops.quant.copies import Copies


class Layer(NamedTuple):
    weight: Tensor  # (N, K), not yet cast by autocast
    copies: Copies | None  # from a cache
    dtype: torch.dtype  # of the result
