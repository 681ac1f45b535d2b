"""Softmax attention, dense and packed: the public calls and their argument checks."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import (
    INDICES,
    Arguments,
    check_flag,
    check_float,
    check_int,
    check_offsets,
    wide,
)
from mixkern._core.masks import FAR, check_bias, check_bounds, check_window
from mixkern._core.replay import replayed
from mixkern.ops.attention import reference
from mixkern.ops.attention.inputs import Attention, Dropout, Packing, Rule, check_counts
from mixkern.ops.attention.op import attend

MIN_FACTOR, MAX_FACTOR = 1e-30, 1e30  # the backends hold the scale and the softcap in float32


@replayed
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | tuple[int, int] | None = None,
    sinks: Tensor | None = None,
    smooth_softmax: bool = False,
    softcap: float | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
    kv_start: int | Tensor | None = None,
    kv_end: int | Tensor | None = None,
    q_offset: int | Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: Backend = "auto",
) -> Any:
    """Softmax attention over logits of `softcap · tanh(scale · q·k / softcap) + bias`.

    Query i sits at position p = `q_offset` + i. A row that sees no key gives zeros.

    Args:
        q: (B, Tq, Hq, D). Head h reads KV head `h // (Hq / Hkv)`.
        k: (B, Tk, Hkv, D).
        v: (B, Tk, Hkv, Dv).
        causal: Hide keys j > p.
        window: W shows keys with |p − j| < W. (left, right) shows −left ≤ j − p ≤ right, with −1
            for no limit.
        sinks: (Hq,). One more logit per head, neither scaled nor capped, that carries no value.
        smooth_softmax: A sink of 0, unless `sinks` is given.
        softcap: None or 0 is off.
        scale: Defaults to D^-½.
        bias: Broadcasts to (B, Hq, Tq, Tk). It may hold −inf.
        kv_start: The first key, an int or (B,), clipped to 0..Tk.
        kv_end: One past the last key, likewise. Nothing outside the two has any effect, even NaN.
        q_offset: An int or (B,). Defaults to `kv_end` − Tq; a right-padded batch passes 0.
        dropout: The share of the weights to zero after the softmax, from 0 to under 1. The others
            are divided by 1 − `dropout`. PyTorch's generator for q's device seeds the choice.
        return_lse: Also return each row's log-sum-exp, sink included: float32 (B, Hq, Tq).
        deterministic: Make this call's gradients repeat bit for bit, as they do in PyTorch's
            deterministic mode.
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        The output, (B, Tq, Hq, Dv) in q's dtype, or (output, lse).
    """
    check_backend(backend)
    check_flag("return_lse", return_lse)
    check_flag("deterministic", deterministic)
    args = Arguments()
    q = args.main("q", q, "B Tq Hq D")
    k = args.main("k", k, "B Tk Hkv D")
    v = args.main("v", v, "B Tk Hkv Dv")
    sinks = check_sinks(args, sinks, smooth_softmax, q)
    args.small("bias", bias, None)
    (B, Tq, Hq, D), (_, Tk, Hkv, Dv) = q.shape, v.shape
    check_heads(Hq, Hkv, D, Dv)
    if bias is not None:
        bias = check_bias(bias, (B, Hq, Tq, Tk))

    bounds = check_bounds(args, Tq, Tk, kv_start, kv_end, q_offset)
    rule = Rule(*bounds, *check_window(causal, window), *check_factors(scale, softcap, D))
    drawn = _draw(dropout, q)
    if backend != "reference":
        call = Attention(q, k, v, sinks, bias, rule, None, drawn, deterministic)
        return attend(call, backend, None, return_lse)
    factors = None if drawn is None else reference.dropout_factors(*drawn, B, Hq, Tq, Tk)
    out, lse = reference.attention(q, k, v, sinks, bias, *rule, factors)
    return (out.to(q.dtype), lse.to(wide(q.dtype))) if return_lse else out.to(q.dtype)


@replayed
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    hidden_keys: Tensor | None = None,
    causal: bool = False,
    window: int | tuple[int, int] | None = None,
    sinks: Tensor | None = None,
    smooth_softmax: bool = False,
    softcap: float | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: Backend = "auto",
) -> Any:
    """`attention` within each of several sequences that lie end to end.

    A sequence's queries are its last positions. Tokens past the last offset are padding: they
    give zeros and affect nothing. The other arguments are those of `attention`.

    Args:
        q: (Tq, Hq, D).
        k: (Tk, Hkv, D).
        v: (Tk, Hkv, Dv).
        cu_seqlens_q: (sequences + 1,). Offsets that start at 0, never fall and end by Tq.
        cu_seqlens_k: Likewise for the keys.
        max_seqlen_q: An upper bound, as flash-attn takes. The kernels have no need of it.
        max_seqlen_k: An upper bound that helps to choose tiles. A wrong one only costs speed.
        hidden_keys: (n,). Indices along Tk of keys that no query sees, such as masked tokens inside
            a sequence. They keep their positions, so `causal` and `window` count them.

    Returns:
        The output, (Tq, Hq, Dv) in q's dtype, or (output, lse) with lse float32 (Hq, Tq).
    """
    check_backend(backend)
    check_flag("return_lse", return_lse)
    check_flag("deterministic", deterministic)
    args = Arguments()
    q = args.main("q", q, "Tq Hq D")
    k = args.main("k", k, "Tk Hkv D")
    v = args.main("v", v, "Tk Hkv Dv")
    sinks = check_sinks(args, sinks, smooth_softmax, q)
    (Tq, Hq, D), (Tk, Hkv, Dv) = q.shape, v.shape
    check_heads(Hq, Hkv, D, Dv)
    args.tensor("cu_seqlens_q", cu_seqlens_q, "q_sequences+1", INDICES)
    args.tensor("cu_seqlens_k", cu_seqlens_k, "k_sequences+1", INDICES)
    args.index("hidden_keys", hidden_keys, "n")
    if not torch.compiler.is_compiling():  # a trace may not know these tensors' lengths
        check_counts(cu_seqlens_q, cu_seqlens_k)
        check_offsets("cu_seqlens_q", cu_seqlens_q, Tq)
        check_offsets("cu_seqlens_k", cu_seqlens_k, Tk)
        _check_hidden(hidden_keys, Tk)
    if max_seqlen_q is not None:
        check_int("max_seqlen_q", max_seqlen_q, least=0)
    if max_seqlen_k is not None:
        max_seqlen_k = min(check_int("max_seqlen_k", max_seqlen_k, least=0), FAR)
    rule = Rule(0, Tk, 0, *check_window(causal, window), *check_factors(scale, softcap, D))
    drawn = _draw(dropout, q)

    q, k, v = q[None], k[None], v[None]
    if backend == "reference":
        factors = None if drawn is None else reference.dropout_factors(*drawn, 1, Hq, Tq, Tk)
        out, lse = reference.attention_varlen(
            q, k, v, sinks, cu_seqlens_q, cu_seqlens_k, hidden_keys, *rule[3:], factors
        )
        results: Any = (out.to(q.dtype), lse.to(wide(q.dtype))) if return_lse else out.to(q.dtype)
    else:
        packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_k)
        call = Attention(q, k, v, sinks, None, rule, packing, drawn, deterministic)
        results = attend(call, backend, hidden_keys, return_lse)
    # Unlike an index, a squeeze has a backward that copies nothing.
    return tuple(x.squeeze(0) for x in results) if return_lse else results.squeeze(0)


def _draw(rate: float, q: Tensor) -> Dropout | None:
    """Check the rate and draw a seed. That is outside the op, where torch.compile can see it."""
    if type(rate) is float and rate == 0:  # spares most calls the checks
        return None
    rate = check_float("dropout", rate, least=0)
    if rate >= 1:
        raise ValueError(f"dropout is {rate}; it needs to be under 1")
    return Dropout(torch.randint(2**32, (2,), device=q.device), rate) if rate else None


def _check_hidden(indices: Tensor | None, Tk: int) -> None:
    if indices is not None and indices.is_cpu and ((indices < 0) | (indices >= Tk)).any():
        raise ValueError(f"hidden_keys is {indices}; each needs to be at least 0 and under Tk={Tk}")


def check_heads(Hq: int, Hkv: int, D: int, Dv: int, k: str = "k", v: str = "v") -> None:
    if Hkv == 0 or Hq % Hkv:
        raise ValueError(f"{k} has {Hkv} heads; it needs a number that divides q's {Hq}")
    if D == 0 or Dv == 0:
        raise ValueError(f"q and {v} have head sizes {D} and {Dv}; each needs to be at least 1")


def check_sinks(
    args: Arguments, sinks: Tensor | None, smooth_softmax: bool, q: Tensor
) -> Tensor | None:
    check_flag("smooth_softmax", smooth_softmax)
    args.small("sinks", sinks, "Hq")
    if smooth_softmax and sinks is None:
        return q.new_zeros(q.shape[-2], dtype=torch.float32)
    return sinks


def check_factors(scale: float | None, softcap: float | None, D: int) -> tuple[float, float]:
    scale = D**-0.5 if scale is None else check_float("scale", scale)
    softcap = 0.0 if softcap is None else check_float("softcap", softcap, least=0)
    if softcap > MAX_FACTOR:  # it would change no logit under 1e22, even in float64
        softcap = 0.0
    for name, factor in ("scale", scale), ("softcap", softcap):
        if factor != 0 and not MIN_FACTOR <= abs(factor) <= MAX_FACTOR:
            raise ValueError(
                f"{name} is {factor}; it needs to be 0, "
                f"or from {MIN_FACTOR} to {MAX_FACTOR} in magnitude"
            )
    return scale, softcap
