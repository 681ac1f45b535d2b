"""One row for each model type that `patch` accepts. No other file names one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import transformers
from packaging.version import Version

from mixkern.hf.adapters.adapter import Adapter
from mixkern.hf.adapters.deepseek.compressed import COMPRESSED
from mixkern.hf.adapters.deepseek.latent import LATENT, SHARING_LATENT
from mixkern.hf.adapters.mamba import MIXER


@dataclass(frozen=True)
class Architecture:
    """Every layer that mixes tokens needs to be dense attention, or of one of `classes`."""

    classes: Mapping[str, Adapter] = field(default_factory=dict)
    oldest: str = "5.17"  # of transformers
    before: str = "is not supported"  # what is wrong before that
    groups: str | None = None  # if set, the config field that needs `oldest` only when above 1
    bystanders: tuple[str, ...] = ()  # classes that stand where a mixer does, and mix no tokens
    skips_masked: bool = False  # whether its default positions leave masked tokens uncounted
    indexed: bool = False  # whether its attention is sparse, and needs none of transformers' masks


# An architecture can bend attention in ways that nothing outside it shows, so the tests compare
# each one with its eager self.
_DENSE = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 beam biogpt bitnet cohere cohere2 cohere2_moe
    ctrl cwm dbrx deepseek_v2 deepseek_v3 diffllama dots1 ergo ernie4_5 ernie4_5_moe exaone exaone4
    exaone_moe flex_olmo flint gemma gemma2 gemma3_text gemma3n_text gemma4_text gemma4_unified_text
    glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss granite granite_swa granitemoe
    granitemoe_swa granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3
    hyperclovax internlm3 iquestcoder jais2 jetmoe kolibri1 laguna llama longcat_flash mellum
    mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 ministral ministral3 mistral mixtral
    modernbert-decoder nanochat nemotron olmo olmo2 olmo3 olmoe param2moe persimmon phi phi3 phimoe
    qwen2 qwen2_moe qwen3 qwen3_moe sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm
    starcoder2 vaultgemma youtu
""".split()  # noqa: SIM905
_NO_REGISTRY = "has attention that cannot be replaced"
_ONE_GROUP = "normalises all of a mixer's groups together, unlike the published model"

ARCHITECTURES = dict.fromkeys(_DENSE, Architecture()) | {
    "opt": Architecture(skips_masked=True),
    "cohere_compass_text": Architecture(
        oldest="5.21", before="has RoPE's frequencies out of order"
    ),
    "codegen": Architecture(oldest="5.24", before=_NO_REGISTRY),
    "gptj": Architecture(oldest="5.24", before=_NO_REGISTRY),
    "falcon": Architecture(oldest="5.25", before=_NO_REGISTRY),
    "bamba": Architecture({"BambaMixer": MIXER}, "5.23", _ONE_GROUP, "mamba_n_groups"),
    "falcon_h1": Architecture({"FalconH1Mixer": MIXER}),
    "granitemoehybrid": Architecture(
        {"GraniteMoeHybridMambaLayer": MIXER}, "5.23", _ONE_GROUP, "mamba_n_groups"
    ),
    "mamba2": Architecture(
        {"Mamba2Mixer": MIXER}, "5.25", "joins packed documents, and before 5.23 its norm's groups"
    ),
    "nemotron_h": Architecture(
        {"NemotronHMamba2Mixer": MIXER},
        "5.25",
        "clamps small time steps, unlike the published model",
        bystanders=("NemotronHMLP", "NemotronHMoE"),
    ),
    "zamba2": Architecture({"Zamba2MambaMixer": MIXER}),
    "deepseek_v32": Architecture({"DeepseekV32Attention": LATENT}, indexed=True),
    "glm_moe_dsa": Architecture({"GlmMoeDsaAttention": SHARING_LATENT}, indexed=True),
    "deepseek_v4": Architecture(
        {"DeepseekV4Attention": COMPRESSED},
        "5.26",
        "compresses padding, and has a cache that beam search does not reorder",
        skips_masked=True,
        indexed=True,
    ),
}

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_REFUSED_SETTINGS = {
    "add_cross_attention": "has cross-attention",
    "alibi": "has ALiBi position biases",
    "output_attentions": "returns attention weights, which mixkern never forms",
    "use_bidirectional_attention": "is not causal",
}


def config_refusal(config: transformers.PreTrainedConfig) -> str | None:
    """Why no model with this config can be patched, to follow its model type in a sentence."""
    if (row := ARCHITECTURES.get(config.model_type)) is None:
        return "is not among the supported decoders, whose masks are causal, sliding or padding"
    others = set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES
    if others and not row.classes:
        return f"has {' and '.join(sorted(others))} layers"
    if getattr(config, "is_causal", None) is False:
        return "is not causal (config.is_causal is False)"
    for setting, reason in _REFUSED_SETTINGS.items():
        # Gemma 4's "vision" is about image tokens; its text is causal.
        if getattr(config, setting, None) not in (None, False, "vision"):
            return f"{reason} (config.{setting} is set)"
    version = transformers.__version__
    affected = row.groups is None or getattr(config, row.groups) > 1
    if affected and Version(version).release < Version(row.oldest).release:
        return f"{row.before} in transformers {version}; install 'transformers>={row.oldest}'"
    return None
