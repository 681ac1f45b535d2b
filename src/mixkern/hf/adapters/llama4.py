"""The adapters for Llama 4's attention without RoPE, and for its experts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from mixkern._core.backends import LIMITS
from mixkern.hf.adapters import attention
from mixkern.hf.adapters.adapter import Adapter, Layer
from mixkern.hf.adapters.plain import is_plain
from mixkern.hf.inputs.batch import Batch
from mixkern.hf.inputs.positions import default_positions
from mixkern.hf.options import Options
from mixkern.hf.patching.classes import has_own_forward, stock_class, stock_forward
from mixkern.hf.refusals import refuse_unread
from mixkern.ops.moe import moe_experts


def attend(module: Any, *args: Any, mixkern_batch: Batch | None = None, **kwargs: Any) -> Any:
    if module.use_rope or not module.attn_temperature_tuning:
        return stock_forward(module)(module, *args, **kwargs)
    return _attend_tuned(module, mixkern_batch or refuse_unread(), *args, **kwargs)


def _attend_tuned(
    module: Any,
    batch: Batch,
    hidden_states: Tensor,
    position_embeddings: Tensor,
    attention_mask: Any,
    cache: Cache | None = None,
    past_key_values: Cache | None = None,  # the cache's name before transformers 5.24
    **_: Any,
) -> tuple[Tensor, None]:
    """Queries grow with their place. The stock layer counts padding and other documents in it."""
    hidden, cache = hidden_states, past_key_values if cache is None else cache
    q, k, v = (
        projection(hidden).unflatten(-1, (-1, module.head_dim)).transpose(1, 2)
        for projection in (module.q_proj, module.k_proj, module.v_proj)
    )
    cached = 0 if cache is None else cache.get_seq_length(module.layer_idx)
    steps = ((default_positions(batch, cached, hidden, False) + 1) / module.floor_scale).floor()
    q = (q * (steps.log1p() * module.attn_scale + 1)[:, None, :, None]).to(q.dtype)
    if cache is not None:
        k, v = cache.update(k, v, module.layer_idx)
    dropout = module.attention_dropout
    out, _weights = attention.attend(module, q, k, v, attention_mask, module.scaling, dropout)
    return module.o_proj(out.flatten(2)), None


def find(model: nn.Module, options: Options) -> Iterator[Layer]:
    if not options.experts:
        return
    for path, module in model.named_modules():
        if stock_class(module).__name__ != "Llama4TextMoe" or has_own_forward(module):
            continue
        for experts in filter(_are_experts, module.modules()):
            is_silu = type(experts.act_fn).__name__.startswith("SiLU")
            if is_silu and all(map(is_plain, experts.parameters())):
                yield Layer(path, module, EXPERTS)


def _are_experts(module: nn.Module) -> bool:
    return stock_class(module).__name__ == "Llama4TextExperts" and not has_own_forward(module)


def route(module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The stock layer sends every token to every expert, times a score that is mostly zero."""
    hidden = hidden_states.reshape(-1, module.hidden_dim)
    scores, logits = module.router(hidden)
    scores, ids = scores.topk(module.top_k)
    routed = module.experts((hidden[:, None] * scores[..., None]).flatten(0, 1), ids.view(-1, 1))
    return module.shared_expert(hidden) + routed.unflatten(0, ids.shape).sum(1), logits


def run_experts(experts: Any, hidden_states: Tensor, ids: Tensor | None = None) -> Tensor:
    if ids is None:
        return stock_forward(experts)(experts, hidden_states)
    weights = torch.ones_like(ids, dtype=torch.float32)
    return moe_experts(hidden_states, ids, weights, experts.gate_up_proj.mT, experts.down_proj.mT)


TUNED = replace(attention.ATTENTION, forward=attend)
EXPERTS = Adapter(
    "mixkern.moe_experts",
    lambda module: [("number", module.num_experts, LIMITS["moe_experts"]["E"])],
    route,
    {"Llama4TextExperts": run_experts},
)
