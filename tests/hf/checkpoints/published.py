"""Shrunk copies of published checkpoints: their kind of config, their names and their layouts.

Each quantizer takes a weight's name and values, and returns the tensors that its vendor would store
and the values that those stand for.
"""

import copy
import json
import re
from functools import partial

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from tests.hf import tiny
from tests.hf.checkpoints import written
from tests.hf.checkpoints.written import E2M1, FP8

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
MATRIX = re.compile(r"(?<!weights)(proj|_mqa|\.w[123]|\.w[qo]_[ab]|attn\.wkv)\.weight$")


def _nibbles(codes):
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte()


def _fp4(weight, steps):
    """The nearest codes at one step for each block of a row, and their values."""
    steps = steps.double().repeat_interleave(weight.shape[1] // steps.shape[1], 1)
    table = torch.cat([E2M1, -E2M1])
    codes = ((weight / steps)[..., None] - table).abs().argmin(2)
    return _nibbles(codes), table[codes] * steps


def _peaks(weight, size):
    return weight.unflatten(1, (-1, size)).abs().amax(2)


def _nvfp4(weight):
    second = weight.abs().max() / 2688 * (1 + torch.rand(()))  # so that gate and up differ
    scales = (_peaks(weight, 16) / 6 / second).to(E4M3)
    return *_fp4(weight, scales.double() * second), scales, second


def _mxfp4(weight):
    scales = (_peaks(weight, 32) / 6).log2().ceil().exp2()
    return *_fp4(weight, scales), scales.to(E8M0)


def _fp8(weight, scales):
    codes = (weight / scales).clamp(-448, 448).to(E4M3)
    return codes, codes.double() * scales


def _named(key, **tensors):
    return {key.removesuffix("weight") + leaf: x for leaf, x in tensors.items()}


def deepseek_fp4(key, weight):
    codes, values, scales = _mxfp4(weight)
    return _named(key, weight=codes.view(torch.int8), scale=scales), values


def blocks(key, weight, leaf="scale", dtype=E8M0):
    tensors, values = written.fp8("proj.weight", weight, dtype)
    return _named(key, **dict(zip(("weight", leaf), tensors.values(), strict=True))), values


def modelopt_nvfp4(key, weight):
    codes, values, scales, second = _nvfp4(weight)
    stored = dict(weight_scale=scales, weight_scale_2=second, input_scale=torch.rand(()))
    return _named(key, weight=codes, **stored), values


def modelopt_fp8(key, weight):
    codes, values = _fp8(weight, scale := weight.abs().max() / 448)
    return _named(key, weight=codes, weight_scale=scale, input_scale=torch.rand(())), values


def modelopt_rows(key, weight):
    codes, values = _fp8(weight, scales := weight.abs().amax(1, keepdim=True) / 448)
    return _named(key, weight=codes, weight_scale=scales[:, 0]), values


def compressed_nvfp4(key, weight):
    codes, values, scales, second = _nvfp4(weight)
    stored = dict(weight_global_scale=1 / second[None], input_global_scale=torch.rand(1))
    return _named(key, weight_packed=codes, weight_scale=scales, **stored), values


def compressed_mxfp4(key, weight):
    codes, values, scales = _mxfp4(weight)
    return _named(key, weight_packed=codes, weight_scale=scales.view(torch.uint8)), values


def compressed_fp8(key, weight):
    codes, values = _fp8(weight, scales := (weight.abs().amax(1, keepdim=True) / 448).bfloat16())
    return _named(key, weight=codes, weight_scale=scales), values


def compressed_int(key, weight, size=32, bits=4):
    middle, scales = 2 ** (bits - 1), _peaks(weight, size) / (2 ** (bits - 1) - 1)
    steps = scales.repeat_interleave(size, 1)
    codes = (weight / steps).round()
    packed = _nibbles(codes + middle) if bits == 4 else (codes + middle).byte()
    stored = dict(weight_scale=scales, weight_shape=torch.tensor(weight.shape))
    return _named(key, weight_packed=packed.view(torch.int32), **stored), codes.double() * steps


def compressed(format, *schemes, ignore=()):
    groups = [dict(targets=["Linear"], weights=dict(x, symmetric=True)) for x in schemes]
    return dict(
        quant_method="compressed-tensors",
        quantization_status="compressed",
        format=format,
        config_groups={f"group_{i}": group for i, group in enumerate(groups)},
        ignore=["lm_head", *ignore],
    )


NVFP4 = dict(num_bits=4, type="float", strategy="tensor_group", group_size=16)
MXFP4 = dict(num_bits=4, type="float", strategy="group", group_size=32)
INT4 = dict(num_bits=4, type="int", strategy="group", group_size=32)
ROWS = dict(num_bits=8, type="float", strategy="channel")
BLOCKS = dict(num_bits=8, type="float", strategy="block", block_structure=[128, 128])

_SIZES = tiny.COMMON | dict(num_hidden_layers=2, intermediate_size=64)
_MOE = dict(num_experts_per_tok=2, moe_intermediate_size=64)
_YARN = dict(type="yarn", factor=4.0, original_max_position_embeddings=64, beta_slow=1.0)
LLAMA = dict(_SIZES, model_type="llama")
QWEN = dict(_SIZES, **_MOE, model_type="qwen3_moe", num_experts=4)
NEMOTRON = _SIZES | tiny.MODELS["nemotron_h"] | dict(model_type="nemotron_h")
GEMMA = dict(_SIZES, model_type="gemma4_text", enable_moe_block=True, num_experts=4)
GEMMA |= dict(top_k_experts=2, moe_intermediate_size=64, hidden_size_per_layer_input=0)
GEMMA |= dict(global_head_dim=16, layer_types=["sliding_attention", "full_attention"])
KIMI = dict(_SIZES, **_MOE, model_type="kimi_k2", n_routed_experts=4, n_group=1, topk_group=1)
KIMI |= dict(first_k_dense_replace=1, num_key_value_heads=4, kv_lora_rank=32, q_lora_rank=32)
KIMI |= dict(qk_nope_head_dim=16, qk_rope_head_dim=16, v_head_dim=16, moe_intermediate_size=128)
KIMI |= dict(rope_theta=5e4, rope_scaling=dict(_YARN, mscale=1.0, mscale_all_dim=1.0))
KIMI |= dict(auto_map={"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"})
KIMI |= dict(max_position_embeddings=256)
V4 = dict(_SIZES, **_MOE, model_type="deepseek_v4", n_routed_experts=4, num_hash_layers=1)
V4 |= dict(num_key_value_heads=1, head_dim=64, qk_rope_head_dim=16, q_lora_rank=32, o_groups=2)
V4 |= dict(o_lora_rank=16, index_n_heads=16, index_head_dim=32, index_topk=4, sliding_window=12)
V4 |= dict(hc_mult=2, hc_sinkhorn_iters=2, compress_ratios=[0, 4, 0], num_nextn_predict_layers=1)
V4 |= dict(rope_scaling=_YARN, max_position_embeddings=256, expert_dtype="fp4")
V4 |= dict(quantization_config=dict(FP8, fmt="e4m3", scale_fmt="ue8m0"))
del V4["intermediate_size"]

_V4_MIXED = dict(quant_algo="MIXED_PRECISION", group_size=16)
_V4_MIXED["quantized_layers"] = {
    f"layers.{i}.ffn.experts": dict(quant_algo="NVFP4") for i in (0, 1)
}
_MIXED = dict(quant_algo="MIXED_PRECISION", kv_cache_quant_algo=None)
_MIXED["quantized_layers"] = {
    "backbone.layers.0.mixer.in_proj": dict(quant_algo="FP8"),
    "backbone.layers.1.mixer.experts": dict(quant_algo="W4A16_NVFP4", group_size=16),
}
_MODELOPT = dict(quant_method="modelopt", ignore=["lm_head"])


def _case(config, rules, settings=None, export=None):
    """`rules` gives the quantizer of a matrix by the first part of its name that it finds."""
    config = config | ({"quantization_config": settings} if settings else {})
    return config, rules if isinstance(rules, dict) else {"": rules}, export


CASES = {
    "v4-flash": _case(V4, {".experts.": deepseek_fp4, "": blocks}),
    "v4-pro": _case(dict(V4, compress_ratios=[128, 4, 0]), {".experts.": deepseek_fp4, "": blocks}),
    "v4-base": _case(
        dict(V4, expert_dtype="fp8", moe_intermediate_size=128),
        partial(blocks, dtype=torch.float32),
    ),
    "v4-nvidia": _case(
        V4,
        {".experts.": modelopt_nvfp4, "": blocks},
        V4["quantization_config"] | _V4_MIXED | dict(moe_quant_algo="NVFP4"),
        _V4_MIXED,
    ),
    "kimi-k2": _case(KIMI, partial(blocks, leaf="weight_scale_inv", dtype=torch.float32), FP8),
    "modelopt-nvfp4": _case(
        QWEN,
        {"0.self_attn.q_proj": None, "": modelopt_nvfp4},
        export=dict(
            quant_algo="NVFP4",
            kv_cache_quant_algo="FP8",
            group_size=16,
            exclude_modules=["lm_head", "model.layers.0.self_attn.q_proj"],
        ),
    ),
    "modelopt-fp8": _case(QWEN, modelopt_fp8, dict(_MODELOPT, quant_algo="FP8")),
    "modelopt-rows": _case(
        QWEN, modelopt_rows, dict(_MODELOPT, quant_algo="FP8_PER_CHANNEL_PER_TOKEN")
    ),
    "modelopt-dense": _case(LLAMA, modelopt_fp8, export=dict(quant_algo="FP8")),
    "modelopt-mixed": _case(
        NEMOTRON, {".experts.": modelopt_nvfp4, "": modelopt_fp8}, export=_MIXED
    ),
    "modelopt-unstacked": _case(
        GEMMA, {".experts.": modelopt_nvfp4}, dict(_MODELOPT, quant_algo="NVFP4")
    ),
    "compressed-nvfp4": _case(QWEN, compressed_nvfp4, compressed("nvfp4-pack-quantized", NVFP4)),
    "compressed-mxfp4": _case(QWEN, compressed_mxfp4, compressed("mxfp4-pack-quantized", MXFP4)),
    "compressed-fp8": _case(QWEN, compressed_fp8, compressed("float-quantized", ROWS)),
    "compressed-blocks": _case(
        dict(QWEN, moe_intermediate_size=128),
        partial(blocks, leaf="weight_scale", dtype=torch.bfloat16),
        compressed("float-quantized", BLOCKS),
    ),
    "compressed-int4": _case(QWEN, compressed_int, compressed("pack-quantized", INT4)),
    "compressed-int4-wide": _case(
        dict(QWEN, hidden_size=128),
        partial(compressed_int, size=64),
        compressed("pack-quantized", dict(INT4, group_size=64)),
    ),
    "compressed-mixed": _case(
        QWEN,
        {".experts.": compressed_nvfp4, "": compressed_fp8},
        compressed("mixed-precision", ROWS, NVFP4),
    ),
}


def write(folder, config, rules, export=None):
    """Write a checkpoint in two shards, and return the stock model with the same values."""
    settings = {k: x for k, x in config.items() if k not in ("quantization_config", "auto_map")}
    kind = settings.pop("model_type").replace("kimi_k2", "deepseek_v3")
    stock = tiny.from_config(AutoConfig.for_model(kind, **copy.deepcopy(settings)))
    stock.save_pretrained(folder)
    stored = {}
    with written.editing(folder) as values:
        for key, weight in values.items():
            parts = _unstack(key, weight)
            for name, part in parts.items():
                quantize = next((x for mark, x in rules.items() if mark in name), None)
                if quantize and MATRIX.search(name):
                    tensors, value = quantize(name, part)
                    part.copy_(value)
                stored |= tensors if quantize and MATRIX.search(name) else {name: part.clone()}
    stock = copy.deepcopy(written.stock_from(folder))  # its tensors are views of the file
    (folder / "model.safetensors").unlink()

    if kind == "deepseek_v4":
        stored = {_deepseek_name(key): x for key, x in stored.items()}
        draft = {key: x.clone() for key, x in stored.items() if key.startswith("layers.1.")}
        stored |= {key.replace("layers.1.", "mtp.0."): x for key, x in draft.items()}
    if (export or {}).get("kv_cache_quant_algo"):
        stored["model.layers.0.self_attn.k_proj.k_scale"] = torch.rand(())
    places = {key: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, key in enumerate(stored)}
    for file in set(places.values()):
        save_file({k: x for k, x in stored.items() if places[k] == file}, folder / file)
    files = {"config": config, "model.safetensors.index": dict(metadata={}, weight_map=places)}
    files |= {"hf_quant_config": dict(quantization=export)} if export else {}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return stock


def _unstack(key, weight):
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {key: weight}
    owner, _, leaf = key.rpartition(".")
    names = leaf.split("_")[:-1]
    return {
        f"{owner}.{expert}.{name}_proj.weight": matrix
        for expert, matrices in enumerate(weight)
        for name, matrix in zip(names, matrices.chunk(len(names)), strict=True)
    }


def _deepseek_name(key):
    key = key.removeprefix("model.").replace("embed_tokens", "embed").replace("lm_head", "head")
    return key.replace("hc_head.hc_", "hc_head_")
