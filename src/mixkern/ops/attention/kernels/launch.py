"""Attention's two passes, each on the kernels that `configs` picks."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.cache import entry
from mixkern._device.gpu import cdiv, gpu_of, tma_ready
from mixkern._device.plans import allocate, allocate_like, planned, rehearsed
from mixkern.ops.attention.inputs import Dropout, Packing, Rule
from mixkern.ops.attention.kernels import backward as triton_backward
from mixkern.ops.attention.kernels import (
    configs,
    cudnn,
    hopper_backward,
    hopper_forward,
    hopper_wide,
)
from mixkern.ops.attention.kernels import forward as triton_forward
from mixkern.ops.attention.kernels.backward_bias import bias_gradient
from mixkern.ops.attention.kernels.backward_rows import prepare
from mixkern.ops.attention.paged.inputs import Cache
from mixkern.ops.attention.paged.kernels import decode


def suits_cudnn(q: Tensor, v: Tensor, rule: Rule, backward: bool) -> bool:
    """For a call with nothing but a rule. A replay keeps the answer, so only shapes decide it."""
    (B, T, Hq, D), (_, Tk, Hkv, Dv) = q.shape, v.shape
    if T % configs.CUDNN_STEP or Tk != T or rule.softcap or {*map(type, rule[:3])} != {int}:
        return False
    if rule[:3] != (0, T, 0) or rule.left < T - 1 or 0 < rule.right < T - 1:
        return False
    problem = configs.Plain(B, T, Hq, Hq // Hkv, D, Dv, q.element_size(), rule.right == 0)
    known = entry(suits_cudnn, problem, q.get_device(), backward)
    if known.value is None:
        known.value = configs.prefer_cudnn(problem, gpu_of(q), backward)
    return known.value


def forward_on_cudnn(q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    if cudnn.takes(rule, q, k, v):
        return cudnn.forward(q, k, v, rule)
    return forward(q, k, v, None, None, rule, None, None)


def backward_on_cudnn(
    dout: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, rule: Rule
) -> list[Tensor]:
    dout, out, lse = dout.contiguous(), out.contiguous(), lse.contiguous()
    if cudnn.takes(rule, q, k, v, dout, out):
        return cudnn.backward(dout, out, lse, q, k, v, rule)
    return [*backward(dout, None, out, lse, q, k, v, None, None, rule, None, None, False)[:3]]


@planned
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    rule: Rule,
    packing: Packing | None,
    dropout: Dropout | None,
) -> tuple[Tensor, Tensor]:
    B, Tq, Hq, _ = q.shape
    out, lse = allocate(q, B, Tq, Hq, v.shape[3]), allocate(q, B, Hq, Tq, dtype=torch.float32)
    if B * Tq * Hq == 0:
        return out, lse
    kernel, tiles, _ = configs.choose(_problem(q, k, v, bias, rule, packing, dropout), gpu_of(q))
    if kernel == "decode":
        decode.attend(q, Cache(k, v), sinks, rule, out, lse)
    elif kernel == "hopper":
        hopper_forward.forward(q, k, v, sinks, rule, packing, dropout, out, lse, tiles)
    elif kernel == "wide":
        hopper_wide.forward(q, k, v, sinks, rule, packing, dropout, out, lse, tiles)
    else:
        triton_forward.forward(q, k, v, sinks, bias, rule, packing, dropout, out, lse, tiles)
    return out, lse


def backward(
    dout: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    rule: Rule,
    packing: Packing | None,
    dropout: Dropout | None,
    bias_grad: bool,
    deterministic: bool = False,
) -> tuple[Any, ...]:
    """Gradients of q, k, v, sinks and bias, for a call that has queries and keys.

    Those of sinks and bias may be None.
    """
    dout, dlse = dout.contiguous(), None if dlse is None else dlse.contiguous()
    inputs = dout, dlse, out.contiguous(), lse.contiguous(), q, k, v, sinks, bias
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    options = rule, packing, dropout, bias_grad, deterministic
    dq, dk, dv, dsinks, dbias = _partial_gradients(*inputs, *options)
    if dk.shape[2] > k.shape[2]:
        dk, dv = (x.unflatten(2, (k.shape[2], -1)).sum(3) for x in (dk, dv))
    if sinks is not None:
        dsinks = dsinks.sum(0).to(sinks.dtype)
    if bias is not None and bias_grad:
        dbias = dbias.sum_to_size(bias.shape).to(bias.dtype)
    return dq, dk, dv, dsinks, dbias


@planned
@rehearsed
def _partial_gradients(
    dout: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    rule: Rule,
    packing: Packing | None,
    dropout: Dropout | None,
    bias_grad: bool,
    deterministic: bool,
) -> tuple[Any, ...]:
    (B, Tk, Hkv, Dv), D = v.shape, q.shape[3]
    problem = _problem(q, k, v, bias, rule, packing, dropout, dout)
    kernel, tiles, head_splits = configs.choose(problem, gpu_of(q), True, deterministic)

    summed_dim = tiles.dim if kernel == "hopper" and tiles.sums_dq else 0
    delta, dsinks, sums = prepare(out, dout, lse, dlse, sinks, summed_dim)
    norm = None if bias is None else allocate_like(lse)
    saved = triton_backward.Saved(q, k, v, sinks, bias, dout, lse, delta, norm)
    heads = Hkv * head_splits
    grads = allocate_like(q), allocate(k, B, Tk, heads, D), allocate(v, B, Tk, heads, Dv)
    if kernel == "hopper":
        hopper_backward.backward(saved, rule, packing, dropout, grads, sums, tiles)
    elif kernel == "wide":
        hopper_wide.backward(saved, rule, packing, dropout, grads, tiles)
    else:
        triton_backward.backward(saved, rule, packing, dropout, grads, tiles)
    if bias is None or not bias_grad:
        return *grads, dsinks, None
    return *grads, dsinks, bias_gradient(bias, saved, rule, dropout, tiles)


def _problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    rule: Rule,
    packing: Packing | None,
    dropout: Dropout | None,
    *others: Tensor,
) -> configs.Problem:
    (B, queries, Hq, D), (_, length, Hkv, Dv) = q.shape, v.shape
    Tq, Tk = queries, length
    if packing is not None:
        count = len(packing.cu_q) - 1 or 1
        Tq, Tk = cdiv(Tq, count), min(packing.longest_k or cdiv(Tk, count), Tk)
    group, window = Hq // Hkv, rule.left + rule.right + 1
    keys = min(window, Tk)
    # A small call is spared the microseconds that `tma_ready` takes.
    large = B * queries * Hq * keys >= configs.HOPPER_LOGITS
    tiled = large and all(map(tma_ready, (q, k, v, *others)))
    return configs.Problem(
        B * Hkv, length, Tq * group, group, keys, window < Tk, D, Dv, q.element_size(),
        bias is not None, packing is not None, dropout is not None, tiled,
    )  # fmt: skip
