"""The adapter for latent attention without RoPE, whose indexer picks groups of tokens.

Groups are counted from a sequence's first real token. The group that starts at row r of the flat
keys has the number r // size, which no other sequence's complete group can have.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from mixkern._core.checks import wide
from mixkern.hf.adapters.adapter import Adapter
from mixkern.hf.adapters.deepseek import latent
from mixkern.hf.adapters.deepseek.keys import Keys, check_pass, split_heads
from mixkern.hf.inputs.batch import Batch
from mixkern.ops.indexer import indexer_topk
from mixkern.ops.sparse_attention import sparse_attention


def attend(
    module: Any,
    hidden_states: Tensor,
    attention_mask: None = None,
    cache: Cache | None = None,
    past_key_values: Cache | None = None,  # the cache's name before transformers 5.24
    prev_topk_indices: Tensor | None = None,
    mixkern_batch: Batch | None = None,
    **_: Any,
) -> tuple[Tensor, None, Tensor | None]:
    batch, config = check_pass(module, mixkern_batch), module.config
    hidden, cache = hidden_states, past_key_values if cache is None else cache
    keys, size = Keys(batch, hidden, cache, module.layer_idx, None), config.index_kpool
    longest = keys.width if batch.documents is None else batch.documents.longest
    choosing = longest >= config.index_topk + size

    q_latent = module.q_a_layernorm(module.q_a_proj(hidden))
    q = split_heads(module, module.q_b_proj(q_latent), module.qk_head_dim)
    up_keys, up_values, value_bias = latent.up_projections(module, hidden)
    q = torch.einsum("bthd,hdc->bthc", q, up_keys).flatten(0, 1)
    kv = module.kv_a_layernorm(module.kv_a_proj_with_mqa(hidden)).to(q.dtype)
    members = kv[..., :1]  # a layer that shares indices has none, but a cache needs values
    if module.indexer is not None:
        members, *queries = module.indexer(hidden, q_latent if choosing else None)
    if cache is not None:
        # As keys and values they are cropped, reordered and offloaded by every kind of cache.
        cached = cache.update(kv[:, None], members[:, None].to(q.dtype), module.layer_idx)
        kv, members = (x[:, 0] for x in cached)

    tail = keys.end - (keys.end - keys.start) % size  # where the incomplete group starts
    end = keys.end if config.index_kpool_always_select_tail else tail
    ranges = torch.stack([tail if choosing else keys.start, end], -1)[:, None]
    if not choosing:
        indices = None
    elif module.indexer is not None:
        pooled = _pool(keys.flatten(members), queries[2], _sequence_starts(keys, batch, len(kv)))
        indices = _choose(queries[0].to(q.dtype), pooled, queries[1], keys.start, tail, config)
    elif prev_topk_indices is not None:
        indices = prev_topk_indices.to(hidden.device)
    else:
        raise ValueError(f"layer {module.layer_idx} shares indices, but no layer before made any")

    out: Any = sparse_attention(q, keys.flatten(kv), indices, ranges=ranges, scale=module.scaling)
    out = latent.project_out(module, out.unflatten(0, hidden.shape[:2]), up_values, value_bias)
    return out, None, indices if module.next_skip_topk else None


@torch.no_grad()
def index(indexer: Any, hidden: Tensor, q_latent: Tensor | None) -> tuple[Tensor, ...]:
    """Each token's key beside its gates, which weigh it in its group.

    With `q_latent`, also the index queries, their weights, and the gates' bias for each place.
    """
    gates = F.linear(hidden, indexer.index_kpool_compress_gate)
    members = torch.cat([indexer.k_norm(indexer.wk(hidden)).to(gates.dtype), gates], -1)
    if q_latent is None:
        return (members,)
    q = indexer.wq_b(q_latent).unflatten(-1, (indexer.n_heads, -1))
    weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
    # A copy, since sharding frees the weight after this call.
    bias = indexer.index_kpool_compress_ape.to(wide(gates.dtype), copy=True)
    return members, q.flatten(0, 1), weights.flatten(0, 1), bias


def _sequence_starts(keys: Keys, batch: Batch, rows: int) -> Tensor:
    """For each row of the flat keys, the row at which its sequence starts."""
    starts = keys.start.view(rows, -1)
    if batch.documents is None:
        return starts[:, -1:].expand(-1, keys.width).flatten()
    return keys.flatten(starts)


def _pool(members: Tensor, bias: Tensor, starts: Tensor) -> Tensor:
    """The groups' keys. Those of incomplete groups mean nothing, and no token sees them."""
    size, device = len(bias), members.device
    # However its sequence is aligned, group n holds row n · size + size − 1.
    shifts = starts[size - 1 :: size] % size
    rows = torch.arange(len(shifts) * size, device=device).view(-1, size) + shifts[:, None]
    keys, gates = members[rows.clamp(max=len(members) - 1)].chunk(2, -1)
    return ((gates + bias).softmax(1) * keys).sum(1)


def _choose(
    q: Tensor, pooled: Tensor, weights: Tensor, start: Tensor, end: Tensor, config: Any
) -> Tensor:
    """(T, index_topk): the rows of each token's best groups, and then negative numbers."""
    size, topk = config.index_kpool, config.index_topk // config.index_kpool
    groups = indexer_topk(q, pooled.to(q.dtype), weights, topk, start // size, end // size)
    firsts = torch.where(groups < 0, -size, groups * size + (start % size).int()[:, None])
    return (firsts[..., None] + torch.arange(size, device=q.device, dtype=torch.int32)).flatten(1)


POOLED = Adapter(latent.LATENT.operation, latent.LATENT.sizes, attend, {"Indexer": index})
