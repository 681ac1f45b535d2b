"""The decoders that mix tokens only by attention, dense or sparse."""

from mixkern.hf.adapters.deepseek.compressed import COMPRESSED
from mixkern.hf.adapters.deepseek.latent import LATENT, SHARING_LATENT
from mixkern.hf.adapters.deepseek.shared import SHARED
from mixkern.hf.adapters.llama4 import TUNED
from mixkern.hf.architectures.row import Architecture

# An architecture can bend attention in ways that nothing outside it shows, so the tests compare
# each one with its eager self.
_DENSE = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 beam biogpt bitnet cohere cohere2 cohere2_moe
    cosmos3_edge_text ctrl cwm dbrx deepseek_v2 deepseek_v3 diffllama dots1 ergo ernie4_5
    ernie4_5_moe ernie4_5_vl_moe_text exaone exaone4 exaone_moe flex_olmo flint gemma gemma2
    gemma3_text gemma3n_text gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite
    glm4v_moe_text glm4v_text glm_ocr_text gpt2 gpt_bigcode gpt_neox gpt_oss granite
    granite4_vision_text granite_swa granitemoe granitemoe_swa granitemoeshared helium hrm_text
    hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax internlm3 iquestcoder jais2 jetmoe kolibri1
    laguna llama longcat_flash mellum mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 ministral
    ministral3 mistral mistral4 mixtral modernbert-decoder nanochat nemotron olmo olmo2 olmo3 olmoe
    paddleocr_vl_text param2moe persimmon phi phi3 phimoe qwen2 qwen2_5_vl_text qwen2_moe
    qwen2_vl_text qwen3 qwen3_moe qwen3_vl_moe_text qwen3_vl_text sarvam_mla sarvam_moe seed_oss
    smollm3 solar_open stablelm starcoder2 vaultgemma youtu
""".split()  # noqa: SIM905
_NO_REGISTRY = "has attention that cannot be replaced"

ROWS = dict.fromkeys(_DENSE, Architecture()) | {
    "opt": Architecture(skips_masked=True),
    "cohere_compass_text": Architecture(
        oldest="5.21", before="has RoPE's frequencies out of order"
    ),
    "codegen": Architecture(oldest="5.24", before=_NO_REGISTRY),
    "gptj": Architecture(oldest="5.24", before=_NO_REGISTRY),
    "falcon": Architecture(oldest="5.25", before=_NO_REGISTRY),
    "llama4_text": Architecture({"Llama4TextAttention": TUNED}, chunked=True),
    "deepseek_v32": Architecture({"DeepseekV32Attention": LATENT}, indexed=True),
    "glm_moe_dsa": Architecture({"GlmMoeDsaAttention": SHARING_LATENT}, indexed=True),
    "mistral_large4_text": Architecture({"MistralLarge4TextAttention": SHARED}, indexed=True),
    "deepseek_v4": Architecture(
        {"DeepseekV4Attention": COMPRESSED},
        "5.26",
        "compresses padding, and has a cache that beam search does not reorder",
        skips_masked=True,
        indexed=True,
    ),
}
