"""Reading each token's `start` and `end`."""

import triton
import triton.language as tl
from torch import Tensor


def dense(x: Tensor | None) -> Tensor | None:
    """A short optional vector with stride 1, so that its stride need not travel with it."""
    return None if x is None else x.contiguous()


@triton.jit
def clip(
    edges: tl.tensor, at: tl.tensor, least: tl.tensor, most: tl.tensor, default: tl.tensor
) -> tl.tensor:
    """`edges[at]` clipped to least..most, as int32; `default` if there are no edges."""
    if edges is None:
        return default + (at * 0).to(tl.int32)
    else:
        return tl.minimum(tl.maximum(tl.load(edges + at), least), most).to(tl.int32)
