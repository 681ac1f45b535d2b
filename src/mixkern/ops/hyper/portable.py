"""A hyper-connection in plain PyTorch, a block of tokens at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixkern._core.autograd import Gradients
from mixkern._core.checks import wide
from mixkern._core.portable import as_rows, block_elements, runs
from mixkern.ops.hyper.inputs import Collapse, Mix


class _Gates(NamedTuple):
    factor: Tensor  # 1 over the root mean square
    projected: Tensor
    scales: Tensor  # one for each logit
    pre: Tensor  # the sigmoid alone, as post is
    post: Tensor
    shares: Tensor  # the softmax
    steps: list[tuple[int, Tensor, Tensor]]  # Sinkhorn's: the axis, the divisor and the result


def blanks(call: Collapse) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Room for post, comb, the collapsed streams and the sums."""
    x, (*shape, N, D), dtype = call.streams, call.streams.shape, wide(call.streams.dtype)
    post, comb = x.new_empty(*shape, N, dtype=dtype), x.new_empty(*shape, N, N, dtype=dtype)
    return post, comb, x.new_empty(*shape, D), x.new_zeros(call.tokens * call.slots, dtype=dtype)


def collapse(call: Collapse) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    post, comb, collapsed, flat = blanks(call)
    sums, fn, M = flat.view(-1, call.slots), call.fn.to(flat.dtype), len(call.fn)
    for rows, x in _blocks(call.streams):
        sums[rows, :M], sums[rows, M] = x.flatten(1) @ fn.T, x.square().sum((1, 2))
        gates = _gates(call, sums[rows])
        as_rows(post)[rows], as_rows(comb, 2)[rows] = 2 * gates.post, gates.steps[-1][2]
        as_rows(collapsed)[rows] = ((gates.pre + call.eps)[..., None] * x).sum(1)
    return post, comb, collapsed, flat


def collapse_backward(
    call: Collapse, fn_learns: bool, sums: Tensor, dpost: Tensor, dcomb: Tensor, dcollapsed: Tensor
) -> Gradients:
    sums, fn, N = sums.view(-1, call.slots), call.fn.to(sums.dtype), call.streams.shape[-2]
    dx, dfn = call.streams.new_empty(call.streams.shape), fn.new_zeros(fn.shape)
    dbase, dscales = fn.new_zeros(len(fn)), fn.new_zeros(len(fn))
    given = call.streams, dpost[..., None], dcomb, dcollapsed[..., None, :]
    for rows, x, dposts, grad, dout in _blocks(*given):
        factor, projected, scales, pre, post, shares, steps = _gates(call, sums[rows])
        for axis, divisor, result in reversed(steps):
            grad = (grad - (grad * result).sum(axis, keepdim=True)) / divisor
        parts = [
            (dout * x).sum(2) * pre * (1 - pre),
            2 * dposts[..., 0] * post * (1 - post),
            (shares * (grad - (grad * shares).sum(2, keepdim=True))).flatten(1),
        ]
        dlogits = torch.cat(parts, 1)
        dbase += dlogits.sum(0)
        dscales += (dlogits * projected).sum(0)
        dsums = dlogits * scales * factor
        along = (dsums * projected).sum(1, keepdim=True) * factor / max(fn.shape[1], 1)
        through = (dsums @ fn - along * x.flatten(1)).view(x.shape)
        as_rows(dx, 2)[rows] = through + (pre + call.eps)[..., None] * dout
        if fn_learns:
            dfn.addmm_(dsums.T, x.flatten(1))
    return dx, dfn, dbase, torch.stack([x.sum() for x in dscales.split([N, N, N * N])])


def mix(call: Mix) -> Tensor:
    out = call.streams.new_empty(call.streams.shape)
    for rows, x, branch, post, comb in _blocks(*_matrices(call)):
        as_rows(out, 2)[rows] = comb.mT @ x + post * branch
    return out


def mix_backward(call: Mix, dout: Tensor) -> Gradients:
    dx, dbranch, dpost, dcomb = (x.new_empty(x.shape) for x in call.inputs)
    for rows, x, branch, post, comb, grad in _blocks(*_matrices(call), dout):
        as_rows(dx, 2)[rows], as_rows(dcomb, 2)[rows] = comb @ grad, x @ grad.mT
        as_rows(dbranch)[rows], as_rows(dpost)[rows] = (post * grad).sum(1), (branch * grad).sum(2)
    return dx, dbranch, dpost, dcomb


def _gates(call: Collapse, sums: Tensor) -> _Gates:
    N, (M, width) = call.streams.shape[-2], call.fn.shape
    sizes = [N, N, N * N]
    factor = (sums[:, M, None] / max(width, 1) + call.norm_eps).rsqrt()
    projected = sums[:, :M] * factor
    scales = torch.cat([x.expand(n) for x, n in zip(call.scale.to(sums), sizes, strict=True)])
    pre, post, comb = (projected * scales + call.base.to(sums)).split(sizes, 1)
    shares = comb.unflatten(1, (N, N)).softmax(2)
    comb, steps = shares + call.eps, []
    for axis in [1] + [2, 1] * (call.iterations - 1):
        divisor = comb.sum(axis, keepdim=True) + call.eps
        comb = comb / divisor
        steps.append((axis, divisor, comb))
    return _Gates(factor, projected, scales, pre.sigmoid(), post.sigmoid(), shares, steps)


def _matrices(call: Mix) -> tuple[Tensor, ...]:
    return call.streams, call.branch[..., None, :], call.post[..., None], call.comb


def _blocks(*tensors: Tensor) -> Iterator[tuple[Any, ...]]:
    """Some tokens, and each tensor's matrices for them, in the first one's wide dtype."""
    flat = [as_rows(x, 2) for x in tensors]
    count, N, D = flat[0].shape
    for rows in runs(0, count, block_elements(flat[0]) // max(N * D, 1)):
        yield rows, *(x[rows].to(wide(flat[0].dtype)) for x in flat)
