"""Compare patched with eager on a tiny random model of each architecture named, listed or not.

python -m tests.hf.survey MODEL_TYPE ...
"""

import copy
import sys
from functools import partial

import torch
import transformers
from transformers import AutoConfig

from mixkern._core.accuracy import relative_error
from mixkern.hf.architectures import ARCHITECTURES
from mixkern.hf.architectures.row import Architecture
from tests.hf import rows, tiny

SMALL = tiny.COMMON | dict(
    num_hidden_layers=4,
    sliding_window=tiny.WINDOW,
    use_sliding_window=True,
    max_window_layers=2,
    sliding_window_pattern=2,
    attn_logit_softcapping=2.0,
    moe_intermediate_size=32,
    shared_expert_intermediate_size=32,
    num_experts=4,
    num_local_experts=4,
    n_routed_experts=4,
    moe_num_experts=4,
    num_experts_per_tok=2,
    moe_k=2,
    moe_topk=2,
    n_group=1,
    topk_group=1,
    first_k_dense_replace=1,
    ffn_dim=48,
    word_embed_proj_dim=64,
    rotary_dim=8,
    vocab_size_per_layer_input=tiny.VOCAB,
    hidden_size_per_layer_input=8,
)
LATENT = dict(
    num_key_value_heads=4,
    head_dim=8,
    kv_lora_rank=16,
    q_lora_rank=16,
    qk_rope_head_dim=8,
    qk_nope_head_dim=16,
    v_head_dim=16,
)
_SHARED_KEYS = dict(num_kv_shared_layers=2, use_bidirectional_attention="vision")


def _spatial(*sections, **others):
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=list(sections))
    return dict(rope_parameters=rope | others)


_GROWING = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, llama_4_scaling_beta=0.5)
_GROWING |= dict(original_max_position_embeddings=8)
SPECIAL = {
    **dict.fromkeys(
        [
            "cosmos3_edge_text",
            "glm4v_text",
            "glm_ocr_text",
            "paddleocr_vl_text",
            "qwen2_5_vl_text",
            "qwen2_vl_text",
            "qwen3_vl_text",
        ],
        _spatial(4, 2, 2),
    ),
    "qwen3_vl_moe_text": _spatial(4, 2, 2) | dict(sliding_window=None),
    "mistral_large4_text": dict(
        num_hidden_layers=6,
        index_topk=12,
        index_n_heads=16,
        index_head_dim=32,
        no_rope_layers=[1, 0, 1, 0, 1, 1],
        kv_source_layers=[0, 1, 0, 1, 4, 4],
        indexer_types=["full", "shared", "full", "shared", "full", "shared"],
    ),
    "ernie4_5_vl_moe_text": _spatial(3, 3, 2) | dict(moe_intermediate_size=[32, 16]),
    "glm4v_moe_text": _spatial(2, 1, 1, partial_rotary_factor=0.5),
    "llama4_text": dict(
        attention_chunk_size=7,
        no_rope_layer_interval=2,
        floor_scale=5,
        attn_scale=0.5,
        intermediate_size_mlp=48,
    ),
    "cohere_compass_text": dict(
        rope_parameters={
            "full_attention": dict(rope_type="default", rope_theta=1e4, mrope_section=[4, 2, 2])
        }
    ),
    "ctrl": dict(dff=48),
    "dbrx": dict(
        d_model=64,
        attn_config=dict(kv_n_heads=2, rope_theta=1e4, clip_qkv=8.0),
        ffn_config=dict(ffn_hidden_size=64, moe_top_k=2),  # one expert would leave its router idle
    ),
    "dots1": dict(n_shared_experts=1),
    "gemma3n_text": dict(num_kv_shared_layers=2),
    "gemma4_text": _SHARED_KEYS,
    "gemma4_unified_text": _SHARED_KEYS,
    "longcat_flash": dict(num_layers=2, ffn_hidden_size=48, expert_ffn_hidden_size=32),
    "mamba2": dict(num_heads=8),
    "mistral4": dict(head_dim=24, rope_parameters=_GROWING),
}


def small_config(name, **overrides):
    default = AutoConfig.for_model(name)
    known = default.to_dict().keys() | default.attribute_map.keys()
    settings = SMALL | (LATENT if "kv_lora_rank" in known else {})
    settings = {key: value for key, value in settings.items() if key in known}
    if "sliding_attention" in (getattr(default, "layer_types", None) or ()):
        settings["layer_types"] = ["sliding_attention", "full_attention"] * 2
    return AutoConfig.for_model(name, **copy.deepcopy(settings | SPECIAL.get(name, {}) | overrides))


@torch.no_grad()
def check_bfloat16(model, stock):
    ids, mask = tiny.batch()
    assert (
        relative_error(tiny.logits(model.bfloat16(), ids, mask), tiny.alone(stock, ids, mask)) < 0.3
    )


@torch.no_grad()
def check_rows(model, stock, mark, documents):
    rows.check_logits(model, stock, rows.draw(0, documents), mark)


CHECKS = {
    "left": partial(tiny.check_logits, side="left"),
    "right": partial(tiny.check_logits, side="right"),
    "dynamic": tiny.check_generation,
    "static": partial(tiny.check_generation, cache_implementation="static"),
    "pieces": tiny.check_pieces,
    "packed": partial(check_rows, mark="position_ids", documents=3),
    "no positions": partial(check_rows, mark="attention_mask", documents=1),
    "gradients": partial(tiny.check_gradients, side="packed"),
    "bfloat16": check_bfloat16,
}


def failure(check, model, stock):
    try:
        check(copy.deepcopy(model), copy.deepcopy(stock))
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:150]


def failures(name):
    """A line about each check that fails, which says whether the stock model fails it too."""
    config = small_config(name)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > 3e7:
        raise ValueError(f"{size} parameters; SPECIAL needs settings that shrink it")
    stock = tiny.from_config(config)
    model = tiny.patched(stock)
    return [
        f"{label}: {found} (stock: {failure(check, stock, stock) or 'passes'})"
        for label, check in CHECKS.items()
        if (found := failure(check, model, stock))
    ]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for name in sys.argv[1:]:
        ARCHITECTURES.setdefault(name, Architecture())
        print(name, "\n    ".join(["", *failures(name)]) or "ok", flush=True)
