"""The end of a running softmax, where the sink joins."""

import triton
import triton.language as tl

from mixkern._device.arithmetic import LN2, LOG2E

LOWEST = tl.constexpr(-(2.0**127))  # the first maximum: finite, so that empty tiles make no NaN


@triton.jit
def finish(peak: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The output's factor and the lse, from the peak logit in base 2 and the sum relative to it."""
    share = tl.where(total == 0, 0.0, 1 / (total + tl.exp2(sink * LOG2E - peak)))
    own = peak * LN2 + tl.log(total)
    both = tl.where(own < sink, sink, own) + tl.log(1 + tl.exp(-tl.abs(own - sink)))
    return share, tl.where(own == sink, own + LN2, both)
