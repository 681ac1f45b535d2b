"""The launchers, which join the kernels into each function's two passes."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.autograd import Gradients
from mixkern._device.addressing import Strided, strided
from mixkern._device.gpu import cdiv, gpu_of
from mixkern._device.partials import add_up, partials_for
from mixkern._device.plans import allocate, allocate_like, launch, planned, rehearsed
from mixkern._device.rows import rows_of
from mixkern.ops.hyper.inputs import Collapse, Mix
from mixkern.ops.hyper.kernels import configs, gates, project, weigh


@planned
@rehearsed
def collapse(call: Collapse) -> tuple[Tensor, ...]:
    x, (*shape, N, D), choice = call.streams, call.streams.shape, _choose(call.streams)
    post, comb, collapsed = _floats(x, *shape, N), _floats(x, *shape, N, N), allocate(x, *shape, D)
    pre, sums = _floats(x, call.tokens, N), _floats(x, call.tokens * call.slots)

    tiles, rows = choice.project, rows_of(shape, (x,))
    span = cdiv(D, tiles.parts * tiles.columns) * tiles.columns
    partials = partials_for(x, N * cdiv(D, span), 1, len(sums))
    launch(
        project.project_kernel,
        (cdiv(rows.total, tiles.rows), len(partials)),
        *(*rows.tensors, strided(call.fn), strided(partials), rows.total, rows.sizes, D, span),
        *(N, call.slots, tiles.rows, tiles.columns),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    add_up(partials, [sums])
    _gates(gates.gates_kernel, call, choice.gates, sums, (post, comb), pre)
    _weigh(weigh.collapse_kernel, choice.weigh, cdiv(D, choice.weigh.columns), (x, collapsed), pre)
    return post, comb, collapsed, sums


@planned
@rehearsed
def collapse_backward(
    call: Collapse, fn_learns: bool, sums: Tensor, dpost: Tensor, dcomb: Tensor, dcollapsed: Tensor
) -> Gradients:
    """fn's gradient is flat."""
    x, (*shape, N, D), choice = call.streams, call.streams.shape, _choose(call.streams)
    dx, dbase, dscale = map(allocate_like, (x, call.base, call.scale))
    pre, dpre, dsums = (_floats(x, call.tokens, width) for width in (N, N, call.slots))
    _weigh(weigh.pre_backward_kernel, choice.weigh_backward, 1, (x, dcollapsed), dpre)

    programs = cdiv(call.tokens, choice.gates.rows)
    dbases, dscales = partials_for(x, programs, 1, len(dbase)), partials_for(x, programs, 1, 3)
    ours = dpre, pre, dsums, dbases, dscales
    _gates(gates.gates_backward_kernel, call, choice.gates, sums, (dpost, dcomb), *ours)
    add_up(dbases, [dbase])
    add_up(dscales, [dscale])

    tiles, rows = choice.project_backward, rows_of(shape, (x, dcollapsed, dx))
    dfn = allocate(call.fn, call.fn.numel()) if fn_learns else None
    partials = partials_for(x, tiles.parts, 1, call.fn.numel()) if fn_learns else None
    launch(
        project.project_backward_kernel,
        (N * cdiv(D, tiles.columns), tiles.parts),
        *(*rows.tensors, *map(strided, (call.fn, pre, dsums, partials)), rows.total, rows.sizes, D),
        *(N, call.slots, tiles.rows, tiles.columns, tiles.stages),
        num_warps=tiles.warps,
    )
    if partials is not None:
        add_up(partials, [dfn])
    return dx, dfn, dbase, dscale


@planned
def mix(call: Mix) -> Tensor:
    out, tiles = allocate_like(call.streams), _choose(call.streams).weigh
    _weigh(weigh.mix_kernel, tiles, cdiv(out.shape[-1], tiles.columns), (*call.inputs, out))
    return out


@planned
def mix_backward(call: Mix, dout: Tensor) -> Gradients:
    grads, tiles = tuple(map(allocate_like, call.inputs)), _choose(call.streams).weigh_backward
    _weigh(weigh.mix_backward_kernel, tiles, 1, (*call.inputs, dout, *grads))
    return grads


def _choose(streams: Tensor) -> configs.Choice:
    N, D = streams.shape[-2:]
    return configs.choose(streams.numel() // (N * D), N, D, streams.dtype, gpu_of(streams))


def _floats(like: Tensor, *shape: int) -> Tensor:
    return allocate(like, *shape, dtype=torch.float32)


def _gates(
    kernel: Any,
    call: Collapse,
    tiles: configs.Tiles,
    sums: Tensor,
    tensors: tuple[Tensor, ...],
    *ours: Tensor,
) -> None:
    """`tensors` have the streams' first axes, and `ours` do not."""
    *shape, N, D = call.streams.shape
    rows = rows_of(shape, tensors)
    launch(
        kernel,
        (cdiv(rows.total, tiles.rows),),
        *(*rows.tensors, *map(strided, ours), Strided(sums, (call.slots, 1))),
        *(strided(call.base), strided(call.scale), rows.total, rows.sizes, N * D),
        *(call.iterations, call.eps, call.norm_eps, N, tiles.rows),
        num_warps=tiles.warps,
    )


def _weigh(
    kernel: Any, tiles: configs.Tiles, across: int, tensors: tuple[Tensor, ...], *ours: Tensor
) -> None:
    """`across` programs share a token. The first of `tensors` is the streams."""
    *shape, N, D = tensors[0].shape
    rows = rows_of(shape, tensors)
    launch(
        kernel,
        (cdiv(rows.total, tiles.rows) * across,),
        *(*rows.tensors, *map(strided, ours), rows.total, rows.sizes, D),
        *(N, tiles.rows, tiles.columns),
        num_warps=tiles.warps,
    )
