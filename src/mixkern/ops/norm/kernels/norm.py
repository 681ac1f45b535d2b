"""The gated norm, in one pass each way: a program keeps whole groups in registers."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._core.autograd import Gradients
from mixkern._device.addressing import read, strided, write
from mixkern._device.arithmetic import sigmoid, silu
from mixkern._device.gpu import gpu_of
from mixkern._device.partials import add_up, partials_for
from mixkern._device.plans import allocate, allocate_like, launch, planned
from mixkern.ops.norm.inputs import Norm
from mixkern.ops.norm.kernels import configs


@triton.jit
def _scale(x: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1.0 / SIZE) + eps)


@triton.jit(do_not_specialize=["count", "groups"])
def norm_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    z: tl.tuple,
    y: tl.tuple,
    count: tl.tensor,
    groups: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    GATE_LAST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    inner = tl.arange(0, COLUMNS)[None, :]
    columns = tl.program_id(0) % groups * SIZE + inner
    rows = (tl.program_id(0) // groups).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    mask = (rows < count) & (inner < SIZE)
    values = read(x, (rows, columns), mask)
    gate = 1.0 if z is None else silu(read(z, (rows, columns), mask))
    if not GATE_LAST:
        values *= gate
    out = values * _scale(values, eps, SIZE) * read(weight, (columns,), inner < SIZE)
    write(y, (rows, columns), out * gate if GATE_LAST else out, mask)


@triton.jit(do_not_specialize=["count"])
def norm_backward_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    z: tl.tuple,
    dy: tl.tuple,
    dx: tl.tuple,
    dz: tl.tuple,
    partials: tl.tuple,
    count: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    GATE_LAST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    inner = tl.arange(0, COLUMNS)[None, :]
    columns = tl.program_id(0) * SIZE + inner
    gains = read(weight, (columns,), inner < SIZE)
    dweight = tl.zeros((ROWS, COLUMNS), tl.float32)
    first, stride = tl.program_id(1) * ROWS, tl.num_programs(1) * ROWS
    for start in tl.range(first, count, stride, num_stages=STAGES):
        rows = start + tl.arange(0, ROWS)[:, None]
        where, mask = (rows, columns), (rows < count) & (inner < SIZE)
        xs, grad = read(x, where, mask), read(dy, where, mask)
        values, dout = xs, grad
        if z is not None:
            zs = read(z, where, mask)
            sigmoid_z = sigmoid(zs)
            gate = zs * sigmoid_z
            if GATE_LAST:
                dout *= gate
            else:
                values *= gate
        scale = tl.where(rows < count, _scale(values, eps, SIZE), 0.0)  # eps may be 0
        normed = values * scale
        dweight += dout * normed
        dnormed = dout * gains
        along = tl.sum(dnormed * normed, 1, keep_dims=True) * (1.0 / SIZE)
        dvalues = (dnormed - normed * along) * scale
        if z is not None:
            dgate = grad * normed * gains if GATE_LAST else dvalues * xs
            write(dz, where, dgate * (sigmoid_z + gate * (1.0 - sigmoid_z)), mask)
            if not GATE_LAST:
                dvalues *= gate
        write(dx, where, dvalues, mask)
    write(partials, (tl.program_id(1), columns), tl.sum(dweight, 0, keep_dims=True), inner < SIZE)


@planned
def forward(call: Norm) -> Tensor:
    x, (count, width) = call.x, call.x.shape
    y, groups = allocate(x, *x.shape), width // call.size
    tiles = configs.choose("forward", count, groups, call.size, gpu_of(x))
    launch(
        norm_kernel,
        (groups * tiles.programs,),
        *map(strided, (x, call.weight, call.z, y)),
        *(count, groups, call.eps, call.size, call.norm_before_gate, tiles.rows, tiles.columns),
        num_warps=tiles.warps,
    )
    return y


@planned
def backward(call: Norm, dy: Tensor) -> Gradients:
    x, (count, width) = call.x, call.x.shape
    groups = width // call.size
    tiles = configs.choose("backward", count, groups, call.size, gpu_of(x))
    dx, dweight, dz = map(allocate_like, (x, call.weight, call.z))
    partials = partials_for(x, tiles.programs, 1, width)
    launch(
        norm_backward_kernel,
        (groups, tiles.programs),
        *map(strided, (x, call.weight, call.z, dy, dx, dz, partials[:, 0])),
        *(count, call.eps, call.size, call.norm_before_gate),
        *(tiles.rows, tiles.columns, tiles.stages),
        num_warps=tiles.warps,
    )
    add_up(partials, [dweight])
    return dx, dweight, dz
