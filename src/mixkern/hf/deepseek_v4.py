"""The adapter for deepseek_v4: a window, compressed entries and a sink share one softmax."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from mixkern.hf.deepseek_cache import compressed_layer
from mixkern.hf.deepseek_compressor import Store, compress, extend_tail, group_documents, group_rows
from mixkern.hf.deepseek_rotary import Rotation
from mixkern.hf.deepseek_tokens import check_pass, document_counts, row_starts, running_counts
from mixkern.hf.layout import Documents, Layout
from mixkern.hf.masks import Mask
from mixkern.ops.sparse import indexer_topk, sparse_attention

OPERATION = "mixkern.sparse_attention"


def replaces(module: nn.Module) -> bool:
    return type(module).__name__ == "DeepseekV4Attention"


class _Tokens(NamedTuple):
    """Where this pass's tokens stand."""

    counts: Tensor  # (B, T): the tokens of its sequence up to each one, itself included
    documents: Documents | None = None
    running: Tensor | None = None  # `running_counts`, unless they are packed
    store: Store | None = None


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
    cache = past_key_values if cache is None else cache
    hidden, (batch, length), device = hidden_states, hidden_states.shape[:2], hidden_states.device
    mask, counted = attention_mask, None
    if isinstance(attention_mask, dict):
        mask, counted = attention_mask["sliding_attention"], attention_mask.get("compression")
    if documents := check_pass(module, mixkern_layout):
        tokens = _Tokens(document_counts(documents, device), documents)
    else:
        tokens = _in_rows(module, hidden, mask, counted, cache)

    cos, sin = position_embeddings[module.rope_layer_type]
    if module.compressor and counted is None and mask.kv_start is not None:
        # Before transformers 5.27 the default positions count padding, but the entries' do not.
        cos, sin = module.compressor.rotary_emb(hidden, tokens.counts - 1, "compress")
    rotate = Rotation(cos, sin)
    q_latent = module.q_a_norm(module.q_a_proj(hidden))
    q = module.q_b_proj(q_latent).view(batch, length, -1, module.head_dim)
    # `q_b_norm` has no weight, and would keep a float32 copy of q for its gradient.
    q = rotate(F.rms_norm(q, (module.head_dim,), eps=module.config.rms_norm_eps).to(q.dtype))
    kv = rotate(module.kv_norm(module.kv_proj(hidden)).unsqueeze(2))
    kv = kv.view(batch, 1, length, -1).to(q.dtype)
    if cache is not None:
        kv = cache.update(kv, kv, module.layer_idx)[0]

    offset = mask.q_offset
    offset = offset[:, None].to(device) if isinstance(offset, Tensor) else offset
    end = row_starts(batch, kv.shape[2], device) + offset
    end = end + torch.arange(1, length + 1, device=device)
    bounds = [end - tokens.counts.clamp(max=module.sliding_window), end]
    kv, indices = kv.flatten(0, 2), None
    if module.compressor:
        entries, indices, visible = _entries(module.compressor, hidden, q_latent, rotate, tokens)
        # The entries go first, so that the indexer's choices are rows of kv as they are.
        kv = torch.cat([entries.to(q.dtype), kv])
        bounds = [bound + len(entries) for bound in bounds] + visible
    ranges = torch.stack(bounds, -1).view(batch * length, -1, 2)

    out: Any = sparse_attention(
        q.flatten(0, 1), kv, indices, ranges=ranges, sinks=module.sinks, scale=module.scaling
    )
    # The values are the keys, so they carry RoPE, which is undone at the query's position.
    out = rotate(out.view(q.shape), undo=True)
    out = module.o_a_proj(out.reshape(batch, length, module.config.o_groups, -1))
    return module.o_b_proj(out.flatten(2)), None


def _in_rows(
    module: Any, hidden: Tensor, mask: Mask, counted: Tensor | None, cache: Cache | None
) -> _Tokens:
    """For one sequence a row. `counted` is the model's own running counts, where it makes them."""
    layer, past = None, 0
    if cache is not None:
        layer = compressed_layer(cache, module.layer_idx) if module.compressor else None
        past = cache.get_seq_length(module.layer_idx)
    running = running_counts(mask if counted is None else counted, past, hidden)
    if layer is None:
        return _Tokens(running[:, 1:], running=running)
    # Without padding the host knows when no group ends, as in most steps of decoding.
    rate, waiting = module.compressor.compress_rate, None
    simple = mask.kv_start is None and not (layer.is_compileable or layer.record_past)
    if simple and past and past % rate + hidden.shape[1] < rate:
        waiting = past % rate
    store = Store(layer, running if counted is None else counted, waiting)
    return _Tokens(running[:, 1:], running=running, store=store)


def _entries(
    compressor: Any,
    hidden: Tensor,
    q_latent: Tensor,
    rotate: Rotation,
    tokens: _Tokens,
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """All the entries, flat. Then each token's: as chosen indices, or as a start and an end."""
    rate, indexer = compressor.compress_rate, getattr(compressor, "indexer", None)
    counts, documents, running, store = tokens
    pooled: Callable[[Any, str], Tensor]
    if store is not None and store.waiting is not None:
        pooled = functools.partial(extend_tail, hidden=hidden, store=store)
    else:
        if documents is not None:
            grouping, start = group_documents(documents, counts, rate)
        else:
            assert running is not None
            grouping = group_rows(running, rate)
        turn = Rotation(*compressor.rotary_emb(hidden, grouping.positions, "compress"))
        pooled = functools.partial(
            compress, hidden=hidden, grouping=grouping, rotate=turn, store=store
        )

    entries = pooled(compressor, "compressor")
    if documents is None:
        start = row_starts(len(counts), entries.shape[1], counts.device).expand_as(counts)
    end, rows = start + counts // rate, entries.flatten(0, 1)
    choosing = indexer is not None and entries.shape[1] > indexer.index_topk
    if indexer is not None and (choosing or store):
        with torch.no_grad():
            keys = pooled(indexer, "indexer")
            if choosing:
                indices = _choose(
                    indexer, hidden, q_latent, rotate, keys, start.flatten(), end.flatten()
                )
                return rows, indices, []
    return rows, None, [start, end]


def _choose(
    indexer: Any,
    hidden: Tensor,
    q_latent: Tensor,
    rotate: Rotation,
    keys: Tensor,
    start: Tensor,
    end: Tensor,
) -> Tensor:
    """Each token's best entries among rows `start` to `end` of the flattened keys."""
    q = indexer.q_b_proj(q_latent).unflatten(-1, (indexer.num_heads, -1))
    q = rotate(q).flatten(0, 1)
    weights = indexer.scorer.weights_proj(hidden).flatten(0, 1)
    return indexer_topk(q, keys.flatten(0, 1).to(q.dtype), weights, indexer.index_topk, start, end)
