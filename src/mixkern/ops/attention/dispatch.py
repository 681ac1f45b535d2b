"""Attention as registered ops, with its choice of backend and its gradients."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.registry import needs_grad, register
from mixkern.ops.attention import portable
from mixkern.ops.attention.rule import Rule

MOST_DIM = 256
MOST_ROWS = 2**29  # the kernels add up to three such counts in int32


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    rule: Rule,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The output and lse for checked arguments, with `bias` 4-D."""
    # A schema has no union of int and tensor, so each bound takes one argument of each kind.
    start, end, offset = rule[:3]
    tensors = (q, k, v, sinks, bias, _if_tensor(start), _if_tensor(end), _if_tensor(offset))
    numbers = (_if_int(start), _if_int(end), _if_int(offset), *rule[3:])
    if not needs_grad(q, k, v, sinks, bias):
        return _forward(*tensors, *numbers, backend)
    if torch.compiler.is_compiling():  # it refuses a Function that gets one tensor twice
        return _Attention.apply(*(x if x is None else x[...] for x in tensors), *numbers, backend)
    return _Attention.apply(*tensors, *numbers, backend)


def _if_tensor(bound: int | Tensor | None) -> Tensor | None:
    return bound if isinstance(bound, Tensor) else None


def _if_int(bound: int | Tensor | None) -> int | None:
    return None if isinstance(bound, Tensor) else bound


def _either(tensor: Tensor | None, number: int | None) -> Any:
    return number if tensor is None else tensor.contiguous()


def _past_limits(q: Tensor, v: Tensor) -> str | None:
    (B, Tq, Hq, D), (_, Tk, _, Dv) = q.shape, v.shape
    if D > MOST_DIM or Dv > MOST_DIM:
        return f"its kernels take head sizes up to {MOST_DIM}, not {max(D, Dv)}"
    if B * Tq * Hq > MOST_ROWS or Tk > MOST_ROWS:
        return f"its kernels take B × Tq × Hq and Tk up to {MOST_ROWS:,}"
    return None


@functools.cache
def _kernels() -> ModuleType:
    from mixkern.ops.attention.kernels import launch

    return launch


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    B, Tq, Hq, _D = q.shape
    return q.new_empty(B, Tq, Hq, v.shape[3]), q.new_empty(B, Hq, Tq, dtype=wide(q.dtype))


@register("attention", fake=_fake_forward)
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
    offsets: Tensor | None,
    start: int | None,
    end: int | None,
    offset: int | None,
    left: int,
    right: int,
    scale: float,
    softcap: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    bounds = _either(starts, start), _either(ends, end), _either(offsets, offset)
    rule = Rule(*bounds, left, right, scale, softcap)
    if use_kernels("attention", backend, q, _past_limits(q, v)):
        return _kernels().forward(q, k, v, sinks, bias, rule)
    return portable.forward(q, k, v, sinks, bias, rule)


def _fake_backward(
    d_out: Tensor,
    d_lse: Tensor,
    bias_grad: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    *_: Any,
) -> tuple[Tensor, ...]:
    d_sinks = q.new_empty(0) if sinks is None else sinks.new_empty(sinks.shape)
    d_bias = q.new_empty(0) if bias is None else bias.new_empty(bias.shape if bias_grad else 0)
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), d_sinks, d_bias


@register("attention_backward", fake=_fake_backward)
def _backward(
    d_out: Tensor,
    d_lse: Tensor,
    bias_grad: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
    offsets: Tensor | None,
    start: int | None,
    end: int | None,
    offset: int | None,
    left: int,
    right: int,
    scale: float,
    softcap: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    bounds = _either(starts, start), _either(ends, end), _either(offsets, offset)
    rule = Rule(*bounds, left, right, scale, softcap)
    return portable.backward(d_out, d_lse, q, k, v, sinks, bias, rule, bias_grad)


class _Attention(torch.autograd.Function):
    """Takes the forward op's arguments: eight tensors, the rule's numbers and the backend."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*args[:8])
        ctx.numbers = args[8:-1]
        return _forward(*args)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        grads = _backward(d_out, d_lse, wanted[4], *ctx.saved_tensors, *ctx.numbers)
        return tuple(grads[i] if wants else None for i, wants in enumerate(wanted))
