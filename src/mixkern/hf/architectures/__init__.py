"""One row for each model type that `patch` accepts. No file outside this folder names one."""

import transformers
from packaging.version import Version

from mixkern.hf.architectures import attention, recurrent, wrappers

ARCHITECTURES = attention.ROWS | recurrent.ROWS
WRAPPERS = wrappers.ROWS

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_REFUSED_SETTINGS = {
    "add_cross_attention": "has cross-attention",
    "alibi": "has ALiBi position biases",
    "output_attentions": "returns attention weights, which mixkern never forms",
    "use_bidirectional_attention": "is not causal",
}


def config_refusal(config: transformers.PreTrainedConfig) -> str | None:
    """Why no model with this config can be patched, to follow its model type in a sentence."""
    if config.model_type in WRAPPERS:
        text = config.get_text_config()
        if text.model_type in WRAPPERS:
            return "has no text model"
        reason = config_refusal(text)
        return reason and f"holds a text model, {text.model_type}, that {reason}"
    if (row := ARCHITECTURES.get(config.model_type)) is None:
        return wrappers.REFUSED.get(config.model_type, "is not among the supported model types")
    others = set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES
    if others and not row.classes:
        return f"has {' and '.join(sorted(others))} layers"
    if getattr(config, "is_causal", None) is False:
        return "is not causal (config.is_causal is False)"
    for setting, reason in _REFUSED_SETTINGS.items():
        # Gemma 4's "vision" is about image tokens; its text is causal.
        if getattr(config, setting, None) not in (None, False, "vision"):
            return f"{reason} (config.{setting} is set)"
    affected = row.groups is None or getattr(config, row.groups) > 1
    version = transformers.__version__
    if affected and Version(version).release < Version(row.oldest).release:
        return f"{row.before} in transformers {version}; install 'transformers>={row.oldest}'"
    return None
