"""The decoders with layers that carry a state from token to token."""

from mixkern.hf.adapters import delta
from mixkern.hf.adapters.deepseek.pooled import POOLED
from mixkern.hf.adapters.mamba import MIXER
from mixkern.hf.adapters.short_conv import SHORT_CONV
from mixkern.hf.architectures.row import Architecture

_ONE_GROUP = "normalises all of a mixer's groups together, unlike the published model"

ROWS = {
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
    "bailing_hybrid": Architecture({"BailingHybridDeltaAttention": delta.KIMI}),
    "glm5_next_text": Architecture(
        {"Glm5NextTextLinearAttention": delta.KIMI, "Glm5NextTextAttention": POOLED}, indexed=True
    ),
    "kimi_linear": Architecture({"KimiLinearDeltaAttention": delta.KIMI}),
    "olmo_hybrid": Architecture({"OlmoHybridGatedDeltaNet": delta.OLMO}),
    "qwen3_5_moe_text": Architecture({"Qwen3_5MoeGatedDeltaNet": delta.QWEN3_5}),
    "qwen3_5_text": Architecture({"Qwen3_5GatedDeltaNet": delta.QWEN3_5}),
    "qwen3_next": Architecture({"Qwen3NextGatedDeltaNet": delta.QWEN3_NEXT}),
    "lfm2": Architecture({"Lfm2ShortConv": SHORT_CONV}, keyword="seq_idx"),
    "lfm2_moe": Architecture({"Lfm2MoeShortConv": SHORT_CONV}, keyword="seq_idx"),
}
