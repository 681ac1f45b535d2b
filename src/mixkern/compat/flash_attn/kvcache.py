"""flash-attention's decoding call. It reads no GPU tensor on the host."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.checks import FLOATS, Arguments, check_int
from mixkern.compat.flash_attn.attend import dense
from mixkern.compat.flash_attn.options import (
    as_results,
    check_options,
    check_range,
    flash_lse,
    uncast,
)
from mixkern.ops.attention import append_paged, attention_paged
from mixkern.ops.rotary import rotary
from mixkern.ops.rotary_append import rotary_append


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write k and v into the caches, then attend over those. No gradients.

    The arguments that are not listed here are those of `flash_attn_func`.

    Args:
        k_cache, v_cache: (rows, length, Hkv, D), or (pages, page_size, Hkv, D) with `block_table`.
        k, v: (B, T, Hkv, D), the new tokens.
        rotary_cos, rotary_sin: (positions, R/2). They turn q and k from position `cache_seqlens`
            on. Without `causal` or a window, every query is turned by that first position.
        cache_seqlens: An int or (B,), where each sequence ends before the new tokens.
        cache_batch_idx: (B,), each sequence's row of the caches.
        cache_leftpad: (B,), where each sequence starts.
        block_table: (B, max_pages), each sequence's pages in order.
        num_splits: Unused, since the kernels divide the keys by the actual lengths.
    """
    args = Arguments()
    args.tensor("q", q, "B Tq Hq D", FLOATS)
    args.tensor("k_cache", k_cache, "rows length Hkv D", (q.dtype,))
    args.tensor("v_cache", v_cache, "rows length Hkv Dv", (q.dtype,))
    shared = softmax_scale, causal, window_size, softcap, alibi_slopes, return_softmax_lse
    options = check_options(args, q, *shared)
    table, capacity = _check_layout(args, block_table, cache_batch_idx, cache_leftpad)
    B, T = q.shape[0], _check_new(args, q, k, v, cache_seqlens)
    _check_angles(args, rotary_cos, rotary_sin, k, capacity)
    filled = _check_filled(args, q, cache_seqlens, capacity - T)
    lengths = filled + T if T else filled

    with torch.no_grad(), uncast(q):
        if k is not None and v is not None:
            # A row of a dense cache is one page.
            pages = torch.arange(B, device=q.device)[:, None] if table is None else table
            cache = k_cache, v_cache, pages, lengths
            if rotary_cos is None or rotary_sin is None:
                append_paged(k, v, *cache)
            else:
                angles = rotary_cos, rotary_sin, filled
                ordered = options.left >= 0 or options.right >= 0
                q = _turn_and_append(q, k, v, cache, angles, ordered, bool(rotary_interleaved))

        if table is not None and alibi_slopes is None and cache_leftpad is None:
            cache = k_cache, v_cache, table, lengths
            out, *lse = as_results(attention_paged(q, *cache, **options.keywords))
        else:
            keys, values = (_in_order(x, table, B) for x in (k_cache, v_cache))
            out, *lse = dense(options, q, keys, values, lengths, kv_start=cache_leftpad)
    return (out, flash_lse(lse[0])) if lse else out


def _turn_and_append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: tuple[Tensor, Tensor, Tensor, Tensor],
    angles: tuple[Tensor, Tensor, Tensor],
    ordered: bool,
    interleaved: bool,
) -> Tensor:
    """Returns the turned q. Its tokens have their own positions only if they are `ordered`."""
    cos, sin, first = angles

    def at(count: int, step: bool) -> tuple[Tensor, Tensor]:
        positions = first[:, None].expand(-1, count)
        if step and count > 1:
            positions = positions + torch.arange(count, device=q.device)
        positions = positions.clamp(0, cos.shape[0] - 1)
        return cos[positions], sin[positions]

    Tq, T = q.shape[1], k.shape[1]
    if Tq == T and (ordered or T == 1):
        return rotary_append(q, k, v, *at(T, True), *cache, interleaved=interleaved)
    # `rotary` takes two tensors of the same tokens, so one head stands in for the second.
    q = rotary(q, q[:, :, :1], *at(Tq, ordered), interleaved=interleaved)[0]
    rotary_append(k[:, :, :1], k, v, *at(T, True), *cache, interleaved=interleaved)
    return q


def _in_order(cache: Tensor, table: Tensor | None, B: int) -> Tensor:
    """The sequences as a dense batch, which is a copy if there is a table."""
    if table is None:
        return cache[:B]
    return cache[table.clamp(0, cache.shape[0] - 1)].flatten(1, 2)


def _check_layout(
    args: Arguments, block_table: Tensor | None, batch_idx: Tensor | None, leftpad: Tensor | None
) -> tuple[Tensor | None, int]:
    """The page table, or None if sequence b is row b, and how many tokens a sequence can hold."""
    args.index("block_table", block_table, "B max_pages")
    args.index("cache_batch_idx", batch_idx, "B")
    args.index("cache_leftpad", leftpad, "B")
    B, rows, length = (args.sizes[axis] for axis in ("B", "rows", "length"))
    if block_table is not None:
        for name, x in ("cache_batch_idx", batch_idx), ("cache_leftpad", leftpad):
            if x is not None:
                raise ValueError(f"{name} is given; with a block_table it needs to be None")
        return block_table, block_table.shape[1] * length
    if batch_idx is not None:
        check_range("cache_batch_idx", batch_idx, rows - 1, "to name a row of k_cache")
        return batch_idx[:, None], length
    if rows < B:
        raise ValueError(f"k_cache has {rows} rows; it needs one for each of q's {B}")
    return None, length


def _check_new(
    args: Arguments, q: Tensor, k: Tensor | None, v: Tensor | None, filled: int | Tensor | None
) -> int:
    """The number of new tokens."""
    if k is None and v is None:
        return 0
    if k is None or v is None or filled is None:
        name = "k" if k is None else "v" if v is None else "cache_seqlens"
        raise ValueError(f"{name} is None; appending needs k, v and cache_seqlens")
    args.tensor("k", k, "B T Hkv D", (q.dtype,))
    args.tensor("v", v, "B T Hkv Dv", (q.dtype,))
    return k.shape[1]


def _check_angles(
    args: Arguments, cos: Tensor | None, sin: Tensor | None, k: Tensor | None, capacity: int
) -> None:
    if cos is None and sin is None:
        return
    if cos is None or sin is None or k is None:
        name = "rotary_cos" if cos is None else "rotary_sin" if sin is None else "k"
        raise ValueError(f"{name} is None; the rotation needs rotary_cos, rotary_sin and k")
    args.small("rotary_cos", cos, "positions R/2")
    args.small("rotary_sin", sin, "positions R/2")
    if cos.shape[0] < capacity or 2 * cos.shape[1] > k.shape[3]:
        raise ValueError(
            f"rotary_cos has shape {tuple(cos.shape)}; it needs at least the {capacity} positions "
            f"that a sequence can hold, and at most D/2={k.shape[3] // 2} columns"
        )


def _check_filled(args: Arguments, q: Tensor, filled: int | Tensor | None, room: int) -> Tensor:
    reason = "to fit the cache with the new tokens"
    if isinstance(filled, Tensor):
        args.index("cache_seqlens", filled, "B")
        check_range("cache_seqlens", filled, room, reason)
        return filled
    count = room if filled is None else check_int("cache_seqlens", filled, least=0)
    if count > room:
        raise ValueError(f"cache_seqlens is {count}; it needs to be at most {room}, {reason}")
    return q.new_full(q.shape[:1], count, dtype=torch.int32)
