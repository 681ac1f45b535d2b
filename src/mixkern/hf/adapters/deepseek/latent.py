"""The adapters for latent attention under an indexer.

Keys and values are never expanded to heads. `kv_b_proj` is absorbed into the queries and the
output instead, so that all heads read one row of latents for each token.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from mixkern._core.backends import LIMITS
from mixkern._versions.torch import has_forward_hooks
from mixkern.hf.adapters.adapter import Adapter
from mixkern.hf.adapters.deepseek.keys import Keys, check_pass, split_heads
from mixkern.hf.inputs.batch import Batch
from mixkern.hf.packed_linear import PackedLinear, values_of
from mixkern.ops.indexer import indexer_topk
from mixkern.ops.sparse_attention import sparse_attention

Angles = tuple[Tensor, Tensor]  # cos and sin, (B, T, 1, pairs)


def attend(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return _attend(module, False, *args, **kwargs)[0], None


def attend_sharing(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None, Tensor | None]:
    """For layers that hand their indices on, whose indexers also turn adjacent pairs."""
    out, indices = _attend(module, True, *args, **kwargs)
    return out, None, indices


@torch.no_grad()
def index(
    indexer: Any, hidden: Tensor, q_latent: Tensor | None, angles: Angles, interleaved: bool
) -> tuple[Tensor, ...]:
    """The pass's index keys. With `q_latent`, also its index queries and their weights."""
    keys = rotate_front(indexer.k_norm(indexer.wk(hidden)).unsqueeze(2), angles, interleaved)
    if q_latent is None:
        return (keys.squeeze(2),)
    q = rotate_front(
        indexer.wq_b(q_latent).unflatten(-1, (indexer.n_heads, -1)), angles, interleaved
    )
    weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
    return keys.squeeze(2), q.flatten(0, 1), weights.flatten(0, 1)


