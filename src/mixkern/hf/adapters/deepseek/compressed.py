"""The adapter for layers in which a window, compressed entries and a sink share one softmax."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from mixkern._core.backends import LIMITS
from mixkern.hf.adapters.adapter import Adapter
from mixkern.hf.adapters.deepseek.compressor import Groups, compress, group_tokens
from mixkern.hf.adapters.deepseek.keys import Keys, check_pass, row_starts, split_heads
from mixkern.hf.adapters.deepseek.rotary import Rotation
from mixkern.hf.adapters.norm import Gain, apply
from mixkern.hf.adapters.plain import sole_input
from mixkern.hf.inputs.batch import Batch
from mixkern.ops.indexer import indexer_topk
from mixkern.ops.sparse_attention import sparse_attention


def attend(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: dict[str, tuple[Tensor, Tensor]],
    cache: Cache | None = None,
    mixkern_batch: Batch | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    batch, hidden = check_pass(module, mixkern_batch), hidden_states
    rotate = Rotation(*position_embeddings[module.rope_layer_type])
    q_latent = module.q_a_norm(module.q_a_proj(hidden))
    q = rotate(module.q_b_norm(split_heads(module, module.q_b_proj(q_latent), module.head_dim)))
    keys, indices = Keys(batch, hidden, cache, module.layer_idx, module.sliding_window), None
    if module.compressor is not None:
        rate = module.config.compress_rates[module.layer_type]
        groups = group_tokens(batch, hidden, rate, cache, module.layer_idx)
    kv = rotate(module.kv_norm(module.kv_proj(hidden)).unsqueeze(2)).transpose(1, 2).to(q.dtype)
    if cache is not None:
        kv = cache.update(kv, kv, module.layer_idx)[0]
    kv, bounds = keys.flatten(kv[:, 0]), [keys.start, keys.end]
    if module.compressor is not None:
        entries, indices, visible = module.compressor(hidden, q_latent, rotate, groups)
        # The entries go first, so that the indexer's choices are rows of kv as they are.
        kv = torch.cat([entries.to(q.dtype), kv])
        bounds = [bound + len(entries) for bound in bounds] + visible
    ranges = torch.stack(bounds, -1).unflatten(-1, (-1, 2))

    out: Any = sparse_attention(
        q.flatten(0, 1), kv, indices, ranges=ranges, sinks=module.sinks, scale=module.scaling
    )
    # The values are the keys, so they carry RoPE, which is undone at the query's position.
    out = rotate(out.view(q.shape), undo=True)
    out = module.o_a_proj(out.reshape(*hidden.shape[:2], module.config.o_groups, -1))
    return module.o_b_proj(out.flatten(2)), None


def make_entries(
    compressor: Any, hidden: Tensor, q_latent: Tensor, rotate: Rotation, groups: Groups
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """All the entries, flat. Then each token's: as chosen indices, or as a start and an end."""
    entries = compress(compressor, "compressor", hidden, groups)
    start = row_starts(len(entries), entries.shape[1], hidden.device)
    if groups.first is not None:
        start = start + groups.first
    end = start + groups.counts // compressor.compress_rate
    visible, indices = [start.expand_as(end).flatten(), end.flatten()], None
    if compressor.indexer is not None:
        indices = compressor.indexer(hidden, q_latent, rotate, groups, entries.shape[1], visible)
    return entries.flatten(0, 1), indices, visible if indices is None else []


@torch.no_grad()
def index(
    indexer: Any,
    hidden: Tensor,
    q_latent: Tensor,
    rotate: Rotation,
    groups: Groups,
    entries: int,
    visible: list[Tensor],
) -> Tensor | None:
    """Each token's best entries, or None if rows have so few that it would choose them all."""
    choosing = entries > indexer.index_topk
    if choosing or groups.layer is not None:
        keys = compress(indexer, "indexer", hidden, groups)
    if not choosing:
        return None
    q = rotate(indexer.q_b_proj(q_latent).unflatten(-1, (indexer.num_heads, -1)))
    return indexer.scorer(q, keys, hidden, indexer.index_topk, visible)


def choose(
    scorer: Any, q: Tensor, keys: Tensor, hidden: Tensor, topk: int, visible: list[Tensor]
) -> Tensor:
    weights = scorer.weights_proj(hidden).flatten(0, 1)
    return indexer_topk(q.flatten(0, 1), keys.flatten(0, 1).to(q.dtype), weights, topk, *visible)


def normalize(norm: Any, x: Tensor) -> Tensor:
    """The stock norm would keep a float32 copy of the queries for their gradient."""
    if sole_input((x,), {}) is None:
        return F.rms_norm(x, x.shape[-1:], eps=norm.variance_epsilon).to(x.dtype)
    return apply(Gain(None, norm.variance_epsilon, 0.0, False), x)


def _sizes(module: Any) -> list[tuple[str, int, int]]:
    return [
        ("head size", module.head_dim, LIMITS["sparse_attention"]["D"]),
        ("index head size", module.config.index_head_dim, LIMITS["indexer_topk"]["D"]),
    ]


COMPRESSED = Adapter(
    "mixkern.sparse_attention",
    _sizes,
    attend,
    {
        "Compressor": make_entries,
        "Indexer": index,
        "IndexerScorer": choose,
        "UnweightedRMSNorm": normalize,
    },
)
