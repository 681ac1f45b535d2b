"""Two-layer transformers models with random weights, at transformers' default widths."""

import copy
from typing import Any

import torch

import mixkern
from mixkern.bench.case import Setup
from mixkern.bench.published import sharing_weights

_MAMBA_THEN_ATTENTION = ["linear_attention", "full_attention"]
_DENSE_THEN_EXPERTS = {"n_routed_experts": 32, "first_k_dense_replace": 1}

# What differs from the defaults: one layer of each kind, and at most 32 experts.
SETTINGS: dict[str, dict[str, Any]] = {
    "gpt_oss": {"num_local_experts": 32},
    "gemma2": {
        "hidden_size": 3584,
        "intermediate_size": 14336,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
    "mamba2": {"hidden_size": 2560, "num_heads": 80, "n_groups": 1},
    "deepseek_v4": {
        "n_routed_experts": 32,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
    },
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": _MAMBA_THEN_ATTENTION},
    # Its layers are half-blocks: a mixer, or an MLP.
    "nemotron_h": {
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
    },
    "falcon_h1": {},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"]},
    "deepseek_v32": _DENSE_THEN_EXPERTS,
    "glm_moe_dsa": _DENSE_THEN_EXPERTS,
}

# Without a GPU, each of these replaces the setting of that name, where a model has one.
_SMALL = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 128),
    **dict.fromkeys(["shared_intermediate_size", "moe_shared_expert_intermediate_size"], 128),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "o_lora_rank", "index_topk"], 32),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads"], 4),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "n_mamba_heads"], 4),
    **dict.fromkeys(["num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["n_groups", "n_group", "topk_group"], 1),
    **dict.fromkeys(["chunk_size", "mamba_chunk_size", "sliding_window"], 32),
    "mamba_d_ssm": 256,
    "index_n_heads": 16,
    "num_experts_per_tok": 2,
    "initializer_range": 128**-0.5,
}
VOCABULARY = 1024


def stock_and_patched(name: str, setup: Setup) -> tuple[Any, Any]:
    """A model on transformers' default attention, and a patched one that shares its weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings: dict[str, Any] = {"num_hidden_layers": 2, "vocab_size": VOCABULARY, "pad_token_id": 0}
    settings |= {"bos_token_id": 1, "eos_token_id": None, **copy.deepcopy(SETTINGS[name])}
    if setup.reduced:
        defaults = AutoConfig.for_model(name).to_dict()
        settings |= {key: size for key, size in _SMALL.items() if defaults.get(key) is not None}
    with setup.device:
        stock = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(name, **settings), dtype=setup.dtype
        )
    for key, table in stock.named_buffers():
        if key.endswith("tid2eid"):  # deepseek_v4 would send every token to expert 0
            scores = torch.rand(len(table), stock.config.n_routed_experts)
            table.copy_(scores.topk(table.shape[1]).indices)
    patched = sharing_weights(stock)
    mixkern.patch(patched)
    return stock, patched
