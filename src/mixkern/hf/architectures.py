"""Which models `patch` accepts."""

import transformers
from torch import nn
from transformers import PreTrainedModel

# An architecture can bend attention in ways that nothing outside it shows, so each one here was
# compared with its eager self. `python -m tests.hf.survey MODEL_TYPE` does that for a new one.
DECODERS = frozenset(
    """
    afmoe apertus apertus1p5_text arcee aria_text axk1 beam biogpt bitnet codegen cohere cohere2
    cohere2_moe cohere_compass_text ctrl cwm dbrx deepseek_v2 deepseek_v3 diffllama dots1 ergo
    ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon flex_olmo flint gemma gemma2 gemma3_text
    gemma3n_text gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode
    gpt_neox gpt_oss gptj granite granite_swa granitemoe granitemoe_swa granitemoeshared helium
    hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax internlm3 iquestcoder jais2 jetmoe
    kolibri1 laguna llama longcat_flash mellum mimo_v2_flash minicpm3 minicpm5_moe minimax_m2
    ministral ministral3 mistral mixtral modernbert-decoder nanochat nemotron olmo olmo2 olmo3 olmoe
    opt param2moe persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe sarvam_mla sarvam_moe
    seed_oss smollm3 solar_open stablelm starcoder2 vaultgemma youtu
    """.split()  # noqa: SIM905
)

# Architectures with Mamba-2 layers.
RECURRENT = frozenset({"bamba", "falcon_h1", "granitemoehybrid", "mamba2", "nemotron_h", "zamba2"})
# Architectures with layers of kinds other than dense attention, all of which have adapters.
MIXED = RECURRENT | {"deepseek_v32", "deepseek_v4", "glm_moe_dsa"}

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_REFUSED_SETTINGS = {
    "add_cross_attention": "has cross-attention",
    "alibi": "has ALiBi position biases",
    "output_attentions": "returns attention weights, which mixkern never forms",
    "use_bidirectional_attention": "is not causal",
}


def refusal(model: nn.Module, replaceable: bool) -> str | None:
    """Why `model` cannot be patched, or None if it can."""
    models = models_in(model)
    if not models:
        return "it is not a transformers model and holds none"
    outer, decoder = models[0], models[-1]
    if reason := config_refusal(outer.config):
        return f"{outer.config.model_type} {reason}"
    if any(decoder not in models_in(part) for part in models):
        return "it holds several models; patch each decoder by itself"
    if not type(decoder).forward.__module__.startswith("transformers."):
        return f"its {decoder.config.model_type} decoder runs code from outside transformers"
    if not replaceable:
        version = transformers.__version__
        return f"{outer.config.model_type} has no replaceable layer in transformers {version}"
    return None


def config_refusal(config: transformers.PreTrainedConfig) -> str | None:
    if config.model_type not in DECODERS | MIXED:
        return "is not among the supported decoders, whose masks are causal, sliding or padding"
    others = set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES
    if others and config.model_type not in MIXED:
        return f"has {' and '.join(sorted(others))} layers"
    if getattr(config, "is_causal", None) is False:
        return "is not causal (config.is_causal is False)"
    for setting, reason in _REFUSED_SETTINGS.items():
        # Gemma 4's "vision" is about image tokens; its text is causal.
        if getattr(config, setting, None) not in (None, False, "vision"):
            return f"{reason} (config.{setting} is set)"
    return None


def models_in(model: nn.Module) -> list[PreTrainedModel]:
    """Its transformers models, from the outermost to the decoder."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]
