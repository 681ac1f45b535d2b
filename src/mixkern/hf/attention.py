"""The adapter for attention layers, which transformers looks up by a name in the config."""

import inspect
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from mixkern.hf.guard import IMPLEMENTATION
from mixkern.hf.layout import Layout
from mixkern.hf.masks import Mask, describe_mask
from mixkern.hf.refusals import refuse
from mixkern.ops.attention import attention, attention_varlen

OPERATION = "mixkern.attention"
forward = None  # the layer's own calls `attend`


def replaces(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    mixkern_layout: Layout | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """(B, H, T, D) in, (B, T, H, D) out. As in eager attention, only the mask sets the window."""
    if not isinstance(attention_mask, Mask):
        refuse("a mask that was prepared elsewhere; it needs a padding mask, (batch, tokens)")
    if dropout and module.training:
        refuse(f"attention dropout ({dropout}) in training; load the model with it set to 0")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options: dict[str, Any] = {"causal": True, "scale": scaling, "softcap": softcap, "sinks": s_aux}
    if mixkern_layout is None or (documents := mixkern_layout.documents) is None:
        out = attention(q, k, v, **options, **attention_mask.arguments(query, key))
        return out.contiguous(), None
    documents.attended = True
    offsets = documents.cu_seqlens.to(q.device)
    options |= {"max_seqlen_q": documents.longest, "max_seqlen_k": documents.longest}
    q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out = attention_varlen(q, k, v, offsets, offsets, window=attention_mask.window, **options)
    return out.unflatten(0, documents.seq_idx.shape).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
