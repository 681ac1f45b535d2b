"""The adapter for attention layers, which transformers looks up by a name in the config."""

import inspect
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mixkern._core.backends import LIMITS
from mixkern.hf.adapters.adapter import Adapter
from mixkern.hf.adapters.cpu_attention import attend_last
from mixkern.hf.adapters.plain import is_cpu_step
from mixkern.hf.inputs.images import Images
from mixkern.hf.inputs.masks import Mask
from mixkern.hf.patching.classes import stock_forward
from mixkern.hf.refusals import Obstacle, refuse, refuse_unread
from mixkern.ops.attention import attention, attention_paged, attention_varlen

_HEAD_SIZES = ("head_dim", "head_size", "qk_head_dim", "v_head_dim", "depth")
_NOTHING = -1e30


def replaces(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(stock_forward(module)), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    mixkern_step: Any = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """(B, H, T, D) in, (B, T, H, D) out. As in eager attention, only the mask sets the window."""
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if (step := mixkern_step) is not None:  # in continuous batching
        return step.attend(module, query, key, value, attention_mask, given, **options), None
    if not isinstance(mask := attention_mask, Mask):
        refuse_unread()
    if dropout and module.training:  # some layers pass their rate in evaluation too
        options["dropout"] = dropout
    is_step = is_cpu_step(query, token_axis=2)
    if is_step and (out := attend_last(query, key, value, mask, options)) is not None:
        return out, None
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return attend_heads(q, k, v, mask, options), None


def attend_heads(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, Any]) -> Tensor:
    """(B, T, H, D) in and out."""
    if mask.pages is not None:
        if "dropout" in options:
            raise Obstacle("its step draws random numbers, in attention's dropout")
        return attention_paged(q, **mask.pages.seen(k, v, mask.window), **options)
    if (lengths := (q.shape[1], k.shape[1])) != mask.lengths:
        refuse(f"{lengths} queries and keys under a mask that was made for {mask.lengths}")
    if mask.segments is None and mask.images is None:
        return attention(q, k, v, **options, **mask.arguments(k.device)).contiguous()
    if dropped := mask.dropped:
        q = F.pad(q, (0, 0, 0, 0, dropped, 0))
        mask = replace(mask, q_offset=mask.q_offset - dropped)
    if mask.images is None:
        out = _attend_flat(q, k, v, mask, **options)
    else:
        out = _attend_with_images(q, k, v, mask, mask.images, **options)
    return out.unflatten(0, q.shape[:2])[:, dropped:].contiguous()


def _attend_flat(q: Tensor, k: Tensor, v: Tensor, mask: Mask, **options: Any) -> Any:
    """The output as (B · T, H, D), and if asked for, the log-sum-exp as (H, B · T)."""
    if (segments := mask.segments) is None:
        out, lse = attention(q, k, v, **options, **mask.arguments(k.device))
        return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
    return attention_varlen(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        segments.queries.to(q.device),
        segments.keys.to(q.device),
        max_seqlen_q=segments.longest,
        max_seqlen_k=segments.longest,
        causal=True,
        window=mask.window,
        hidden_keys=None if segments.holes is None else segments.holes.to(q.device),
        **options,
    )


def _attend_with_images(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, images: Images, **options: Any
) -> Tensor:
    """One softmax over the causal keys and an image's later ones, joined from one over each."""
    out, lse = _attend_flat(q, k, v, mask, return_lse=True, **options)
    length, options["sinks"] = q.shape[1], None  # a sink counts once
    queries, keys, offsets = (x.to(q.device) for x in (images.queries, images.keys, images.offsets))
    rows, cached = keys // length, mask.q_offset
    slots = keys % length + (cached.to(q.device)[rows] if isinstance(cached, Tensor) else cached)
    later, later_lse = attention_varlen(
        q[queries // length, queries % length],
        k[rows, slots],
        v[rows, slots],
        offsets,
        offsets,
        window=(0, -1),
        return_lse=True,
        **options,
    )
    # Both are −inf for a masked token that a graph has to carry along.
    share = (later_lse.clamp(min=_NOTHING) - lse[:, queries].clamp(min=_NOTHING)).sigmoid()
    joined = out[queries].to(share.dtype).lerp(later.to(share.dtype), share.T[..., None])
    return out.index_copy(0, queries, joined.to(out.dtype))


def _sizes(module: nn.Module) -> list[tuple[str, int, int]]:
    return [
        (
            "head size",
            max(getattr(module, name, 0) or 0 for name in _HEAD_SIZES),
            LIMITS["attention"]["D"],
        )
    ]


ATTENTION = Adapter("mixkern.attention", _sizes)
