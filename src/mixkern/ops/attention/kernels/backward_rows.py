"""What the backward pass needs of each row before it starts, and the sinks' gradient."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._core.gpu import cdiv, power_of_2
from mixkern._core.plans import allocate, launch

ELEMENTS = 8192  # of the output, in one program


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
    Tq: tl.tensor,
    Hq: tl.tensor,
    DV: tl.constexpr,
    PADDED_DV: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    head, block, blocks = tl.program_id(0) % Hq, tl.program_id(0) // Hq, tl.cdiv(Tq, TOKENS)
    batch, tokens = (block // blocks).to(tl.int64), block % blocks * TOKENS + tl.arange(0, TOKENS)
    real, columns = tokens < Tq, tl.arange(0, PADDED_DV)[None, :]
    at = ((batch * Tq + tokens) * Hq + head)[:, None] * DV + columns
    out = tl.load(Out + at, real[:, None] & (columns < DV), 0.0).to(tl.float32)
    d_out = tl.load(DOut + at, real[:, None] & (columns < DV), 0.0).to(tl.float32)
    delta = tl.sum(tl.where(out == 0, 0.0, out * d_out), 1)  # padding's gradient may be NaN
    rows = (batch * Hq + head) * Tq + tokens
    if DLse is not None:
        delta -= tl.load(DLse + rows, real, 0.0)
    tl.store(Delta + rows, delta, real)
    if Sinks is not None:
        share = sink_share(tl.load(Sinks + head).to(tl.float32), tl.load(Lse + rows, real, 0.0))
        tl.store(DSinks + tl.program_id(0), -tl.sum(tl.where(real, share * delta, 0.0)))


def prepare(
    out: Tensor, d_out: Tensor, lse: Tensor, d_lse: Tensor | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Each row's delta, out · d_out − d_lse, and rows that sum to the sinks' gradient.

    A logit's gradient is its weight × (d_out · its value − delta).
    """
    B, Tq, Hq, Dv = out.shape
    padded = power_of_2(Dv, 16)
    blocks = B * cdiv(Tq, ELEMENTS // padded)
    delta = allocate(lse, B, Hq, Tq)
    parts = None if sinks is None else allocate(lse, blocks, Hq)
    launch(
        delta_kernel,
        (blocks * Hq,),
        out,
        d_out,
        lse,
        d_lse,
        sinks,
        delta,
        parts,
        Tq,
        Hq,
        Dv,
        padded,
        ELEMENTS // padded,
        num_warps=8,
    )
    return delta, parts
