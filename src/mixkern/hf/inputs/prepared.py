"""Masks that a multimodal wrapper has made for its text decoder, in the stock attention's form.

They may let an image's tokens see each other, so they become biases.
"""

from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig
from transformers.masking_utils import create_masks_for_generate
from transformers.utils.import_utils import is_tracing

from mixkern.hf.inputs.batch import Batch, cached_slots, read_batch
from mixkern.hf.inputs.documents import Documents
from mixkern.hf.inputs.masks import Mask


def is_prepared(mask: Any) -> bool:
    return isinstance(mask, dict) or _is_square(mask)


def read_prepared(
    config: PreTrainedConfig, inputs: Mapping[str, Any], tokens: Tensor, cache: Cache | None
) -> Mask | dict[str, Mask]:
    masks = padding = inputs["attention_mask"]
    if isinstance(masks, dict):
        # A mask is None where nothing is masked, and stays 2-D for FlashAttention.
        padding = next((x for x in masks.values() if x is not None), None)
    if not _is_square(padding):
        batch = read_batch({**inputs, "attention_mask": padding}, tokens, cache)
    elif cache is None or (not is_tracing(tokens) and not cached_slots(cache)):
        # Only to find documents: a real key is one that some query sees.
        real = _visible(padding).any(2)[:, 0, : tokens.shape[1]].expand(len(tokens), -1)
        batch = read_batch({**inputs, "attention_mask": real}, tokens, cache)
    else:
        batch = Batch(tokens.shape[1])
    if not isinstance(masks, dict):
        return _as_bias(masks, batch.documents)
    embeds = tokens.new_empty(*tokens.shape[:2], 0)
    plain = create_masks_for_generate(config, embeds, batch, cache)
    return {
        kind: _as_bias(x, batch.documents) if _is_square(x) else plain[kind]
        for kind, x in masks.items()
    }


def _as_bias(mask: Tensor, documents: Documents | None) -> Mask:
    visible = _visible(mask)
    if documents is not None:
        first = documents.first[:, None]
        visible = visible & (first[..., None] == first[..., None, :])
    bias = torch.where(visible, 0.0 if mask.dtype == torch.bool else mask, -torch.inf)
    return Mask((mask.shape[2], mask.shape[3]), bias=bias, causal=False)


def _visible(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min


def _is_square(mask: Any) -> TypeGuard[Tensor]:
    return isinstance(mask, Tensor) and mask.ndim == 4
