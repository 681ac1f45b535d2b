"""`nonzero` that breaks no compiled graph and can be captured in a CUDA graph."""

import torch
from torch import Tensor
from transformers.utils.import_utils import is_cuda_stream_capturing

from mixkern._versions.torch import unknown_size


def true_indices(flags: Tensor, fill: int = -1) -> Tensor:
    """Where a 1-D tensor is true. A capture needs a fixed size, so there `fill` follows them."""
    if torch.compiler.is_compiling():
        return _true_indices(flags)
    if is_cuda_stream_capturing():
        return torch.nonzero_static(flags, size=len(flags), fill_value=fill)[:, 0]
    return flags.nonzero()[:, 0]


@torch.library.custom_op(
    "mixkern_hf::true_indices", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _true_indices(flags: Tensor) -> Tensor:
    return flags.nonzero().flatten().clone()


@_true_indices.register_fake
def _(flags: Tensor) -> Tensor:
    return flags.new_empty(unknown_size(), dtype=torch.int64)
