"""The multimodal models that put images or sound into the input of a decoder."""

from dataclasses import replace

from mixkern.hf.architectures.row import Wrapper
from mixkern.hf.inputs.images import ImageTokens

# These hand the mask and the positions to their decoder as they get them.
_PLAIN = """
    apertus1p5 aria audioflamingo3 aya_vision blip-2 cohere2_vision deepseek_vl deepseek_vl_hybrid
    fast_vlm fun_asr_nano gemma3n glm5_next glmasr got_ocr2 granite4_vision granite_speech
    granite_speech_plus hyperclovax_vision_v2 instructblip internvl janus kimi_k25 lfm2_vl
    lighton_ocr llama4 llava llava_next llava_next_video llava_onevision minicpm_ocr minicpmv4_6
    mistral3 mistral_large4 moss_transcribe_diarize musicflamingo nemo_speechlm nemotron_h_omni
    omniasr ovis2 ovis2_5 perception_lm pp_chart2table qianfan_ocr qwen3_asr vibevoice_asr
    video_llama_3 video_llava vipllava voxtral
""".split()  # noqa: SIM905
_COUNTING = [
    "exaone4_5",
    "fuyu",
    "idefics2",
    "idefics3",
    "llava_onevision1_5",
    "qwen2_audio",
    "smolvlm",
]
_SPATIAL = """
    cohere_compass cosmos3_edge cosmos3_omni ernie4_5_vl_moe glm46v glm4v glm4v_moe glm_ocr glmga
    minicpmv4_7 paddleocr_vl qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe
""".split()  # noqa: SIM905
_GEMMA4 = ImageTokens("mm_token_type_ids", (1, 2), setting="use_bidirectional_attention")

ROWS = (
    dict.fromkeys(_PLAIN, Wrapper())
    | dict.fromkeys(_COUNTING, Wrapper("counted"))
    | dict.fromkeys(_SPATIAL, Wrapper("spatial"))
    | {
        "gemma3": Wrapper("counted", ImageTokens("token_type_ids", (1,))),
        "gemma4": Wrapper("counted", replace(_GEMMA4, sliding_only=True)),
        "gemma4_unified": Wrapper("counted", replace(_GEMMA4, within_window=True)),
    }
)

# What keeps others out, to follow the model type in a sentence.
REFUSED = {
    "hunyuan_vl": "gives an image positions that depend on the other images in the batch",
    "paligemma": "lets all of a prompt's tokens see each other",
}
