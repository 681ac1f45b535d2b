"""Step sizes and decays, and the table of them that the chunk-parallel kernels read."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import at, read, strided
from mixkern._device.arithmetic import LOG2E, sigmoid
from mixkern._device.gpu import cdiv
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count, unspecialized, value_of
from mixkern._device.plans import allocate, launch
from mixkern.ops.ssd.inputs import Scan
from mixkern.ops.ssd.kernels import configs

# 2 to this power is 0 in float32. Anything lower would only swamp the running sum after it.
FORGOTTEN = tl.constexpr(-150.0)
HEADS = 8  # a program, in the kernels that turn token-major into head-major


class Rates(NamedTuple):
    dt: Any
    A: Any
    bias: Any
    softplus: int  # an unspecialized flag
    low: float
    high: float


class Decays(NamedTuple):
    """Each is (b, H, T), and counts from the start of the token's chunk."""

    delta: Any
    logs: Any  # the running sum of the log2 decays; float64 for float32 inputs
    from_start: Any  # the decay of the entering state, up to and including this token
    to_end: Any  # the decay of this token's input by the chunk's end


def rates_of(call: Scan) -> Rates:
    tensors = strided(call.dt), strided(call.A), strided(call.dt_bias)
    return Rates(*tensors, unspecialized(call.softplus), call.low, call.high)


@triton.jit
def step_size(rates: tl.tuple, dt: tl.tensor, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """δ, and its derivative with respect to dt."""
    if rates.bias is not None:
        dt += tl.load(at(rates.bias, (head,))).to(tl.float32)
    # log(1 + small), corrected for the rounding of that sum.
    softplus, small = value_of(rates.softplus) != 0, tl.exp(-tl.abs(dt))
    near_one = 1.0 + small
    rest = tl.where(near_one == 1.0, small, tl.log(near_one) * small / (near_one - 1.0))
    soft = tl.where(softplus, tl.where(dt < 0.0, 0.0, dt) + rest, dt)
    delta = tl.where(soft < rates.low, rates.low, tl.where(soft > rates.high, rates.high, soft))
    return delta, tl.where(delta == soft, tl.where(softplus, sigmoid(dt), 1.0), 0.0)


@triton.jit
def steps(
    rates: tl.tuple, dt: tl.tensor, head: tl.tensor, live: tl.tensor, main: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """δ and each token's log2 decay, both 0 for the tokens that are not live."""
    delta, _ = step_size(rates, dt.to(tl.float32), head)
    log = delta * (tl.load(at(rates.A, (head,))).to(tl.float32) * LOG2E)
    log = tl.where(live, tl.where(log < FORGOTTEN, FORGOTTEN, log), 0.0)
    if main == tl.float32:  # differences of float32 sums miss its accuracy bound
        log = log.to(tl.float64)
    return tl.where(live, delta, 0.0), log


@triton.jit
def decay(log: tl.tensor) -> tl.tensor:
    return tl.exp2(log.to(tl.float32))


@triton.jit(do_not_specialize=["H"])
def decays_kernel(
    rates: tl.tuple,
    out: tl.tuple,
    sequences: tl.tuple,
    H: tl.tensor,
    MAIN: tl.constexpr,
    CHUNK: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    heads = tl.minimum(tl.program_id(0) * HEADS + tl.arange(0, HEADS), H - 1)[:, None]
    for index in range(tl.program_id(1), piece_count(sequences, CHUNK), tl.num_programs(1)):
        piece = piece_at(sequences, index, CHUNK)
        tokens = piece.start + tl.arange(0, CHUNK)[None, :]
        live = tokens < piece.stop
        dt = read(rates.dt, (piece.row, tokens, heads), live)
        delta, log = steps(rates, dt, heads, live, MAIN)
        logs, where = tl.cumsum(log, 1), (piece.row, heads, tokens)
        tl.store(at(out.delta, where), delta, live)
        tl.store(at(out.logs, where), logs, live)
        tl.store(at(out.from_start, where), decay(logs), live)
        tl.store(at(out.to_end, where), decay(total(logs, 1) - logs), live)


@triton.jit
def total(logs: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """A running sum's last entry. A fresh sum would round otherwise, and decay the last token."""
    last = tl.arange(0, logs.shape[axis]) == logs.shape[axis] - 1
    return tl.sum(tl.where(last, logs, 0.0), axis, keep_dims=True)


def head_major(x: Tensor, *leading: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """(*leading, T) scratch. Any chunk can be read whole, and no length recompiles its strides."""
    return allocate(x, *leading, cdiv(x.shape[1], 16) * 16 + configs.LONGEST_CHUNK, dtype=dtype)


def tabulate(call: Scan, batch: RaggedBatch, chunk: int) -> Decays:
    x, (b, _, H) = call.x, call.dt.shape
    exact = x.dtype == torch.float32
    logs = head_major(x, b, H, dtype=torch.float64 if exact else torch.float32)
    delta, from_start, to_end = head_major(x, 3, b, H).unbind()
    decays = Decays(*map(strided, (delta, logs, from_start, to_end)))
    launch(
        decays_kernel,
        (cdiv(H, HEADS), batch.programs(chunk)),
        rates_of(call),
        decays,
        batch.sequences,
        H,
        tl.float32 if exact else tl.bfloat16,
        chunk,
        HEADS,
    )
    return decays
