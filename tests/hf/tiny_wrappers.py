"""Tiny random multimodal models, and an image or a sound for each."""

import copy
from dataclasses import dataclass, field

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig

from mixkern.hf.checkpoints.source import auto_class
from tests.hf import survey, tiny

MEDIA = 2  # the token that stands for a part of an image or a sound
OPENING, CLOSING, VIDEO = 61, 62, 63
TOWER = dict.fromkeys(
    """hidden_size intermediate_size embed_dim mlp_dim output_channels d_model encoder_ffn_dim
    hidden_dim encoder_hidden_size downsample_hidden_size projection_intermediate_size
    mm_embed_dim output_proj_dims""".split(),  # noqa: SIM905
    32,
)
TOWER |= dict.fromkeys(["depth", "num_hidden_layers", "encoder_layers", "num_layers"], 1)
TOWER |= dict.fromkeys(["num_heads", "num_attention_heads", "encoder_attention_heads"], 2)
TOWER |= dict.fromkeys(["out_hidden_size", "text_hidden_size", "projection_dim"], 64)
TOWER |= dict(num_key_value_heads=2, head_dim=16, image_size=8, patch_size=4, num_mel_bins=8)
TOWER |= dict(max_source_positions=8, position_embedding_size=8)


@dataclass(frozen=True)
class Kind:
    """`media` has a shape for each input that is random, and a list for each that is fixed."""

    media: dict
    tokens: int = 4
    tower: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    axis: int = 0  # along which the pixels of several images are joined
    required: bool = False  # whether it needs pixels even for text


def square(side=8, **others):
    return dict(pixel_values=(1, 3, side, side), **others)


def grid(*patch, **others):
    return dict(pixel_values=(24, *patch), image_grid_thw=[[1, 4, 6]], **others)


def sound(*shape):
    return dict(input_features=(1, *shape), input_features_mask=[[1] * shape[-1]])


