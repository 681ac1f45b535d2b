"""The adapter for latent attention under an indexer: deepseek_v32 and glm_moe_dsa.

Keys and values are never expanded to heads. `kv_b_proj` is absorbed into the queries and the
output instead, so that all heads read one row of latents for each token.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from mixkern.hf.deepseek_tokens import (
    HOLES,
    check_pass,
    document_counts,
    row_starts,
    running_counts,
)
from mixkern.hf.layout import Layout
from mixkern.hf.masks import Mask, has_holes
from mixkern.hf.refusals import refuse_if
from mixkern.ops.sparse import indexer_topk, sparse_attention

OPERATION = "mixkern.indexer_topk + mixkern.sparse_attention"

Angles = tuple[Tensor, Tensor]  # cos and sin, (B, T, pairs)


def replaces(module: nn.Module) -> bool:
    return type(module).__name__ in ("DeepseekV32Attention", "GlmMoeDsaAttention")


def forward(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Mask | Tensor,
    cache: Cache | None = None,
    past_key_values: Cache | None = None,
    prev_topk_indices: Tensor | None = None,
    mixkern_layout: Layout | None = None,
    **_: Any,
) -> tuple[Tensor | None, ...]:
    documents = check_pass(module, mixkern_layout)
    cache = past_key_values if cache is None else cache
    hidden, indexer, glm = hidden_states, module.indexer, module.config.model_type == "glm_moe_dsa"
    (batch, length), device = hidden.shape[:2], hidden.device
    cos, sin = (x[..., : module.qk_rope_head_dim // 2] for x in position_embeddings)

    past = 0 if cache is None else cache.get_seq_length(module.layer_idx)
    if documents is not None:
        counts = document_counts(documents, device)
    else:
        counts = running_counts(attention_mask, past, hidden)[:, 1:]
    # Before the update, which changes a static cache's length in place.
    ends = torch.arange(1, length + 1, device=device) + past
    if cache is not None and cache.is_compileable and module.layer_idx == 0:
        _check_prepared(attention_mask)

    q_latent = module.q_a_layernorm(module.q_a_proj(hidden))
    up_keys, up_values, value_bias = _up_projections(module, hidden)
    q = _queries(module, q_latent, up_keys, (cos, sin))
    kv = _latents(module, hidden, (cos, sin)).to(q.dtype)
    index_keys = kv[..., :1]  # a layer that shares indices has none, but a cache needs values
    if indexer is not None:
        with torch.no_grad():
            index_keys = indexer.k_norm(indexer.wk(hidden))[:, :, None]
            index_keys = _rotate_front(index_keys, (cos, sin), glm)[:, :, 0].to(q.dtype)
    if cache is not None:
        # As keys and values they are cropped, reordered and offloaded by every kind of cache.
        cached = cache.update(kv[:, None], index_keys[:, None], module.layer_idx)
        kv, index_keys = (x[:, 0] for x in cached)

    end = (row_starts(batch, kv.shape[1], device) + ends).flatten()
    start = end - counts.flatten()
    indices = ranges = None
    if (kv.shape[1] if documents is None else documents.longest) <= module.config.index_topk:
        ranges = torch.stack([start, end], -1)[:, None]  # the indexer would choose every key
    elif indexer is not None:
        with torch.no_grad():
            index_q = indexer.wq_b(q_latent).view(batch, length, indexer.n_heads, -1)
            index_q = _rotate_front(index_q, (cos, sin), glm).flatten(0, 1).to(q.dtype)
            weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
            keys, weights = index_keys.flatten(0, 1), weights.flatten(0, 1)
            indices = indexer_topk(index_q, keys, weights, indexer.index_topk, start, end)
    elif prev_topk_indices is not None:
        indices = prev_topk_indices.to(device)
    else:
        raise ValueError(f"layer {module.layer_idx} shares indices, but no layer before made any")

    out: Any = sparse_attention(
        q, kv.flatten(0, 1), indices, ranges=ranges, scale=module.scaling, v_dim=module.kv_lora_rank
    )
    out = torch.einsum("thc,hdc->thd", out, up_values)
    if value_bias is not None:
        out = out + value_bias
    out = module.o_proj(out.reshape(batch, length, -1))
    return (out, None, indices) if glm else (out, None)


def _check_prepared(mask: Mask | Tensor) -> None:
    """For a static cache `generate` makes the counts itself, so the guard sees no padding mask."""
    if isinstance(mask, Tensor):
        refuse_if(has_holes((mask.diff() > 0) & (mask[:, 1:] > 0)), HOLES)


def _up_projections(module: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """`kv_b_proj` as matrices (H, width, rank) for keys and for values, and the values' bias."""
    layer, rank = module.kv_b_proj, module.kv_lora_rank
    widths = [module.qk_nope_head_dim, module.v_head_dim]
    hooked = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    if type(layer) is nn.Linear and layer.bias is None and not hooked:
        weight, value_bias = layer.weight, None
    else:
        # LoRA, quantized or offloaded: whatever the layer is, it shows its matrix on the identity.
        images = layer(torch.eye(rank + 1, rank, dtype=hidden.dtype, device=hidden.device))
        weight = (images[:-1] - images[-1]).T
        # A bias on the keys cancels in the softmax.
        value_bias = images[-1].view(module.num_heads, -1)[:, widths[0] :]
    keys, values = weight.unflatten(0, (module.num_heads, -1)).split(widths, 1)
    return keys, values, value_bias


def _queries(module: Any, q_latent: Tensor, up_keys: Tensor, angles: Angles) -> Tensor:
    """(B · T, H, rank + rotary)."""
    q = module.q_b_proj(q_latent).unflatten(-1, (module.num_heads, -1))
    plain, rotary = q.split([module.qk_nope_head_dim, module.qk_rope_head_dim], -1)
    absorbed = torch.einsum("bthd,hdc->bthc", plain, up_keys)
    return torch.cat([absorbed, _rotate(rotary, angles, True)], -1).flatten(0, 1)


def _latents(module: Any, hidden: Tensor, angles: Angles) -> Tensor:
    """(B, T, rank + rotary)."""
    widths = [module.kv_lora_rank, module.qk_rope_head_dim]
    latent, rotary = module.kv_a_proj_with_mqa(hidden).split(widths, -1)
    rotary = _rotate(rotary[:, :, None], angles, True)[:, :, 0]
    return torch.cat([module.kv_a_layernorm(latent), rotary], -1)


def _rotate_front(x: Tensor, angles: Angles, interleaved: bool) -> Tensor:
    width = 2 * angles[0].shape[-1]
    return torch.cat([_rotate(x[..., :width], angles, interleaved), x[..., width:]], -1)


def _rotate(x: Tensor, angles: Angles, interleaved: bool) -> Tensor:
    """RoPE on (B, T, H, 2 · pairs). Queries and keys come out in the same order, as halves."""
    cos, sin = (angle[:, :, None] for angle in angles)
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)
