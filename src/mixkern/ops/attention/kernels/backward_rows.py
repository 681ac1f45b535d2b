"""What the backward pass needs of each row before it starts, and the sinks' gradient."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.gpu import cdiv, power_of_2
from mixkern._device.plans import allocate, launch

ELEMENTS = 8192  # of the output, in one program
MARGIN = tl.constexpr(64)  # spare rows before dq's sums: a step may start before its sequence


@triton.jit
def sink_share(sink: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """The sink's weight in a row's softmax. Either may be infinite."""
    return tl.where(sink == lse, (sink > -float("inf")).to(tl.float32), tl.exp(sink - lse))


@triton.jit(do_not_specialize=["Tq", "Hq"])
def delta_kernel(
    Out: tl.tensor,
    DOut: tl.tensor,
    Lse: tl.tensor,
    DLse: tl.tensor,
    Sinks: tl.tensor,
    Delta: tl.tensor,
    DSinks: tl.tensor,
    Sums: tl.tensor,
    Tq: tl.tensor,
    Hq: tl.tensor,
    DV: tl.constexpr,
    PADDED_DV: tl.constexpr,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    head, block, blocks = tl.program_id(0) % Hq, tl.program_id(0) // Hq, tl.cdiv(Tq, TOKENS)
    batch, tokens = (block // blocks).to(tl.int64), block % blocks * TOKENS + tl.arange(0, TOKENS)
    real, columns = tokens < Tq, tl.arange(0, PADDED_DV)[None, :]
    at = ((batch * Tq + tokens) * Hq + head)[:, None] * DV + columns
    out = tl.load(Out + at, real[:, None] & (columns < DV), 0.0).to(tl.float32)
    dout = tl.load(DOut + at, real[:, None] & (columns < DV), 0.0).to(tl.float32)
    delta = tl.sum(tl.where(out == 0, 0.0, out * dout), 1)  # padding's gradient may be NaN
    rows = (batch * Hq + head) * Tq + tokens
    if DLse is not None:
        delta -= tl.load(DLse + rows, real, 0.0)
    tl.store(Delta + rows, delta, real)
    if Sums is not None:
        tl.store(Sums + (MARGIN + rows[:, None]) * DIM + tl.arange(0, DIM), 0.0, real[:, None])
    if Sinks is not None:
        share = sink_share(tl.load(Sinks + head).to(tl.float32), tl.load(Lse + rows, real, 0.0))
        tl.store(DSinks + tl.program_id(0), -tl.sum(tl.where(real, share * delta, 0.0)))


def prepare(
    out: Tensor, dout: Tensor, lse: Tensor, dlse: Tensor | None, sinks: Tensor | None, dim: int
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Each row's delta, rows that sum to the sinks' gradient, and zeroed sums for dq if `dim`.

    Delta is out · dout − dlse. A logit's gradient is its weight × (dout · its value − delta).
    """
    B, Tq, Hq, Dv = out.shape
    padded = power_of_2(Dv, 16)
    blocks = B * cdiv(Tq, ELEMENTS // padded)
    delta = allocate(lse, B, Hq, Tq)
    parts = None if sinks is None else allocate(lse, blocks, Hq)
    sums = allocate(lse, MARGIN.value + B * Hq * Tq, dim) if dim else None
    launch(
        delta_kernel,
        (blocks * Hq,),
        out,
        dout,
        lse,
        dlse,
        sinks,
        delta,
        parts,
        sums,
        Tq,
        Hq,
        Dv,
        padded,
        ELEMENTS // padded,
        dim,
        num_warps=8,
    )
    return delta, parts, sums