_PIXTRAL = Kind(square(16, image_sizes=[[16, 16]]), tower=dict(image_size=16))
_HALVED = Kind(square(16), tower=dict(image_size=16))
_FRAMES = Kind(dict(pixel_values=(1, 1, 3, 16, 16)), tower=dict(image_size=16))
_TILED = dict(pixel_values=(1, 2, 3, 8, 8), image_sizes=[[8, 8]])
_TILES = dict(image_grid_pinpoints=[[8, 8]])
_QWEN = Kind(grid(96), 6)
_WINDOWED = Kind(grid(96), 6, dict(fullatt_block_indexes=[0], window_size=8))
_DEEPSTACK = Kind(grid(96), 6, dict(deepstack_visual_indexes=[0], num_position_embeddings=16))
_SAM = dict(image_size=32, window_size=2, global_attn_indexes=[0])
_MINICPM = Kind(
    dict(pixel_values=(1, 3, 4, 256), target_sizes=[[8, 8]]),
    tower=dict(insert_layer_id=0),
    settings=dict(insert_layer_id=0, downsample_mode="16x"),
    axis=-1,
)
_PLACES = [[x, y] for y in range(8) for x in range(8)]
_INTERN = Kind(square(16), tower=dict(image_size=[16, 16], patch_size=[4, 4]))
_SPEECH = Kind(dict(input_features=(1, 12, 160)), 3)
_QUERIED = dict(settings=dict(num_query_tokens=4), required=True)
_ENCODER = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1)
_ENCODER |= dict(num_attention_heads=2, num_key_value_heads=2)
KINDS = {
    "apertus1p5": Kind(
        square(4, image_sizes=[[4, 4]]),
        tower=dict(
            codebook_size=16,
            latent_channels=32,
            base_channels=32,
            channel_multiplier=[1, 1],
            num_res_blocks=1,
            num_filters=4,
            codebook_dim=32,
            decoder_hidden_size=32,
            decoder_intermediate_size=32,
            decoder_num_layers=1,
        ),
        settings=dict(
            image_token_offset=64,
            audio_token_offset=80,
            vision_config=dict(codebook_size=16),
            audio_config=dict(codebook_size=16),
        ),
    ),
    "aria": Kind(
        square(pixel_mask=[[[1] * 8] * 8]), settings=dict(projector_patch_to_query_dict={4: 4})
    ),
    "audioflamingo3": Kind(sound(8, 16)),
    "aya_vision": _HALVED,
    "blip-2": Kind(square(), **_QUERIED),
    "cohere2_vision": Kind(square(16), 4, _HALVED.tower, dict(alignment_intermediate_size=32)),
    "cohere_compass": _DEEPSTACK,
    "cosmos3_edge": Kind(grid(48), 6, dict(num_patches=16), dict(projector_hidden_size=32)),
    "cosmos3_omni": _DEEPSTACK,
    "deepseek_vl": Kind(square()),
    "deepseek_vl_hybrid": Kind(
        square(high_res_pixel_values=(1, 3, 8, 8)),
        tower=dict(window_size=2, global_attn_indexes=[0], num_pos_feats=16),
    ),
    "ernie4_5_vl_moe": Kind(grid(48), 6),
    "exaone4_5": _WINDOWED,
    "fast_vlm": Kind(
        square(64),
        tower=dict(architecture="test_resnet", hidden_size=96),
    ),
    "fun_asr_nano": Kind(
        dict(input_features=(1, 32, 56), input_features_mask=[[1] * 32]),
        32,
        tower=dict(num_timestamp_prediction_layers=0, hidden_size=64, intermediate_size=16),
    ),
    "fuyu": Kind(dict(image_patches=(1, 4, 48)), settings=dict(patch_size=4, hidden_size=64)),
    "gemma3": Kind(square(16), 16, dict(image_size=16), dict(mm_tokens_per_image=16)),
    "gemma3n": Kind(
        square(64),
        tower=dict(
            architecture="test_convnext",
            hidden_size=64,
            vocab_size=16,
            conf_num_hidden_layers=1,
            sscp_conv_channel_size=[4, 4],
            input_feat_size=8,
            vocab_offset=80,
        ),
        settings=dict(vision_soft_tokens_per_image=4),
    ),
    "gemma4": Kind(
        dict(pixel_values=(1, 64, 48), image_position_ids=[_PLACES]),
        16,
        dict(pooling_kernel_size=2),
        dict(vision_config={}),
    ),
    "gemma4_unified": Kind(
        dict(pixel_values=(1, 12, 48), image_position_ids=[_PLACES[:12]]),
        12,
        dict(pooling_kernel_size=1),
        dict(vision_config={}),
    ),
    **dict.fromkeys(["glm46v", "glm4v", "glm4v_moe", "glm5_next", "glm_ocr", "glmga"], _QWEN),
    "glmasr": Kind(sound(8, 32), tower=dict(intermediate_size=128)),
    **dict.fromkeys(["got_ocr2", "pp_chart2table"], Kind(square(32), tower=_SAM)),
    **dict.fromkeys(["granite_speech", "granite_speech_plus"], _SPEECH),
    "granite4_vision": Kind(
        _TILED,
        10,
        dict(hidden_size=64, encoder_hidden_size=64),
        _TILES
        | dict(
            vision_config=dict(model_type="siglip_vision_model"),
            vision_feature_select_strategy="full",
            downsample_rate="2/2",
            deepstack_layer_map=[[-1, 0]],
            spatial_target_layers=[],
        ),
    ),
    "hyperclovax_vision_v2": _WINDOWED,
    "idefics2": Kind(
        dict(pixel_values=(1, 1, 3, 8, 8)),
        tower=dict(hidden_size=64, resampler_n_latents=4, resampler_depth=1, resampler_head_dim=8),
    ),
    **dict.fromkeys(["idefics3", "smolvlm"], _FRAMES),
    **dict.fromkeys(["internvl", "qianfan_ocr"], _INTERN),
    "instructblip": Kind(square(qformer_input_ids=[[5, 6]]), **_QUERIED),
    "janus": Kind(
        square(),
        tower=dict(
            latent_channels=32,
            base_channels=32,
            channel_multiplier=[1],
            num_embeddings=8,
            image_token_embed_dim=64,
        ),
    ),
    "kimi_k25": Kind(grid(3, 4, 4), 6, settings=dict(projection_hidden_size=32)),
    "lfm2_vl": Kind(
        dict(pixel_values=(1, 16, 48), spatial_shapes=[[4, 4]], pixel_attention_mask=[[1] * 16]),
        settings=dict(projector_hidden_size=32),
    ),
    **dict.fromkeys(["lighton_ocr", "mistral3", "mistral_large4"], _PIXTRAL),
    "llama4": Kind(
        square(16),
        tower=dict(
            image_size=16,
            intermediate_size=128,
            projector_input_dim=32,
            projector_output_dim=32,
            vision_output_dim=32,
        ),
    ),
    "llava": Kind(square()),
    **dict.fromkeys(
        ["llava_next", "llava_next_video", "llava_onevision"], Kind(_TILED, 10, settings=_TILES)
    ),
    "llava_onevision1_5": Kind(grid(48), 6),
    **dict.fromkeys(["minicpm_ocr", "minicpmv4_6", "minicpmv4_7"], _MINICPM),
    "moss_transcribe_diarize": Kind(sound(8, 16), 2),
    "musicflamingo": Kind(sound(8, 16), settings=dict(head_dim=32)),
    "nemo_speechlm": Kind(
        dict(input_features=(1, 32, 128), input_features_mask=[[1] * 32]),
        tower=dict(
            asr_config=_ENCODER,
            diarization_config=dict(
                audio_config=_ENCODER, head_config=dict(audio_hidden_size=32, hidden_size=16)
            ),
            vocab_size=8,
            blank_token_id=7,
        ),
    ),
    "nemotron_h_omni": Kind(
        dict(pixel_values=(24, 48), image_grid_hw=[[4, 6]]),
        6,
        dict(max_img_size=32, video_temporal_patch_size=2),
        dict(vision_hidden_size=32, projector_hidden_size=32),
    ),
    "omniasr": Kind(dict(input_values=(1, 1, 1360)), tower=dict(conv_dim=[8] * 7)),
    "ovis2": Kind(
        square(), tower=dict(vocab_size=16), settings=dict(hidden_size=64, vocab_size=tiny.VOCAB)
    ),
    "ovis2_5": Kind(
        grid(48),
        6,
        dict(vocab_size=16, layer_types=["full_attention"], window_size=8),
        dict(image_start_token_id=OPENING, image_end_token_id=CLOSING),
    ),
    "paddleocr_vl": Kind(grid(3, 4, 4), 6),
    "perception_lm": Kind(
        dict(pixel_values=(1, 1, 3, 8, 8)),
        tower=dict(
            architecture="vit_pe_core_large_patch14_336",
            model_args=dict(
                embed_dim=32,
                depth=1,
                num_heads=2,
                img_size=[8, 8],
                patch_size=4,
                global_pool="",
                use_post_transformer_norm=False,
            ),
        ),
    ),
    "qwen2_5_vl": _WINDOWED,
    "qwen2_audio": Kind(dict(input_features=(1, 8, 16), feature_attention_mask=[[1] * 16])),
    "qwen2_vl": Kind(grid(96), 6, dict(hidden_size=64)),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], _QWEN),
    "qwen3_asr": Kind(sound(8, 100), 13, dict(output_dim=64)),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe"], _DEEPSTACK),
    "vibevoice_asr": Kind(
        dict(input_values=(1, 1, 16)),
        tower=dict(num_filters=4, downsampling_ratios=[2, 2], depths=[1, 1, 1], vae_std=0.0),
    ),
    "video_llama_3": Kind(grid(48, image_merge_sizes=[2]), 6),
    "video_llava": Kind(dict(pixel_values_images=(1, 3, 8, 8))),
    "vipllava": Kind(
        square(), settings=dict(vision_feature_layers=[-1], vision_feature_layer=[-1])
    ),
    "voxtral": Kind(dict(input_features=(1, 8, 16)), 2, dict(intermediate_size=128)),
}


