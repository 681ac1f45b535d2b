"""The loss in plain PyTorch, a chunk of tokens at a time, with every product in float32."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mixkern._core.autograd import Gradients, Needs
from mixkern._core.checks import wide
from mixkern._core.portable import block_elements, runs
from mixkern.ops.cross_entropy.inputs import Loss

LOGITS = 1 << 26  # in a chunk; every chunk reads the whole weight


def sweep(call: Loss, needs: Needs, dlosses: Tensor | None) -> tuple[Tensor, Gradients]:
    dtype, V = wide(call.hidden.dtype), len(call.weight)
    losses = call.hidden.new_zeros(len(call.labels), dtype=dtype)
    grads: list[Any] = [
        x.new_zeros(x.shape, dtype=dtype) if x is not None and wanted else None
        for x, wanted in zip(call.inputs, needs, strict=True)
    ]
    dhidden, dweight, dbias, dlow, dup = grads
    products = [(call.hidden, call.weight, dhidden, dweight)]
    if call.low is not None and call.up is not None:
        products.append((call.low, call.up, dlow, dup))
    for rows in _chunks(call):
        counted = (call.labels[rows] != call.ignore_index)[:, None]
        xs = [x[rows].to(dtype).where(counted, 0) for x, *_ in products]
        logits = losses.new_zeros(len(rows), V)
        for x, (_, w, _, _) in zip(xs, products, strict=True):
            for part in _parts(w):
                logits[:, part].addmm_(x, w[part].to(dtype).T)
        losses[rows] = _losses(call, logits, rows, dlosses)
        for x, (_, w, dx, dw) in zip(xs, products, strict=True):
            if dx is not None:
                dx[rows] = sum(logits[:, part] @ w[part].to(dtype) for part in _parts(w))
            if dw is not None:
                dw.addmm_(logits.T, x)
        if dbias is not None:
            dbias += logits.sum(0)
    return losses, tuple(grads)


def _chunks(call: Loss) -> Iterator[Tensor]:
    """The tokens' numbers. Only the CPU can leave out ignored ones without waiting for a device."""
    tokens = torch.arange(len(call.labels), device=call.labels.device)
    if tokens.is_cpu:
        tokens = tokens[call.labels != call.ignore_index]
    return (tokens[run] for run in runs(0, len(tokens), LOGITS // len(call.weight)))


def _parts(w: Tensor) -> Iterator[slice]:
    """Runs of the vocabulary, so that the weight is never widened whole."""
    return runs(0, len(w), block_elements(w) // max(w.shape[1], 1))


def _losses(call: Loss, logits: Tensor, rows: Tensor, dlosses: Tensor | None) -> Tensor:
    """Given `dlosses`, this leaves their gradient in `logits`."""
    labels, V = call.labels[rows, None].long(), logits.shape[1]
    ignored, inside = labels == call.ignore_index, labels.clamp(0, V - 1)
    if call.bias is not None:
        logits += call.bias.to(logits.dtype)
    if call.softcap is None:
        logits *= call.scale
    else:
        slope = logits.mul_(call.scale / call.softcap).tanh_().square().neg_().add_(1)
        logits *= call.softcap
    logits -= logits.amax(1, keepdim=True)
    target = logits.gather(1, inside).where(inside == labels, torch.nan)
    if call.smoothing:
        target = (1 - call.smoothing) * target + call.smoothing * logits.mean(1, keepdim=True)
    total = logits.exp_().sum(1, keepdim=True)
    if dlosses is not None:
        logits /= total
        logits.scatter_(1, inside, logits.gather(1, inside) - (1 - call.smoothing))
        if call.smoothing:
            logits -= call.smoothing / V
        if call.softcap is not None:
            logits *= slope
        factor = (dlosses[rows, None] * call.scale).where(inside == labels, torch.nan)
        logits *= factor.masked_fill(ignored, 0)
    return (total.log() - target).masked_fill(ignored, 0)[:, 0]
