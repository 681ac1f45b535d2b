"""Attention as registered ops, with its choice of backend and its gradients."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.ops import distinct, first_order, needs_grad, register
from mixkern.ops.attention import portable, portable_packed
from mixkern.ops.attention.inputs import Packing, Rule, check_counts

MAX_DIM = 256
MAX_ROWS = 2**29  # the kernels add up to three such counts in int32


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    rule: Rule,
    packing: Packing | None,
    return_lse: bool,
    backend: str,
    hidden: Tensor | None = None,
) -> Any:
    """The output, or it and the lse, for checked 4-D arguments."""
    start, end, offset, left, right, scale, softcap = rule
    if scale <= 0:  # the kernels take a row's maximum before they scale it
        q, scale = q * (-1 if scale else 0), -scale or 1.0
    cu_q, cu_k, longest = packing or (None, None, None)
    # A schema has no union of int and tensor, so each bound takes one argument of each kind.
    tensors = (
        q,
        k,
        v,
        sinks,
        bias,
        _if_tensor(start),
        _if_tensor(end),
        _if_tensor(offset),
        cu_q,
        cu_k,
        hidden,
    )
    numbers = _if_int(start), _if_int(end), _if_int(offset), longest, left, right, scale, softcap
    if not needs_grad(q, k, v, sinks, bias):
        results = _forward(*tensors, *numbers, backend)
        return results if return_lse else results[0]
    return _Attention.apply(*distinct(*tensors), *numbers, backend, return_lse)


def _if_tensor(bound: int | Tensor | None) -> Tensor | None:
    return bound if isinstance(bound, Tensor) else None


def _if_int(bound: int | Tensor | None) -> int | None:
    return None if isinstance(bound, Tensor) else bound


def _either(tensor: Tensor | None, number: int | None) -> Any:
    return number if tensor is None else tensor.contiguous()


def _packing(cu_q: Tensor | None, cu_k: Tensor | None, longest: int | None) -> Packing | None:
    if cu_q is None or cu_k is None:
        return None
    check_counts(cu_q, cu_k)  # for a compiled call
    # A launcher that gets one tensor twice has no plan, so the second is made an alias.
    return Packing(cu_q.contiguous(), cu_k.contiguous().detach(), longest)


def _hide(k: Tensor, v: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Keys and values with zeros at these indices, lest they be NaN, and a bias that hides them."""
    Tk = k.shape[1]
    hidden = hidden.long()
    hidden = hidden.where((hidden >= 0) & (hidden < Tk), Tk)  # wild ones go to a spare slot
    mask = k.new_zeros(Tk + 1, dtype=torch.bool).index_fill_(0, hidden, True)[:Tk]
    k, v = (x.masked_fill(mask[:, None, None], 0) for x in (k, v))
    return k, v, k.new_zeros(1, 1, 1, Tk).masked_fill_(mask, -torch.inf)


def kernel_limit(rows: int, Tk: int, D: int, Dv: int) -> str | None:
    """Why the kernels cannot take these sizes, if they cannot. `rows` is B × Tq × Hq."""
    if D > MAX_DIM or Dv > MAX_DIM:
        return f"its kernels take head sizes up to {MAX_DIM}, not {max(D, Dv)}"
    if rows > MAX_ROWS or Tk > MAX_ROWS:
        return f"its kernels take B × Tq × Hq and Tk up to {MAX_ROWS:,}"
    return None


def _on_kernels(backend: str, q: Tensor, v: Tensor, packing: Packing | None) -> bool:
    (B, Tq, Hq, D), (_, Tk, _, Dv) = q.shape, v.shape
    limit = kernel_limit(B * Tq * Hq, Tk, D, Dv)
    return use_kernels("attention" if packing is None else "attention_varlen", backend, q, limit)


@functools.cache
def _kernels() -> ModuleType:
    from mixkern.ops.attention.kernels import launch

    return launch


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    B, Tq, Hq, _D = q.shape
    return q.new_empty(B, Tq, Hq, v.shape[3]), q.new_empty(B, Hq, Tq, dtype=wide(q.dtype))


@register("attention", fake=_empty_results)
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
    offsets: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    hidden: Tensor | None,
    start: int | None,
    end: int | None,
    offset: int | None,
    longest: int | None,
    left: int,
    right: int,
    scale: float,
    softcap: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    bounds = _either(starts, start), _either(ends, end), _either(offsets, offset)
    rule, packing = Rule(*bounds, left, right, scale, softcap), _packing(cu_q, cu_k, longest)
    if hidden is not None and hidden.numel():
        k, v, bias = _hide(k, v, hidden)
    if _on_kernels(backend, q, v, packing):
        return _kernels().forward(q, k, v, _either(sinks, None), bias, rule, packing)
    if packing is not None:
        return portable_packed.forward(q, k, v, sinks, bias, rule, packing)
    return portable.forward(q, k, v, sinks, bias, rule)


def _empty_gradients(
    dout: Tensor,
    dlse: Tensor | None,
    bias_grad: bool,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    *_: Any,
) -> tuple[Tensor, ...]:
    dsinks = q.new_empty(0) if sinks is None else sinks.new_empty(sinks.shape)
    dbias = q.new_empty(0) if bias is None else bias.new_empty(bias.shape if bias_grad else 0)
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), dsinks, dbias


@register("attention_backward", fake=_empty_gradients)
def _backward(
    dout: Tensor,
    dlse: Tensor | None,
    bias_grad: bool,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
    offsets: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    hidden: Tensor | None,
    start: int | None,
    end: int | None,
    offset: int | None,
    longest: int | None,
    left: int,
    right: int,
    scale: float,
    softcap: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    bounds = _either(starts, start), _either(ends, end), _either(offsets, offset)
    rule, packing = Rule(*bounds, left, right, scale, softcap), _packing(cu_q, cu_k, longest)
    if hidden is not None and hidden.numel():
        k, v, bias = _hide(k, v, hidden)
    if q.numel() == 0 or k.numel() == 0:
        packing = None  # no query sees a key, so only the sinks get a gradient
    elif _on_kernels(backend, q, v, packing):
        inputs = q, k, v, _either(sinks, None), bias
        return _kernels().backward(dout, dlse, out, lse, *inputs, rule, packing, bias_grad)
    dlse = torch.zeros_like(lse) if dlse is None else dlse
    if packing is not None:
        return portable_packed.backward(dout, dlse, q, k, v, sinks, bias, rule, packing)
    return portable.backward(dout, dlse, q, k, v, sinks, bias, rule, bias_grad)


class _Attention(torch.autograd.Function):
    """Takes the forward op's arguments, of which 11 are tensors, and then `return_lse`."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        out, lse = _forward(*args[:-1])
        ctx.save_for_backward(out, lse, *args[:11])
        ctx.options = args[11:-1]
        return (out, lse) if args[-1] else out

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        grads = _backward(dout, dlse, wanted[4], *ctx.saved_tensors, *ctx.options)
        return tuple(grads[i] if wants else None for i, wants in enumerate(wanted))
