"""Attention on PyTorch's fused CPU kernel, which takes whole rectangles and causal triangles.

Both passes return None for a call that the kernel would not compute exactly.
"""

from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.checks import wide
from mixkern._core.masks import FAR
from mixkern._core.portable import widened
from mixkern._versions.torch import cpu_attention, cpu_attention_backward
from mixkern.ops.attention.inputs import Rule

# The backward kernel rounds the logits anew, so its error grows with them. These keep it in bounds.
MAX_LSE, MAX_LSE_16 = 64, 4096


class Part(NamedTuple):
    """Batch rows with the same bounds. Queries before `first` see no key."""

    batch: slice
    first: int
    pieces: list[tuple[slice, bool]]  # keys, and whether the i-th query sees only up to the i-th


def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, rule: Rule
) -> tuple[Tensor, Tensor] | None:
    if (parts := _parts(q, v, rule)) is None:
        return None
    B, Tq, Hq, _ = q.shape
    if len(parts) == 1 and parts[0].batch.stop - parts[0].batch.start == B and not parts[0].first:
        if (found := _attend(q, k, v, parts[0].pieces, rule.scale)) is None:
            return None
        out, lse = found
    else:
        out = q.new_zeros(B, Tq, Hq, v.shape[3])
        lse = q.new_full((B, Hq, Tq), -torch.inf, dtype=wide(q.dtype))
        for batch, first, pieces in parts:
            if (found := _attend(q[batch, first:], k[batch], v[batch], pieces, rule.scale)) is None:
                return None
            out[batch, first:], lse[batch, :, first:] = found
    if sinks is not None:
        sink = sinks.to(lse.dtype)[:, None]
        finite = lse.clamp(min=torch.finfo(lse.dtype).min)  # the sink may be −inf too
        out = out * (finite - sink).sigmoid_().mT[..., None]
        lse = torch.logaddexp(lse, sink)
    (out,) = widened(q.dtype, out)
    # Autograd would refuse to let a caller write to a view that was made here.
    return out.contiguous().detach(), lse.contiguous().detach()


def backward(
    dout: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, rule: Rule
) -> list[Tensor] | None:
    """Gradients of q, k and v, for a call without sinks."""
    if (parts := _parts(q, v, rule)) is None:
        return None
    dtype = wide(q.dtype)  # the kernel would add up 16-bit gradients in 16 bits
    D, Dv = q.shape[3], v.shape[3]
    totals: list[Tensor] = []
    for batch, first, pieces in parts:
        rows, own_lse = (batch, slice(first, None)), lse[batch, :, first:]
        if not own_lse.abs().max() <= (MAX_LSE if q.dtype == dtype else MAX_LSE_16):
            return None
        d_mixed, queries, mixed = (_heads_first(x[rows], dtype, D) for x in (dout, q, out))
        for keys, causal in pieces:
            seen = (_heads_first(x[batch, keys], dtype, D) for x in (k, v))
            found = cpu_attention_backward(
                d_mixed, queries, *seen, mixed, own_lse, 0.0, causal, scale=rule.scale
            )
            grads = [x.transpose(1, 2) for x in (*found[:2], found[2][..., :Dv])]
            if grads[0].shape == q.shape and grads[1].shape == k.shape:
                return [x.to(q.dtype).contiguous() for x in grads]
            totals = totals or [x.new_zeros(x.shape, dtype=dtype) for x in (q, k, v)]
            for total, place, x in zip(totals, (rows, *[(batch, keys)] * 2), grads, strict=True):
                total[place].add_(x)
    return [x.to(q.dtype) for x in totals] or None


def _parts(q: Tensor, v: Tensor, rule: Rule) -> list[Part] | None:
    (B, Tq, _, D), (_, Tk, _, Dv) = q.shape, v.shape
    if not q.is_cpu or rule.softcap or rule.scale <= 0 or not Dv <= D <= 2 * Dv or not q.numel():
        return None
    if not torch.backends.cuda.flash_sdp_enabled():  # it is the CPU kernel's switch too
        return None
    bounds = (x.tolist() if isinstance(x, Tensor) else [x] * B for x in rule[:3])
    parts, stop = [], 0
    for (start, end, offset), alike in groupby(zip(*bounds, strict=True)):
        batch = slice(stop, stop := stop + len([*alike]))
        end = min(max(end, 0), Tk)
        offset = end - Tq if offset is None else min(max(offset, -FAR), FAR)
        start, end = max(start, 0, offset - rule.left), min(end, offset + Tq + rule.right)
        if start >= end:
            continue
        if offset + Tq - 1 - rule.left > start:  # the window hides keys from later queries
            return None
        diagonal = offset + rule.right  # the first query's last key
        if diagonal >= end - 1:
            pieces = [(slice(start, end), False)]
        elif diagonal <= start:
            pieces = [(slice(start, end), True)]
        else:
            pieces = [(slice(start, diagonal), False), (slice(diagonal, end), True)]
        parts.append(Part(batch, max(start - diagonal, 0), pieces))
    return parts


def _attend(
    q: Tensor, k: Tensor, v: Tensor, pieces: list[tuple[slice, bool]], scale: float
) -> tuple[Tensor, Tensor] | None:
    (B, Tq, Hq, D), (_, Tk, Hkv, Dv) = q.shape, v.shape
    # Few CPUs have float16 products, and the kernel's stand-in for them is slow.
    dtype = torch.float32 if q.dtype == torch.float16 else q.dtype
    q = q.contiguous()  # the output takes its strides
    # One token's heads stand as the queries of their KV head, which then reads its keys once.
    (queries,) = widened(dtype, q.view(B, Hkv, -1, D) if Tq == 1 else q.transpose(1, 2))
    results = []
    for keys, causal in pieces:
        own_k, own_v = (k, v) if keys.stop - keys.start == Tk else (k[:, keys], v[:, keys])
        own_k, own_v = _heads_first(own_k, dtype, D), _heads_first(own_v, dtype, D)
        out, lse = cpu_attention(queries, own_k, own_v, 0.0, causal, scale=scale)
        if not lse.all():  # it gives 0 for a row of −inf, and for a short row of NaN
            return None
        out = out if Dv == D else out[..., :Dv]
        results.append((out, lse))
    if Tq == 1:
        return out.reshape(B, 1, Hq, Dv), lse.reshape(B, Hq, 1)
    if len(results) == 2:
        before, lse_before = results[0]
        share = (lse_before - lse).sigmoid_()[..., None]
        out = (out * (lse - lse_before).sigmoid_()[..., None]).addcmul_(before, share)
        lse = torch.logaddexp(lse, lse_before)
    return out.transpose(1, 2), lse


def _heads_first(x: Tensor, dtype: torch.dtype, D: int) -> Tensor:
    """The kernel takes each head for a matrix with contiguous rows of D, and does not check."""
    (x,) = widened(dtype, x)  # first, since the copy of an overlapping view may have any layout
    if x.shape[3] < D:
        x = F.pad(x, (0, D - x.shape[3]))
    if x.stride(3) != 1 or x.stride(1) < D:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.transpose(1, 2)
