"""The loss a chunk of tokens at a time: PyTorch's matrix products around one kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixkern._core.autograd import Gradients, Needs
from mixkern._core.portable import runs
from mixkern._device.gpu import gpu_of
from mixkern.ops.cross_entropy.inputs import Loss
from mixkern.ops.cross_entropy.kernels import configs, softmax

FLOAT16_PEAK = 2.0**14  # the largest gradient of a logit, so that small ones do not underflow


class _Product(NamedTuple):
    """A term x · wᵀ of the logits, and room for the gradients that are needed."""

    x: Tensor
    w: Tensor
    dx: Tensor | None
    dw: Tensor | None


def sweep(call: Loss, needs: Needs, dlosses: Tensor | None) -> tuple[Tensor, Gradients]:
    hidden, tokens, V = call.hidden, len(call.labels), len(call.weight)
    plain = call.bias is None and call.softcap is None and not call.smoothing
    tiles = configs.choose(tokens, V, hidden.element_size(), plain, gpu_of(hidden))
    half, counted = hidden.dtype == torch.float16, call.labels != call.ignore_index
    dx_dtype = torch.float32 if half else hidden.dtype
    dw_dtype = torch.float32 if tokens > configs.NARROW_CHUNKS * tiles.chunk else dx_dtype
    dtypes = dx_dtype, dw_dtype, torch.float32, dx_dtype, torch.float32
    grads: list[Any] = [
        x.new_empty(x.shape, dtype=dtype) if x is not None and wanted else None
        for x, dtype, wanted in zip(call.inputs, dtypes, needs, strict=True)
    ]
    dhidden, dweight, dbias, dlow, dup = grads
    products = [_Product(hidden, call.weight, dhidden, dweight)]
    if call.low is not None and call.up is not None:  # the smaller term is the one rounded twice
        products.insert(0, _Product(call.low, call.up, dlow, dup))
    if dbias is not None:
        dbias.zero_()
    factors = unit = None
    if dlosses is not None:
        factors = (dlosses * call.scale).where(counted, 0)
        if half:
            unit = factors.abs().amax().clamp(min=1e-30) / FLOAT16_PEAK
            factors /= unit

    call = call._replace(bias=None if call.bias is None else call.bias.contiguous())
    losses = hidden.new_empty(tokens, dtype=torch.float32)
    buffer = hidden.new_empty(tiles.chunk, tiles.pitch)
    for rows in runs(0, tokens, tiles.chunk):
        logits = buffer[: rows.stop - rows.start, :V]
        for product in products:
            for part in _parts(V):
                _multiply(
                    logits[:, part], product.x[rows], product.w[part].T, product is products[0]
                )
        softmax.losses_and_gradient(call, rows, logits, losses, factors, tiles)
        for product in products:
            _add_gradients(product, rows, logits, counted)
        if dbias is not None:
            dbias += logits.sum(0, dtype=torch.float32)
    return losses, tuple(g if g is None or unit is None else g.mul_(unit) for g in grads)


def _add_gradients(product: _Product, rows: slice, dlogits: Tensor, counted: Tensor) -> None:
    x, w, dx, dw = product
    parts = _parts(len(w))
    if dx is not None:
        for part in parts:
            _multiply(dx[rows], dlogits[:, part], w[part], part is parts[0])
    if dw is not None:
        x = x[rows].where(counted[rows, None], 0)  # padding may hold NaN
        for part in parts:
            _multiply(dw[part], dlogits[:, part].T, x, rows.start == 0)


def _parts(V: int) -> list[slice]:
    """cuBLAS's fast kernels want sizes that are multiples of 8, so the odd rest goes apart."""
    even = V - V % 8
    return [part for part in (slice(even, V), slice(0, even)) if part.stop > part.start]


def _multiply(out: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """out += a · b, or if this is its first term out = a · b."""
    beta = int(not first)
    if out.dtype != a.dtype and out.is_cuda:
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=beta, out=out)
    else:  # the interpreter's tensors are on the CPU, which has no `out_dtype`
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=beta)