def config(name, **text):
    if name not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    if name in ("fast_vlm", "gemma3n", "perception_lm"):
        pytest.importorskip("timm")  # for their towers
    kind = KINDS[name]
    default = AutoConfig.for_model(name, **copy.deepcopy(kind.settings))
    settings = {}
    for key in default.sub_configs:
        if key != "text_config" and (tower := getattr(default, key)) is not None:
            known = tower.to_dict()
            small = {x: value for x, value in (TOWER | kind.tower).items() if x in known}
            settings[key] = type(tower)(**copy.deepcopy(small))
    known = default.to_dict()
    marks = [f"{x}_token_{y}" for x in ("image", "audio") for y in ("id", "index")]
    settings |= {x: MEDIA for x in [x for x in marks if x in known][:1]}
    settings |= {x: VIDEO for x in ["video_token_id"] if x in known}
    settings |= {x: 0 for x in ["pad_token_id"] if x in known}
    usual = f"{name}_text" if f"{name}_text" in CONFIG_MAPPING else default.text_config.model_type
    text_type = text.pop("model_type", usual)
    if text_type in tiny.MODELS:
        settings["text_config"] = tiny.config(text_type, **text)
    else:
        settings["text_config"] = survey.small_config(text_type, **text)
    return AutoConfig.for_model(name, **copy.deepcopy(kind.settings) | settings)


def build(name, attention="eager", **text):
    chosen = config(name, **text)
    tiny.skip_if_too_old(chosen)
    torch.manual_seed(0)
    options = dict(attn_implementation=attention, experts_implementation="eager")
    model = auto_class(chosen).from_config(chosen, dtype=torch.float32, **options)
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0
    tiny.randomize(model)
    if name.startswith("gemma4"):  # its logits are not scaled, and stock itself would err by 1e-4
        for layer in model.get_decoder().layers:
            layer.self_attn.q_norm.weight.data /= 4
    return model
