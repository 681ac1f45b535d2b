"""One token of the scan: a single pass over the states."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.addressing import at, read, strided, write
from mixkern._device.arithmetic import silu
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.plans import allocate, launch, planned
from mixkern._device.pools import pool_row
from mixkern.ops.ssd.inputs import Scan
from mixkern.ops.ssd.kernels import configs
from mixkern.ops.ssd.kernels.decay import rates_of, step_size
from mixkern.ops.ssd.kernels.slabs import skip_of


@triton.jit(do_not_specialize=["size", "H", "group_heads"])
def step_kernel(
    x: tl.tuple,
    B: tl.tuple,
    C: tl.tuple,
    z: tl.tuple,
    y: tl.tuple,
    pool: tl.tuple,
    indices: tl.tuple,
    rates: tl.tuple,
    D: tl.tuple,
    size: tl.tensor,
    H: tl.tensor,
    group_heads: tl.tensor,
    P: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    down: tl.constexpr = (P + ROWS - 1) // ROWS
    sequence, head = tl.program_id(0) // down // H, tl.program_id(0) // down % H
    p = tl.program_id(0) % down * ROWS + tl.arange(0, ROWS)[:, None]
    row, used = pool_row(indices, sequence, size)
    xs = read(x, (sequence, head, p), p < P)
    delta, _ = step_size(rates, tl.load(at(rates.dt, (sequence, head))).to(tl.float32), head)
    decay = tl.exp(delta * tl.load(at(rates.A, (head,))).to(tl.float32))
    out = tl.zeros((ROWS, 1), tl.float32)
    for block in range(0, N, COLUMNS):
        n = block + tl.arange(0, COLUMNS)[None, :]
        mask, shared = used & (p < P) & (n < N), (sequence, head // group_heads, n)
        state, Bs, Cs = (
            read(pool, (row, head, p, n), mask),
            read(B, shared, n < N),
            read(C, shared, n < N),
        )
        state = state * decay + xs * delta * Bs
        write(pool, (row, head, p, n), state, mask)
        out += tl.sum(state * Cs, 1, keep_dims=True)
    if D is not None:
        out += read(D, (head, p), p < P) * xs
    if z is not None:
        out *= silu(read(z, (sequence, head, p), p < P))
    write(y, (sequence, head, p), tl.where(used, out, 0.0), p < P)


@planned
def step(call: Scan, indices: Tensor | None) -> Tensor:
    x, pool, (b, H, P), (_, G, N) = call.x, call.initial, call.x.shape, call.B.shape
    assert pool is not None
    problem = configs.Problem(b, 1, H, P, N, x.dtype, call.z is not None)
    y, tiles = allocate(x, *x.shape), configs.choose("step", problem, gpu_of(x))
    launch(
        step_kernel,
        (b * H * cdiv(P, tiles.rows),),
        *map(strided, (x, call.B, call.C, call.z, y, pool, indices)),
        *(rates_of(call), skip_of(call.D), len(pool), H, H // G, P, N, tiles.rows, tiles.columns),
        num_warps=tiles.warps,
    )
    return y
