"""Attention's registered ops, and its autograd."""

import functools
from itertools import compress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mixkern._core.autograd import (
    Needs,
    Tensors,
    differentiable,
    empty_gradients,
)
from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.ops import define_op
from mixkern._core.tracing import step
from mixkern.ops.attention import portable, portable_packed
from mixkern.ops.attention.inputs import Attention, Packing, Rule, check_counts
from mixkern.ops.attention.portable_dropout import words_of

MAX_DIM = 512
MAX_FLOAT32_DIM = 256  # wider tiles spill, and the backward pass's overflow shared memory
MAX_ROWS = 2**29  # the kernels add up to three such counts in int32


def attend(call: Attention, backend: str, hidden: Tensor | None, return_lse: bool) -> Any:
    """The output, or it and the lse."""
    if (scale := call.rule.scale) <= 0:  # the kernels take a row's maximum before they scale it
        q, rule = call.q * (-1 if scale else 0), call.rule._replace(scale=-scale or 1.0)
        call = call._replace(q=q, rule=rule)
    return _attention(call.inputs, call, backend, hidden, return_lse)


def _prepared(call: Attention, hidden: Tensor | None) -> tuple[Any, ...]:
    """All fields but dropout, with the short vectors contiguous and the hidden keys masked."""
    q, k, v, sinks, bias, rule, packing, _, _ = call
    if not (type(rule.kv_start) is type(rule.kv_end) is type(rule.q_offset) is int):
        rule = Rule(*[x if x is None or type(x) in (int, float) else x.contiguous() for x in rule])  # type: ignore[arg-type,union-attr]
    if packing is not None:
        cu_q, cu_k, longest = packing
        check_counts(cu_q, cu_k)  # for a compiled call
        # A launcher that gets one tensor twice has no plan, so the second is made an alias.
        packing = Packing(cu_q.contiguous(), cu_k.contiguous().detach(), longest)
    if hidden is not None and hidden.numel():
        k, v, bias = _hide(k, v, hidden)
    return q, k, v, None if sinks is None else sinks.contiguous(), bias, rule, packing


def _hide(k: Tensor, v: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Keys and values with zeros at these indices, lest they be NaN, and a bias that hides them."""
    Tk = k.shape[1]
    hidden = hidden.long()
    hidden = hidden.where((hidden >= 0) & (hidden < Tk), Tk)  # wild ones go to a spare slot
    mask = k.new_zeros(Tk + 1, dtype=torch.bool).index_fill_(0, hidden, True)[:Tk]
    k, v = (x.masked_fill(mask[:, None, None], 0) for x in (k, v))
    return k, v, k.new_zeros(1, 1, 1, Tk).masked_fill_(mask, -torch.inf)


def _on_kernels(call: Attention, backend: str) -> bool:
    (B, Tq, Hq, D), (_, Tk, _, Dv) = call.q.shape, call.v.shape
    operation = "attention" if call.packing is None else "attention_varlen"
    sizes = {"D": D, "Dv": Dv, "B × Tq × Hq": B * Tq * Hq, "Tk": Tk}
    if call.q.dtype == torch.float32:
        sizes["float32 head size"] = max(D, Dv)
    return use_kernels(operation, backend, call.q, sizes)


def _suits_cudnn(call: Attention, backend: str, backward: bool) -> bool:
    """If so the pass is one `step`, so that a replay too looks at PyTorch's switches."""
    q, _, v, sinks, bias, rule, packing, dropout, deterministic = call
    plain = backend == "auto" and sinks is bias is packing is dropout is None
    return plain and not deterministic and _kernels().suits_cudnn(q, v, rule, backward)


@functools.cache  # an import statement would add a microsecond to every call
def _kernels() -> ModuleType:
    from mixkern.ops.attention.kernels import launch

    return launch


def _empty_results(call: Attention, *_: Any) -> tuple[Tensor, Tensor]:
    q, (B, Tq, Hq, _D) = call.q, call.q.shape
    return q.new_empty(B, Tq, Hq, call.v.shape[3]), q.new_empty(B, Hq, Tq, dtype=wide(q.dtype))


@define_op(
    "attention",
    fake=_empty_results,
    serves=["attention", "attention_varlen"],
    limits={
        "D": MAX_DIM,
        "Dv": MAX_DIM,
        "float32 head size": MAX_FLOAT32_DIM,
        "B × Tq × Hq": MAX_ROWS,
        "Tk": MAX_ROWS,
    },
)
def _forward(call: Attention, backend: str, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
    q, k, v, sinks, bias, rule, packing = _prepared(call, hidden)
    if _on_kernels(call, backend):
        if _suits_cudnn(call, backend, False):
            return step(_kernels().forward_on_cudnn, q, k, v, rule)
        return _kernels().forward(q, k, v, sinks, bias, rule, packing, call.dropout)
    words = words_of(call.dropout, q, k)
    if packing is not None:
        return portable_packed.forward(q, k, v, sinks, bias, rule, packing, words)
    return portable.forward(q, k, v, sinks, bias, rule, words)


@define_op(
    "attention_backward",
    fake=lambda call, backend, _, needs, *rest: empty_gradients(call, backend, needs),
)
def _backward(
    call: Attention,
    backend: str,
    hidden: Tensor | None,
    needs: Needs,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None = None,
) -> list[Tensor]:
    q, k, v, sinks, bias, rule, packing = _prepared(call, hidden)
    inputs, bias_grad = (q, k, v, sinks, bias, rule), needs[-1]
    some = q.numel() > 0 and k.numel() > 0  # otherwise only the sinks get a gradient
    if some and _on_kernels(call, backend):
        if dlse is None and _suits_cudnn(call, backend, True):
            found = step(_kernels().backward_on_cudnn, dout, out, lse, q, k, v, rule)
            return list(compress(found, needs))
        options = packing, call.dropout, bias_grad, call.deterministic
        found = _kernels().backward(dout, dlse, out, lse, *inputs, *options)
    else:
        dlse = torch.zeros_like(lse) if dlse is None else dlse
        words = words_of(call.dropout, q, k)
        if some and packing is not None:
            found = portable_packed.backward(dout, dlse, out, lse, *inputs, packing, words)
        else:
            found = portable.backward(dout, dlse, out, lse, *inputs, bias_grad, words)
    return [gradient for gradient, wanted in zip(found, needs, strict=True) if wanted]


@differentiable(_backward)
def _attention(
    call: Attention, backend: str, hidden: Tensor | None, return_lse: bool
) -> tuple[Any, Tensors]:
    results = _forward(call, backend, hidden)
    return (results if return_lse else results[0]), results
