"""The torch backend for a packed row: one sequence at a time. It reads the offsets on the host."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from mixkern._core.checks import wide
from mixkern.ops.attention import portable
from mixkern.ops.attention.inputs import Packing, Rule
from mixkern.ops.attention.portable_dropout import Words


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    rule: Rule,
    packing: Packing,
    words: Words | None,
) -> tuple[Tensor, Tensor]:
    """`bias` is (1, 1, 1, Tk)."""
    _, T, Hq, _ = q.shape
    out, lse = q.new_zeros(1, T, Hq, v.shape[3]), q.new_zeros(1, Hq, T, dtype=wide(q.dtype))
    for rows, keys, own in _sequences(rule, packing, T, k.shape[1]):
        inputs = q[:, rows], k[:, keys], v[:, keys], sinks
        own_bias, own_words = _cut(bias, words, rows, keys)
        out[:, rows], lse[:, :, rows] = portable.forward(*inputs, own_bias, own, own_words)
    return out, lse


def backward(
    dout: Tensor,
    dlse: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    rule: Rule,
    packing: Packing,
    words: Words | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    wide_sinks = None if sinks is None else sinks.to(wide(q.dtype))
    dsinks = q.new_empty(0) if wide_sinks is None else torch.zeros_like(wide_sinks)
    for rows, keys, own in _sequences(rule, packing, q.shape[1], k.shape[1]):
        results = dout[:, rows], dlse[:, :, rows], out[:, rows], lse[:, :, rows]
        inputs = q[:, rows], k[:, keys], v[:, keys], wide_sinks
        own_bias, own_words = _cut(bias, words, rows, keys)
        grads = portable.backward(*results, *inputs, own_bias, own, False, own_words)
        dq[:, rows], dk[:, keys], dv[:, keys] = grads[:3]
        dsinks += grads[3]
    return dq, dk, dv, dsinks if sinks is None else dsinks.to(sinks.dtype), q.new_empty(0)


def _cut(
    bias: Tensor | None, words: Words | None, rows: slice, keys: slice
) -> tuple[Tensor | None, Words | None]:
    return (
        None if bias is None else bias[..., keys],
        None if words is None else words.cut(rows, keys),
    )


def _sequences(
    rule: Rule, packing: Packing, Tq: int, Tk: int
) -> Iterator[tuple[slice, slice, Rule]]:
    """Each sequence's queries, keys and rule. The padding comes last, with no keys."""
    q_offsets = packing.cu_q.clamp(0, Tq).tolist()
    k_offsets = packing.cu_k.clamp(0, Tk).tolist()
    runs = zip(pairwise([*q_offsets, Tq]), pairwise([*k_offsets, 0]), strict=True)
    for (first, stop), (first_key, key_stop) in runs:
        keys = max(key_stop - first_key, 0)
        if first < stop:
            own = rule._replace(kv_start=0, kv_end=keys, q_offset=keys - (stop - first))
            yield slice(first, stop), slice(first_key, first_key + keys), own
