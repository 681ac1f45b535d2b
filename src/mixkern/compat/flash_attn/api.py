"""flash-attention's functions over whole sequences, dense and packed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.autograd import needs_grad
from mixkern._core.checks import (
    FLOATS,
    INDICES,
    Arguments,
    check_float,
    check_int,
    check_offsets,
    wide,
)
from mixkern.compat.flash_attn.attend import Sequences, dense, packed
from mixkern.compat.flash_attn.options import (
    Results,
    as_results,
    check_options,
    check_range,
    flash_lse,
    number,
    uncast,
)
from mixkern.ops.attention import attention_paged


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`mixkern.attention` of q (B, Tq, Hq, D) over k and v (B, Tk, Hkv, D).

    Query i sits at p = i + Tk − Tq. `alibi_slopes`, (Hq,) or (B, Hq), adds −slope · |p − j| to
    the logit of key j. With `return_attn_probs` it returns (out, lse, weights). The weights are
    empty without dropout. With it, each row's largest is ±1, and the dropped ones are negative.
    """
    args = Arguments()
    args.tensor("q", q, "B Tq Hq D", FLOATS)
    args.tensor("k", k, "B Tk Hkv D", (q.dtype,))
    args.tensor("v", v, "B Tk Hkv Dv", (q.dtype,))
    shared = softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    attend = functools.partial(dense, check_options(args, q, *shared))
    dropout, weights = _check_dropout(dropout_p), None
    if return_attn_probs and dropout:
        Tk = k.shape[1]
        weights = _weights(attend, q, k, torch.arange(Tk, device=q.device), Tk, dropout)
    return _run(attend, q, k, v, weights, dropout=dropout, deterministic=bool(deterministic))


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with kv (B, Tk, 2, Hkv, D)."""
    k, v = _unstack("kv", kv, "B Tk 2 Hkv D")
    rest = softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, dropout_p, *rest, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with qkv (B, T, 3, H, D)."""
    q, k, v = _unstack("qkv", qkv, "B T 3 H D")
    rest = softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, dropout_p, *rest, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` within each sequence of q (Tq, Hq, D), and of k and v (Tk, Hkv, D).

    With a `block_table` (B, max_pages), k and v are caches of shape (pages, page_size, Hkv, D).
    """
    args = Arguments()
    tokens = "Tk" if block_table is None else "pages page_size"
    args.tensor("q", q, "Tq Hq D", FLOATS)
    args.tensor("k", k, f"{tokens} Hkv D", (q.dtype,))
    args.tensor("v", v, f"{tokens} Hkv Dv", (q.dtype,))
    args.tensor("cu_seqlens_q", cu_seqlens_q, "B+1", INDICES)
    args.tensor("cu_seqlens_k", cu_seqlens_k, "B+1", INDICES)
    if cu_seqlens_q.shape[0] == 0:
        raise ValueError("cu_seqlens_q is empty; it needs to start at 0")
    args.sizes["B"] = cu_seqlens_q.shape[0] - 1
    args.index("block_table", block_table, "B max_pages")
    rows = Sequences(cu_seqlens_q, check_int("max_seqlen_q", number(max_seqlen_q), least=0))
    keys = Sequences(cu_seqlens_k, check_int("max_seqlen_k", number(max_seqlen_k), least=0))
    shared = softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    options, dropout, weights = check_options(args, q, *shared), _check_dropout(dropout_p), None

    if block_table is not None:
        if not (dropout or alibi_slopes is not None or needs_grad(q, k, v)):
            pages = {"page_table": block_table, "kv_lens": cu_seqlens_k.diff()}
            given: dict[str, Any] = options.keywords | pages | {"cu_seqlens_q": cu_seqlens_q}
            return _run(lambda *x: as_results(attention_paged(*x, **given)), q, k, v)
        k, v = _gathered(k, v, block_table, keys)
    attend = functools.partial(packed, options, rows, keys)
    if alibi_slopes is not None or (return_attn_probs and dropout):  # these pad the sequences
        _check_sequences("q", rows, q.shape[0])
        _check_sequences("k", keys, k.shape[0])
    if return_attn_probs and dropout:
        weights = _weights(attend, q, k, keys.locate(k.shape[0])[1], keys.longest, dropout)
        weights = rows.pad(weights, rows.slots(q.shape[0], False))
    return _run(attend, q, k, v, weights, dropout=dropout, deterministic=bool(deterministic))


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with kv (Tk, 2, Hkv, D)."""
    k, v = _unstack("kv", kv, "Tk 2 Hkv D")
    rest = softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p,
        *rest,
        return_attn_probs,
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with qkv (T, 3, H, D)."""
    q, k, v = _unstack("qkv", qkv, "T 3 H D")
    rest = softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, *rest, return_attn_probs
    )


def _run(
    attend: Callable[..., Results],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Tensor | None = None,
    **more: Any,
) -> Any:
    with uncast(q):
        out, *lse = attend(q, k, v, **more)
    if not lse:
        return out
    if weights is None:
        return out, flash_lse(lse[0]), q.new_empty(0)
    _, Tq, _, Tk = weights.shape  # flash-attention rounds both up to whole tiles
    return out, flash_lse(lse[0]), F.pad(weights.transpose(1, 2), (0, -Tk % 128, 0, -Tq % 128))


@torch.no_grad()
def _weights(
    attend: Callable[..., Results], q: Tensor, k: Tensor, positions: Tensor, Tk: int, dropout: float
) -> Tensor:
    """The signed weights (..., Hq, Tk) of the next call: its output if the values were one-hot."""
    if Tk == 0:
        return q.new_empty(*q.shape[:-1], 0)
    dtype = wide(q.dtype)
    one_hot = (positions[:, None, None] == torch.arange(Tk, device=q.device)).to(dtype)
    inputs = q.to(dtype), k.to(dtype), one_hot.expand(*k.shape[:-1], Tk)
    with (
        uncast(q),
        torch.random.fork_rng([] if q.is_cpu else [q.device], device_type=q.device.type),
    ):
        kept = attend(*inputs, dropout=dropout, backend="torch")[0] > 0
        weights = attend(*inputs, backend="torch")[0]
    weights = F.normalize(weights, torch.inf, dim=-1)
    return weights.where(kept, -weights).to(q.dtype)


def _gathered(k: Tensor, v: Tensor, table: Tensor, keys: Sequences) -> tuple[Tensor, Tensor]:
    """Paged keys and values end to end, with padding up to the most that there can be."""
    (B, max_pages), (pages, page_size) = table.shape, k.shape[:2]
    check_range(
        "cu_seqlens_k.diff()", keys.offsets.diff(), max_pages * page_size, "to fit its pages"
    )
    sequence, position = keys.locate(B * min(keys.longest, max_pages * page_size) if pages else 0)
    page = table[sequence.clamp(max=B - 1), (position // page_size).clamp(0, max_pages - 1)]
    page = page.masked_fill(sequence == B, 0)
    check_range("a page of block_table", page, pages - 1, "to lie in the cache")
    places = page.clamp(0, pages - 1), position % page_size
    return k[places], v[places]


def _check_sequences(name: str, sequences: Sequences, total: int) -> None:
    lengths = sequences.offsets.diff()
    check_range(f"cu_seqlens_{name}.diff()", lengths, sequences.longest, f"its max_seqlen_{name}")
    if not torch.compiler.is_compiling():
        check_offsets(f"cu_seqlens_{name}", sequences.offsets, total)


def _check_dropout(dropout_p: float) -> float:
    dropout_p = check_float("dropout_p", number(dropout_p), least=0)
    if dropout_p >= 1:
        raise ValueError(f"dropout_p is {dropout_p}; it needs to be under 1")
    return dropout_p


def _unstack(name: str, x: Tensor, axes: str) -> tuple[Tensor, ...]:
    Arguments().tensor(name, x, axes, FLOATS)
    if x.shape[-3] != len(name):
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it needs ({axes.replace(' ', ', ')})")
    return x.unbind(-3)