def _attend(
    module: Any,
    interleaved: bool,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: None = None,
    cache: Cache | None = None,
    past_key_values: Cache | None = None,  # the cache's name before transformers 5.24
    prev_topk_indices: Tensor | None = None,
    mixkern_batch: Batch | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    batch = check_pass(module, mixkern_batch)
    hidden, cache = hidden_states, past_key_values if cache is None else cache
    cos, sin = angles_of(position_embeddings, module.qk_rope_head_dim)
    keys, topk = Keys(batch, hidden, cache, module.layer_idx, None), module.config.index_topk
    choosing = (keys.width if batch.documents is None else batch.documents.longest) > topk

    q_latent = module.q_a_layernorm(module.q_a_proj(hidden))
    unabsorbed = split_heads(module, module.q_b_proj(q_latent), module.qk_head_dim)
    up_keys, up_values, value_bias = up_projections(module, hidden)
    q = absorb(module, unabsorbed, up_keys, (cos, sin))
    kv = latents(module, hidden, (cos, sin)).to(q.dtype)
    if module.indexer is None:
        index_keys = kv[..., :1]  # a layer that shares indices has none, but a cache needs values
    else:
        asked = q_latent if choosing else None
        index_keys, *queries = module.indexer(hidden, asked, (cos, sin), interleaved)
    if cache is not None:
        # As keys and values they are cropped, reordered and offloaded by every kind of cache.
        given = kv.unsqueeze(1), index_keys.unsqueeze(1).to(q.dtype)
        kv, index_keys = (x.select(1, 0) for x in cache.update(*given, module.layer_idx))

    indices = ranges = None
    if not choosing:
        ranges = torch.stack([keys.start, keys.end], -1)[:, None]
    elif module.indexer is not None:
        index_q, index_keys = queries[0].to(q.dtype), keys.flatten(index_keys).to(q.dtype)
        indices = indexer_topk(index_q, index_keys, queries[1], topk, keys.start, keys.end)
    elif prev_topk_indices is not None:
        indices = prev_topk_indices.to(hidden.device)
    else:
        raise ValueError(f"layer {module.layer_idx} shares indices, but no layer before made any")

    out: Any = sparse_attention(
        q, keys.flatten(kv), indices, ranges=ranges, scale=module.scaling, v_dim=module.kv_lora_rank
    )
    return project_out(module, out.unflatten(0, hidden.shape[:2]), up_values, value_bias), indices


def project_out(module: Any, out: Tensor, up_values: Tensor, value_bias: Tensor | None) -> Tensor:
    """From each head's sum of latents, (B, T, H, rank), to the layer's result."""
    out = torch.einsum("bthc,hdc->bthd", out, up_values)
    return module.o_proj((out if value_bias is None else out + value_bias).flatten(2))


def up_projections(module: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """`kv_b_proj` as matrices (H, width, rank) for keys and for values, and the values' bias."""
    layer, rank = module.kv_b_proj, module.kv_lora_rank
    widths = [module.qk_nope_head_dim, module.v_head_dim]
    hooked = has_forward_hooks(layer) or "forward" in vars(layer)
    if type(layer) in (nn.Linear, PackedLinear) and layer.bias is None and not hooked:
        weight, value_bias = values_of(layer), None
    else:
        # LoRA, quantized or offloaded: whatever the layer is, it shows its matrix on the identity.
        images = layer(torch.eye(rank + 1, rank, dtype=hidden.dtype, device=hidden.device))
        weight = (images[:-1] - images[-1]).T
        # A bias on the keys cancels in the softmax.
        value_bias = images[-1].view(module.num_heads, -1)[:, widths[0] :]
    keys, values = weight.unflatten(0, (module.num_heads, -1)).split_with_sizes(widths, 1)
    return keys, values, value_bias


def absorb(module: Any, q: Tensor, up_keys: Tensor, angles: Angles) -> Tensor:
    """(B · T, H, rank + rotary)."""
    plain, rotary = q.split_with_sizes([module.qk_nope_head_dim, module.qk_rope_head_dim], -1)
    absorbed = torch.einsum("bthd,hdc->bthc", plain, up_keys)
    return torch.cat([absorbed, _rotate(rotary, angles, True)], -1).flatten(0, 1)


def latents(module: Any, hidden: Tensor, angles: Angles) -> Tensor:
    """(B, T, rank + rotary)."""
    widths = [module.kv_lora_rank, module.qk_rope_head_dim]
    latent, rotary = module.kv_a_proj_with_mqa(hidden).split_with_sizes(widths, -1)
    rotary = _rotate(rotary.unsqueeze(2), angles, True).squeeze(2)
    return torch.cat([module.kv_a_layernorm(latent), rotary], -1)


def angles_of(embeddings: tuple[Tensor, Tensor], width: int) -> Angles:
    cos, sin = (x[..., None, : width // 2] for x in embeddings)
    return cos, sin


def rotate_front(x: Tensor, angles: Angles, interleaved: bool) -> Tensor:
    width = 2 * angles[0].shape[-1]
    front, rest = x.split_with_sizes([width, x.shape[-1] - width], -1)
    return torch.cat([_rotate(front, angles, interleaved), rest], -1)


def _rotate(x: Tensor, angles: Angles, interleaved: bool) -> Tensor:
    """RoPE on (B, T, H, 2 · pairs). Queries and keys come out in the same order, as halves."""
    cos, sin = angles
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def _sizes(module: Any) -> list[tuple[str, int, int]]:
    return [
        (
            "latent size",
            module.kv_lora_rank + module.qk_rope_head_dim,
            LIMITS["sparse_attention"]["D"],
        ),
        ("index head size", module.config.index_head_dim, LIMITS["indexer_topk"]["D"]),
    ]


_OPERATION = "mixkern.indexer_topk + mixkern.sparse_attention"
LATENT = Adapter(_OPERATION, _sizes, attend, {"Indexer": index})
SHARING_LATENT = Adapter(_OPERATION, _sizes, attend_sharing, {"Indexer": index})
