"""The parts of a running softmax: its soft cap, its sink, and the merge of split results."""

import triton
import triton.language as tl

from mixkern._device.arithmetic import LN2, LOG2E
from mixkern._versions.triton import INTERPRETED

# Where a row's running maximum starts. It is finite, so a hidden key's weight is 0 and not NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def tanh(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    if EXACT or INTERPRETED:
        x2 = x * x  # near 0 the closed form cancels, so the series stands in
        series = x + x * x2 * (-1 / 3 + x2 * (2 / 15 + x2 * (-17 / 315 + x2 * (62 / 2835))))
        return tl.where(x2 < 0.0625, series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))
    else:
        return _instruction("tanh.approx.f32 $0, $1;", x)


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.log(x)
    else:
        return _instruction("lg2.approx.ftz.f32 $0, $1;", x) * LN2


@triton.jit
def _instruction(PTX: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def finish(peak: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Let the sink join rows whose weights, relative to the logit `peak`, sum to `total`.

    Returns the factor that normalises those weights, and the lse. Either logit may be infinite.
    """
    peak = tl.where(total == 0, -float("inf"), peak)
    lesser = tl.where(peak == sink, 1.0, tl.exp2(tl.abs(peak - sink) * -LOG2E))
    keys_lead = peak > sink
    kept = tl.where(keys_lead, 1.0, lesser)
    total = total * kept + tl.where(keys_lead, lesser, 1.0)
    return kept / total, tl.where(keys_lead, peak, sink) + _log(total)


@triton.jit
def merge_splits(
    Outs: tl.tensor,
    Lses: tl.tensor,
    parts: tl.tuple,
    sink: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Some columns of one row's output, and its lse, from programs that each took some keys.

    `Outs` is (rows, width) and `Lses` is (rows,), both without the sink. `parts` names the rows to
    merge by their first, their step and their count. BLOCK of them are read at once.
    """
    first, step, count = parts
    acc = tl.zeros(columns.shape, tl.float32)
    peak, total = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    for start in range(0, count, BLOCK):
        split = start + tl.arange(0, BLOCK)
        rows, real = first + split * step, split < count
        lses = tl.load(Lses + rows, real, -float("inf"))
        outs = tl.load(
            Outs + rows[:, None] * width + columns, real[:, None] & (columns < width), 0.0
        )
        new_peak = tl.maximum(peak, tl.max(lses))
        weights, decay = tl.exp(lses - new_peak), tl.exp(peak - new_peak)
        acc = acc * decay + tl.sum(outs * weights[:, None], 0)
        peak, total = new_peak, total * decay + tl.sum(weights)
    factor, lse = finish(peak, total, sink)
    return acc * factor, lse
