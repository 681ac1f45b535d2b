"""The scan: a program keeps one head's state in registers and walks its tokens in chunks.

It computes yᵀ. The state is then the left factor of its product, and never leaves registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import load, read, strided, write
from mixkern._device.arithmetic import dot, silu
from mixkern._device.gpu import cdiv, gpu_of, tma_ready
from mixkern._device.pieces import RaggedBatch, piece_at, piece_count
from mixkern._device.plans import allocate, launch, planned
from mixkern._device.pools import clear_padding
from mixkern.ops.ssd.inputs import Scan
from mixkern.ops.ssd.kernels import configs, hopper_forward
from mixkern.ops.ssd.kernels.decay import decay, rates_of, steps, total
from mixkern.ops.ssd.kernels.products import product, quarantine
from mixkern.ops.ssd.kernels.slabs import skip_of
from mixkern.ops.ssd.kernels.states import entering, summarise


@triton.jit(do_not_specialize=["span", "group_heads"])
def scan_kernel(
    x: tl.tuple,
    B: tl.tuple,
    C: tl.tuple,
    z: tl.tuple,
    y: tl.tuple,
    rates: tl.tuple,
    D: tl.tuple,
    initial: tl.tuple,
    final: tl.tuple,
    summaries: tl.tuple,
    sequences: tl.tuple,
    span: tl.tensor,
    group_heads: tl.tensor,
    P: tl.constexpr,
    N: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    main: tl.constexpr = x.pointer.dtype.element_ty
    down: tl.constexpr = (P + ROWS - 1) // ROWS
    head = tl.program_id(0) // down
    group = head // group_heads
    p = tl.program_id(0) % down * ROWS + tl.arange(0, ROWS)[:, None]
    n = tl.arange(0, COLUMNS)[None, :]
    inside = (p < P) & (n < N)
    for index in range(tl.program_id(1), piece_count(sequences, span), tl.num_programs(1)):
        piece = piece_at(sequences, index, span)
        state = tl.zeros((ROWS, COLUMNS), tl.float32)
        state = entering(state, initial, summaries, sequences, piece, span, (head, p, n), inside)
        if D is not None:
            skip = read(D, (head, p), p < P)
        tokens = piece.start + tl.arange(0, CHUNK)
        dt = load(rates.dt, (piece.row, tokens, head), tokens < piece.stop)
        for start in tl.range(piece.start, piece.stop, CHUNK, num_stages=STAGES):
            tokens = start + tl.arange(0, CHUNK)
            delta, log = steps(rates, dt, head, tokens < piece.stop, main)
            # dt's entries are too small for Triton to prefetch.
            ahead = tokens + CHUNK
            dt = load(rates.dt, (piece.row, ahead, head), ahead < piece.stop)
            logs = tl.cumsum(log, 0)
            whole = total(logs, 0)

            s, t = tokens[:, None], tokens[None, :]
            where, mask = (piece.row, t, head, p), (t < piece.stop) & (p < P)
            xs = read(x, where, mask)
            Bs = load(B, (piece.row, s, group, n), (s < piece.stop) & (n < N))
            Cs = load(C, (piece.row, s, group, n), (s < piece.stop) & (n < N))
            weights = dot(Bs, tl.trans(Cs)) * decay(logs[None, :] - logs[:, None]) * delta[:, None]
            out = product(state, tl.trans(Cs), main) * decay(logs)[None, :]
            if D is not None:
                out += skip * xs
            clean, spoiled = quarantine(xs, t)
            out = product(clean, tl.where(s <= t, weights, 0.0), main, out)
            out = tl.where(t < tl.min(spoiled, 1)[:, None], out, float("nan"))
            if z is not None:
                out *= silu(read(z, where, mask))
            write(y, where, out, mask)
            inputs = xs * (delta * decay(whole - logs))[None, :]
            state = product(inputs, Bs, main, state * decay(whole))
        if final is not None:
            closes = (piece.stop == piece.end) & (piece.final >= 0)
            write(final, (piece.final, head, p, n), state, inside & closes)


@planned
def forward(
    call: Scan, keep_final: bool, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    x, (b, T, H, P), (G, N) = call.x, call.x.shape, call.B.shape[2:]
    batch = RaggedBatch(x, call.cu_seqlens, call.seq_idx)
    y = allocate(x, *x.shape, dtype=dtype)
    final = allocate(x, batch.states if keep_final else 0, H, P, N, dtype=torch.float32)
    tiled = (x, call.B, call.C, call.z, y)
    describable = all(v is None or tma_ready(v) for v in tiled)
    problem = configs.Problem(b, T, H, P, N, x.dtype, call.z is not None, describable)
    kernel, tiles, span, summary_tiles = configs.choose("forward", problem, gpu_of(x))
    rest = (
        *(rates_of(call), skip_of(call.D), strided(call.initial)),
        strided(final) if keep_final else None,
        summarise(call, batch, span, summary_tiles) if span < T else None,
        *(batch.sequences, span, H // G, P, N),
    )
    if kernel == "hopper":
        hopper_forward.scan(tiled, rest, batch.programs(span), tiles)
    else:
        launch(
            scan_kernel,
            (H * cdiv(P, tiles.rows), batch.programs(span)),
            *map(strided, tiled),
            *rest,
            *tiles.sizes,
            num_warps=tiles.warps,
        )
    clear_padding(y, batch)
    return y, final
