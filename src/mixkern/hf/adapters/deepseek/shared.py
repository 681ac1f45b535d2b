"""The adapter for Mistral Large 4's latent attention under an indexer.

Its queries are scaled by their position, some layers have no RoPE, and a layer may read the
latents of an earlier one.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from mixkern.hf.adapters.adapter import Adapter
from mixkern.hf.adapters.deepseek import latent
from mixkern.hf.adapters.deepseek.keys import Keys, check_pass, split_heads
from mixkern.hf.adapters.deepseek.latent import Angles
from mixkern.hf.inputs.batch import Batch
from mixkern.ops.indexer import indexer_topk
from mixkern.ops.sparse_attention import sparse_attention


def attend(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    shared_kv_states: Any,
    position_ids: Tensor,
    cache: Cache | None = None,
    prev_topk_indices: Tensor | None = None,
    mixkern_batch: Batch | None = None,
    **_: Any,
) -> tuple[Tensor, None, Tensor | None]:
    batch, hidden, config = check_pass(module, mixkern_batch), hidden_states, module.config
    cos, sin = latent.angles_of(position_embeddings, config.qk_rope_head_dim)
    q = split_heads(module, module.q_proj(hidden), module.qk_head_dim)
    q = module.softmax_scaling(q, position_ids, head_dim_first=False)
    up_keys, up_values, value_bias = latent.up_projections(module, hidden)
    if module.use_rope:
        q = latent.absorb(module, q, up_keys, (cos, sin))
    else:
        q = torch.einsum("bthd,hdc->bthc", q, up_keys).flatten(0, 1)

    kv = None
    if not module.is_kv_shared_layer or module.indexer is not None:  # or else it has no cache
        keys = Keys(batch, hidden, cache, module.layer_idx, None)
    if module.is_kv_shared_layer:
        latents, start, end = (x.to(q.device) for x in shared_kv_states[_source(module)])
        width = len(latents) // len(hidden)
    else:
        start, end, width = keys.start, keys.end, keys.width
        kv = _latents(module, hidden, (cos, sin)).to(q.dtype)
    longest = width if batch.documents is None else batch.documents.longest
    choosing, index_keys = longest > config.index_topk, None
    if module.indexer is not None:
        index_keys, *queries = module.indexer(
            hidden, position_ids if choosing else None, (cos, sin)
        )
        index_keys = index_keys.to(q.dtype)
    kv, index_keys = _cached(cache, module.layer_idx, kv, index_keys)
    if kv is not None:
        latents = keys.flatten(kv)
    if module.store_full_length_kv:
        shared_kv_states[module.layer_idx] = latents, start, end  # offloading takes only tensors

    indices = ranges = None
    if not choosing:
        ranges = torch.stack([start, end], -1)[:, None]
    elif index_keys is not None:
        index_q, index_keys = queries[0].to(q.dtype), keys.flatten(index_keys)
        indices = indexer_topk(index_q, index_keys, queries[1], config.index_topk, start, end)
    elif prev_topk_indices is not None:
        indices = prev_topk_indices.to(q.device)
    else:
        raise ValueError(f"layer {module.layer_idx} shares indices, but no layer before made any")

    options: dict[str, Any] = {"scale": module.scaling, "v_dim": module.kv_lora_rank}
    out: Any = sparse_attention(q, latents, indices, ranges=ranges, **options)
    out = latent.project_out(module, out.unflatten(0, hidden.shape[:2]), up_values, value_bias)
    return out, None, indices


@torch.no_grad()
def index(
    indexer: Any, hidden: Tensor, positions: Tensor | None, angles: Angles
) -> tuple[Tensor, ...]:
    """The pass's index keys. With `positions`, also its index queries and their weights."""

    def rotate(x: Tensor) -> Tensor:
        return latent.rotate_front(x, angles, True) if indexer.use_rope else x

    keys = rotate(indexer.k_norm(indexer.wk(hidden))[:, :, None])[:, :, 0]
    if positions is None:
        return (keys,)
    q = indexer.wq_b(indexer.q_input_norm(hidden)).unflatten(-1, (indexer.n_heads, -1))
    q = rotate(indexer.softmax_scaling(q, positions, head_dim_first=False))
    weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
    return keys, q.flatten(0, 1), weights.flatten(0, 1)


def _latents(module: Any, hidden: Tensor, angles: Angles) -> Tensor:
    if module.use_rope:
        return latent.latents(module, hidden, angles)
    return module.kv_a_layernorm(module.kv_a_proj_with_mqa(hidden))


def _source(module: Any) -> int:
    """The stock layer reads the latest latents that were stored with its own kind of positions."""
    modes, ropes = module.config.kv_sharing_modes, module.config.no_rope_layers
    earlier = range(module.layer_idx)
    return [x for x in earlier if modes[x] == "store" and ropes[x] == module.use_rope][-1]


def _cached(cache: Cache | None, layer: int, *pair: Tensor | None) -> tuple[Tensor | None, ...]:
    """Latents and index keys, kept as keys and values. One that is absent has a stand-in there."""
    present = [x for x in pair if x is not None]
    if cache is None or not present:
        return pair
    keys, values = ((present[0][..., :1] if x is None else x)[:, None] for x in pair)
    whole = cache.update(keys, values, layer)
    return tuple(None if x is None else y[:, 0] for x, y in zip(pair, whole, strict=True))


SHARED = Adapter(latent.LATENT.operation, latent.LATENT.sizes, attend, {"Indexer": index})
