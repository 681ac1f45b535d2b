"""The adapter for attention layers, which transformers looks up by a name in the config."""

import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mixkern._core.backends import LIMITS
from mixkern.hf.adapters.adapter import Adapter
from mixkern.hf.inputs.documents import Documents
from mixkern.hf.inputs.masks import Mask
from mixkern.hf.patching.classes import stock_forward
from mixkern.hf.refusals import refuse, refuse_unread
from mixkern.ops.attention import attention, attention_varlen

_HEAD_SIZES = ("head_dim", "head_size", "qk_head_dim", "v_head_dim", "depth")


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
    **_: Any,
) -> tuple[Tensor, None]:
    """(B, H, T, D) in, (B, T, H, D) out. As in eager attention, only the mask sets the window."""
    if not isinstance(mask := attention_mask, Mask):
        refuse_unread()
    if (lengths := (query.shape[2], key.shape[2])) != mask.lengths:
        refuse(f"{lengths} queries and keys under a mask that was made for {mask.lengths}")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if dropout and module.training:  # some layers pass their rate in evaluation too
        options["dropout"] = dropout
    if mask.documents is None:
        out = attention(q, k, v, **options, **mask.arguments(k.device))
    else:
        out = _attend_packed(q, k, v, mask.documents, window=mask.window, **options)
    return out.contiguous(), None


def _attend_packed(q: Tensor, k: Tensor, v: Tensor, documents: Documents, **options: Any) -> Tensor:
    if dropped := k.shape[1] - q.shape[1]:  # a layer that runs on the last queries only
        q = F.pad(q, (0, 0, 0, 0, dropped, 0))
    offsets, holes = documents.cu_seqlens.to(q.device), documents.holes
    out = attention_varlen(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        offsets,
        offsets,
        max_seqlen_q=documents.longest,
        max_seqlen_k=documents.longest,
        causal=True,
        hidden_keys=None if holes is None else holes.to(q.device),
        **options,
    )
    return out.unflatten(0, k.shape[:2])[:, dropped:]


def _sizes(module: nn.Module) -> list[tuple[str, int, int]]:
    return [
        (
            "head size",
            max(getattr(module, name, 0) or 0 for name in _HEAD_SIZES),
            LIMITS["attention"]["D"],
        )
    ]


ATTENTION = Adapter("mixkern.attention", _sizes)
