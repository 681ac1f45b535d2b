"""Configs that their makers publish in a form that transformers does not read."""

import math
from typing import Any

# mamba-ssm's name for each size, with transformers' name and mamba-ssm's default.
_MIXER = {
    "d_state": ("state_size", 128),
    "d_conv": ("conv_kernel", 4),
    "expand": ("expand", 2),
    "headdim": ("head_dim", 64),
    "ngroups": ("n_groups", 1),
    "bias": ("use_bias", False),
    "conv_bias": ("use_conv_bias", True),
    "chunk_size": ("chunk_size", 256),
    "dt_limit": ("time_step_limit", (0.0, math.inf)),
}
# transformers' Mamba-2 is mamba-ssm's only at these.
_FIXED = {"d_intermediate": 0, "attn_layer_idx": [], "rms_norm": True}
_FIXED_MIXER = {"d_ssm": None, "D_has_hdim": False, "rmsnorm": True, "norm_before_gate": False}


def translate(config: dict[str, Any]) -> dict[str, Any] | None:
    """transformers' form of a `config.json`, if it is one of these."""
    if config.get("model_type") == "kimi_k2":
        return config | {"model_type": "deepseek_v3"}
    if config.get("model_type") == "kimi_k25" and (
        text := translate(config.get("text_config") or {})
    ):
        return config | {"text_config": text}
    return _mamba2(config) if _is_mamba_ssm(config) else None


def key_mapping(config: dict[str, Any]) -> dict[str, str]:
    return {r"^backbone\.embedding\.": "backbone.embeddings."} if _is_mamba_ssm(config) else {}


def tokenizer(config: Any) -> str | None:
    """The one that a model was trained with, if its makers publish it without."""
    is_neox = config.model_type == "mamba2" and config.vocab_size == 50288
    return "EleutherAI/gpt-neox-20b" if is_neox else None


def _is_mamba_ssm(config: dict[str, Any]) -> bool:
    return "model_type" not in config and {"d_model", "n_layer", "vocab_size"} <= config.keys()


def _mamba2(config: dict[str, Any]) -> dict[str, Any]:
    mixer = config.get("ssm_cfg") or {}
    if (layer := mixer.get("layer", "Mamba1")) != "Mamba2":
        raise ValueError(f"its layers are mamba-ssm's {layer}; mixkern needs Mamba2")
    for given, fixed in (config, _FIXED), (mixer, _FIXED_MIXER):
        for name, value in fixed.items():
            if given.get(name, value) != value:
                raise ValueError(f"its {name} is {given[name]}; transformers' mamba2 needs {value}")
    sizes = {theirs: mixer.get(name, default) for name, (theirs, default) in _MIXER.items()}
    multiple = config.get("pad_vocab_size_multiple", 8)
    return sizes | {
        "model_type": "mamba2",
        "hidden_size": config["d_model"],
        "num_hidden_layers": config["n_layer"],
        "num_heads": config["d_model"] * sizes["expand"] // sizes["head_dim"],
        "vocab_size": math.ceil(config["vocab_size"] / multiple) * multiple,
        "residual_in_fp32": config.get("residual_in_fp32", True),
        "tie_word_embeddings": config.get("tie_embeddings", True),
        # The published models use GPT-NeoX's tokenizer, whose one special token is 0.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
    }
