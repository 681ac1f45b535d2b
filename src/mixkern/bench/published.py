"""Published models' widths and vocabularies, with random weights, and the ways to run them."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

import mixkern
from mixkern.bench.case import Setup

_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8}
_GPT_OSS = {"model_type": "gpt_oss", "vocab_size": 201088, "num_experts_per_tok": 4}
_GPT_OSS |= {"hidden_size": 2880, "intermediate_size": 2880}
_GPT_OSS |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}

MODELS: dict[str, dict[str, Any]] = {
    "qwen3-8b": _QWEN3
    | {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32},
    "qwen3-0.6b": _QWEN3
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    | {"tie_word_embeddings": True},
    "qwen3-30b-a3b": _QWEN3
    | {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768}
    | {"num_attention_heads": 32, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    "qwen3.5-9b": {"model_type": "qwen3_5_text", "vocab_size": 248320, "head_dim": 256}
    | {"hidden_size": 4096, "intermediate_size": 12288, "full_attention_interval": 4}
    | {"num_attention_heads": 16, "num_key_value_heads": 4}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "gpt-oss-20b": _GPT_OSS | {"num_local_experts": 32},
    "gpt-oss-120b": _GPT_OSS | {"num_local_experts": 128},
    "mamba2-2.7b": {"model_type": "mamba2", "vocab_size": 50288, "tie_word_embeddings": True}
    | {"hidden_size": 2560, "num_heads": 80, "head_dim": 64, "state_size": 128, "n_groups": 1}
    | {"initializer_range": 0.02},  # at the default of 0.1, its layers magnify rounding
    # Four layers from its middle. A token reads 6 experts, whether there are 32 or all 256.
    "deepseek-v4": {"model_type": "deepseek_v4", "vocab_size": 129280, "hidden_size": 4096}
    | {"num_attention_heads": 64, "q_lora_rank": 1024, "o_lora_rank": 1024, "index_topk": 512}
    | {"n_routed_experts": 32, "num_experts_per_tok": 6, "moe_intermediate_size": 2048}
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"] * 2}
    | {"mlp_layer_types": ["moe"] * 4},
}

# Without a GPU, each of these replaces the setting of that name, where a model has one.
_SMALL = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 128),
    **dict.fromkeys(["num_attention_heads", "num_experts", "num_local_experts"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 32),
    **dict.fromkeys(["linear_num_key_heads", "full_attention_interval"], 2),
    **dict.fromkeys(["linear_num_value_heads", "n_routed_experts"], 4),
    **dict.fromkeys(["q_lora_rank", "o_lora_rank", "index_topk", "state_size"], 32),
    "num_heads": 8,
    "vocab_size": 1024,
}


def build(name: str, layers: int, setup: Setup, training: bool = True) -> Any:
    """The stock model, on the fastest attention that transformers has for it here."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = MODELS[name] | {"num_hidden_layers": layers, "use_cache": not training}
    if setup.reduced:
        settings |= {key: size for key, size in _SMALL.items() if key in settings}
    with setup.device:
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**copy.deepcopy(settings)), dtype=setup.dtype
        )
    if training and setup.gpu and settings["model_type"] == "gpt_oss":  # SDPA has no sinks
        model.set_attn_implementation("flex_attention")
    if settings["model_type"] in ("gpt_oss", "deepseek_v4"):
        steady(model)
    return model.train(training)


def steady(model: Any) -> None:
    """Enlarge the embeddings, so that the layers add to them and do not drown them.

    Otherwise each layer magnifies the last one's rounding, by its sharp attention and its choice
    of experts or keys, until bfloat16 is as far from float32 as a wrong result would be.
    """
    config = model.config
    added = config.initializer_range**2 * config.hidden_size * config.num_hidden_layers**0.5
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=2 * added)


def with_lora(model: Any, rank: int, **targets: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    targets = {"target_modules": "all-linear"} | targets
    config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=rank, **targets)
    with model.device:  # or PEFT draws the adapters on the CPU
        model = get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # at zero, a check would not see the adapters
            torch.nn.init.normal_(weight, std=0.02)
    return model.train()


def sharing_weights(model: Any) -> Any:
    packed = (x for x in model.buffers() if not x.is_floating_point())
    return copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *packed)})


@contextlib.contextmanager
def as_stock(stock: Any) -> Iterator[Any]:
    yield sharing_weights(stock)


@contextlib.contextmanager
def on_mixkern(stock: Any, fp8: bool = False) -> Iterator[Any]:
    model = sharing_weights(stock)
    mixkern.patch(model, fused_loss=True, fp8=fp8)
    yield model


@contextlib.contextmanager
def on_liger(stock: Any) -> Iterator[Any]:
    import liger_kernel.transformers as liger

    model = sharing_weights(stock)
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    with mock.patch.dict(vars(inspect.getmodule(type(inner)))):  # Liger rewrites that module
        kind = inner.config.model_type.removesuffix("_text")
        getattr(liger, f"apply_liger_kernel_to_{kind}")(model=inner)
        yield model
