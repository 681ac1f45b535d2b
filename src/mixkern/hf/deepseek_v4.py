"""The adapter for deepseek_v4: a window, compressed entries and a sink share one softmax."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

from mixkern.hf.deepseek_cache import compressed_layer
from mixkern.hf.deepseek_compressor import Store, compress, group_documents, group_rows
from mixkern.hf.deepseek_tokens import check_pass, document_counts, row_starts, running_counts
from mixkern.hf.layout import Layout
from mixkern.hf.masks import Mask
from mixkern.ops.sparse import indexer_topk, sparse_attention

OPERATION = "mixkern.sparse_attention"


def replaces(module: nn.Module) -> bool:
    return type(module).__name__ == "DeepseekV4Attention"


def forward(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: dict[str, tuple[Tensor, Tensor]],
    attention_mask: Any,
    cache: Cache | None = None,
    past_key_values: Cache | None = None,
    mixkern_layout: Layout | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    documents = check_pass(module, mixkern_layout)
    cache = past_key_values if cache is None else cache
    hidden, compressor = hidden_states, module.compressor
    (batch, length), device = hidden.shape[:2], hidden.device
    masks = (
        attention_mask
        if isinstance(attention_mask, dict)
        else {"sliding_attention": attention_mask}
    )
    mask: Mask = masks["sliding_attention"]
    layer = compressed_layer(cache, module.layer_idx) if cache is not None and compressor else None

    cos, sin = position_embeddings[module.rope_layer_type]
    if documents is not None:
        counts = document_counts(documents, device)
    else:
        past = 0 if cache is None else cache.get_seq_length(module.layer_idx)
        running = running_counts(masks.get("compression", mask), past, hidden)
        counts = running[:, 1:]
        if compressor and "compression" not in masks and mask.kv_start is not None:
            # Before transformers 5.27 the default positions count padding, but the entries' do not.
            cos, sin = compressor.rotary_emb(hidden, counts - 1, "compress")

    q_latent = module.q_a_norm(module.q_a_proj(hidden))
    q = module.q_b_proj(q_latent).view(batch, length, -1, module.head_dim)
    # `q_b_norm` has no weight, and would keep a float32 copy of q for its gradient.
    q = F.rms_norm(q, (module.head_dim,), eps=module.config.rms_norm_eps).to(q.dtype)
    q = apply_rotary_pos_emb(q, cos, sin, unsqueeze_dim=2)
    kv = apply_rotary_pos_emb(module.kv_norm(module.kv_proj(hidden))[:, None], cos, sin).to(q.dtype)
    if cache is not None:
        kv = cache.update(kv, kv, module.layer_idx)[0]

    offset = (
        mask.q_offset[:, None].to(device) if isinstance(mask.q_offset, Tensor) else mask.q_offset
    )
    end = (
        row_starts(batch, kv.shape[2], device) + offset + torch.arange(1, length + 1, device=device)
    )
    ranges = torch.stack([end - counts.clamp(max=module.sliding_window), end], -1).view(-1, 1, 2)
    kv, indices = kv.flatten(0, 2), None

    if compressor:
        rate, indexer = compressor.compress_rate, getattr(compressor, "indexer", None)
        if documents is not None:
            (grouping, first), store = group_documents(documents, counts, rate), None
        else:
            grouping = group_rows(running, rate)
            store = None if layer is None else Store(layer, masks.get("compression", running))
        angles = compressor.rotary_emb(hidden, grouping.positions, "compress")
        entries = compress(compressor, "compressor", hidden, grouping, angles, store)
        if documents is None:
            first = row_starts(batch, entries.shape[1], device).expand(batch, length)
        start, end = first.flatten(), (first + counts // rate).flatten()
        # The entries go first, so that the indexer's choices are rows of kv as they are.
        ranges = ranges + entries.shape[0] * entries.shape[1]
        kv = torch.cat([entries.flatten(0, 1).to(q.dtype), kv])

        choosing = indexer is not None and entries.shape[1] > indexer.index_topk
        if indexer is not None and (choosing or store):
            with torch.no_grad():
                keys = compress(indexer, "indexer", hidden, grouping, angles, store)
                if choosing:
                    indices = _choose(indexer, hidden, q_latent, (cos, sin), keys, start, end)
        if not choosing:
            ranges = torch.cat([ranges, torch.stack([start, end], -1)[:, None]], 1)

    out: Any = sparse_attention(
        q.flatten(0, 1), kv, indices, ranges=ranges, sinks=module.sinks, scale=module.scaling
    )
    # The values are the keys, so they carry RoPE, which is undone at the query's position.
    out = apply_rotary_pos_emb(out.view(q.shape), cos, -sin, unsqueeze_dim=2)
    out = module.o_a_proj(out.reshape(batch, length, module.config.o_groups, -1))
    return module.o_b_proj(out.flatten(2)), None


def _choose(
    indexer: Any,
    hidden: Tensor,
    q_latent: Tensor,
    angles: tuple[Tensor, Tensor],
    keys: Tensor,
    start: Tensor,
    end: Tensor,
) -> Tensor:
    """Each token's best entries among rows `start` to `end` of the flattened keys."""
    q = indexer.q_b_proj(q_latent).unflatten(-1, (indexer.num_heads, -1))
    q = apply_rotary_pos_emb(q, *angles, unsqueeze_dim=2).flatten(0, 1)
    weights = indexer.scorer.weights_proj(hidden).flatten(0, 1)
    return indexer_topk(q, keys.flatten(0, 1).to(q.dtype), weights, indexer.index_topk, start, end)
