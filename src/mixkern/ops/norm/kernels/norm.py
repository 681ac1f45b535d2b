"""The norms, in one pass each way: a program keeps whole groups in registers."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._core.autograd import Gradients
from mixkern._device.addressing import read, strided, write
from mixkern._device.arithmetic import narrow, sigmoid, silu
from mixkern._device.gpu import gpu_of
from mixkern._device.partials import add_up, partials_for
from mixkern._device.plans import allocate_like, launch, planned
from mixkern._device.rows import rows_of, unravel
from mixkern.ops.norm.inputs import Norm
from mixkern.ops.norm.kernels import configs


@triton.jit
def _gains(weight: tl.tuple, offset: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    gains = 1.0 if weight is None else read(weight, (columns,), mask)
    return gains if offset is None else gains + offset


@triton.jit
def _scale(x: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1.0 / SIZE) + eps)


@triton.jit(do_not_specialize=["count", "groups"])
def norm_kernel(
    x: tl.tuple,
    z: tl.tuple,
    residual: tl.tuple,
    y: tl.tuple,
    total: tl.tuple,
    weight: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    groups: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    SIZE: tl.constexpr,
    GATE_LAST: tl.constexpr,
    SIGMOID: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    inner = tl.arange(0, COLUMNS)[None, :]
    columns = tl.program_id(0) % groups * SIZE + inner
    rows = (tl.program_id(0) // groups).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    where, mask = unravel(rows, count, sizes) + (columns,), (rows < count) & (inner < SIZE)
    values = read(x, where, mask)
    if residual is not None:
        values += read(residual, where, mask)
        write(total, where, values, mask)
        # The backward pass sees only the rounded sum.
        values = narrow(values, total.pointer.dtype.element_ty).to(tl.float32)
    if z is None:
        gate = 1.0
    else:
        zs = read(z, where, mask)
        gate = sigmoid(zs) if SIGMOID else silu(zs)
    if not GATE_LAST:
        values *= gate
    out = values * _scale(values, eps, SIZE) * _gains(weight, offset, columns, inner < SIZE)
    write(y, where, out * gate if GATE_LAST else out, mask)


@triton.jit(do_not_specialize=["count"])
def norm_backward_kernel(
    x: tl.tuple,
    z: tl.tuple,
    dy: tl.tuple,
    dtotal: tl.tuple,
    dx: tl.tuple,
    dz: tl.tuple,
    weight: tl.tuple,
    partials: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    eps: tl.tensor,
    offset: tl.tensor,
    SIZE: tl.constexpr,
    GATE_LAST: tl.constexpr,
    SIGMOID: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    inner = tl.arange(0, COLUMNS)[None, :]
    columns = tl.program_id(0) * SIZE + inner
    gains = _gains(weight, offset, columns, inner < SIZE)
    dweight = tl.zeros((ROWS, COLUMNS), tl.float32)
    first, stride = tl.program_id(1) * ROWS, tl.num_programs(1) * ROWS
    for start in tl.range(first, count, stride, num_stages=STAGES):
        rows = start + tl.arange(0, ROWS)[:, None]
        where, mask = unravel(rows, count, sizes) + (columns,), (rows < count) & (inner < SIZE)
        xs, grad = read(x, where, mask), read(dy, where, mask)
        passed = None if dtotal is None else read(dtotal, where, mask)
        values, dout = xs, grad
        if z is not None:
            zs = read(z, where, mask)
            sigmoid_z = sigmoid(zs)
            gate = sigmoid_z if SIGMOID else zs * sigmoid_z
            if GATE_LAST:
                dout *= gate
            else:
                values *= gate
        scale = tl.where(rows < count, _scale(values, eps, SIZE), 0.0)  # eps may be 0
        normed = values * scale
        if partials is not None:
            dweight += dout * normed
        dnormed = dout * gains
        along = tl.sum(dnormed * normed, 1, keep_dims=True) * (1.0 / SIZE)
        dvalues = (dnormed - normed * along) * scale
        if z is not None:
            dgate = grad * normed * gains if GATE_LAST else dvalues * xs
            slope = gate * (1.0 - sigmoid_z)
            write(dz, where, dgate * (slope if SIGMOID else sigmoid_z + slope), mask)
            if not GATE_LAST:
                dvalues *= gate
        write(dx, where, dvalues if dtotal is None else dvalues + passed, mask)
    if partials is not None:
        summed = tl.sum(dweight, 0, keep_dims=True)
        write(partials, (tl.program_id(1), 0, columns), summed, inner < SIZE)


@planned
def forward(call: Norm, residual: Tensor | None) -> tuple[Tensor, ...]:
    x, size, (*shape, width) = call.x, call.size, call.x.shape
    y, total, groups = allocate_like(x), allocate_like(residual), width // size
    rows = rows_of(shape, (x, call.z, residual, y, total))
    tiles = configs.choose("forward", rows.total, groups, size, gpu_of(x))
    launch(
        norm_kernel,
        (groups * tiles.programs,),
        *(*rows.tensors, strided(call.weight), rows.total, rows.sizes, groups, *_options(call)),
        *(tiles.rows, tiles.columns),
        num_warps=tiles.warps,
    )
    return (y,) if residual is None else (y, total)


@planned
def backward(call: Norm, weight_learns: bool, dy: Tensor, dtotal: Tensor | None) -> Gradients:
    x, size, (*shape, width) = call.x, call.size, call.x.shape
    dx, dweight, dz = map(allocate_like, (x, call.weight if weight_learns else None, call.z))
    rows = rows_of(shape, (x, call.z, dy, dtotal, dx, dz))
    tiles = configs.choose("backward", rows.total, width // size, size, gpu_of(x))
    partials = partials_for(x, tiles.programs, 1, width) if weight_learns else None
    launch(
        norm_backward_kernel,
        (width // size, tiles.programs),
        *(*rows.tensors, strided(call.weight), strided(partials), rows.total, rows.sizes),
        *(*_options(call), tiles.rows, tiles.columns, tiles.stages),
        num_warps=tiles.warps,
    )
    if partials is not None:
        add_up(partials, [dweight])
    return dx, dweight, dz


def _options(call: Norm) -> tuple[float, float | None, int, bool, bool]:
    eps, offset, _, gate_last, is_sigmoid = call.options
    return eps, None if call.weight is None else offset or None, call.size, gate_last, is_sigmoid
