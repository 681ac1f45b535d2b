"""The schemes that are left to compressed-tensors, and what its own compressor writes."""

import copy
import re

import pytest
import torch
from safetensors.torch import save_file

import mixkern
from mixkern.hf.packed_weights import is_packed
from tests.hf import media, tiny, tiny_wrappers
from tests.hf.checkpoints import published
from tests.hf.checkpoints.written import check_same, edit_config, editing, write
from tests.support import DEVICE

pytest.importorskip("compressed_tensors")

EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"
DENSE = "model.layers.1.self_attn.o_proj.weight"


def int8(key, weight):
    if not key.endswith("proj.weight"):
        return {key: weight}, weight
    return published.compressed_int(key, weight, bits=8)


def settings(*ignore):
    return published.compressed("pack-quantized", dict(published.INT4, num_bits=8), ignore=ignore)


def test_a_mixture_of_experts(tmp_path):
    stock = write("qwen3_moe", tmp_path, int8, settings())
    check_same(mixkern.from_pretrained(tmp_path).to(DEVICE), stock)


@pytest.mark.parametrize(
    "key, replacement",
    [
        (EXPERT + "_scale", None),
        (EXPERT + "_scale", torch.ones(128, 1)),
        (DENSE + "_global_scale", torch.ones(1)),
        (DENSE + "_packed", torch.ones(160, 4).int()),
    ],
)
def test_damage_is_named(key, replacement, tmp_path):
    write("qwen3_moe", tmp_path, int8, settings())
    with editing(tmp_path) as tensors:
        tensors.pop(key, None)
        tensors |= {} if replacement is None else {key: replacement}
    with pytest.raises(ValueError, match=re.escape(key)):
        mixkern.from_pretrained(tmp_path)


def test_a_config_that_leaves_out_a_quantized_layer(tmp_path):
    write("qwen3_moe", tmp_path, int8, settings("re:.*1.self_attn.o_proj"))
    with pytest.raises(ValueError, match=DENSE):
        mixkern.from_pretrained(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme", ["FP8_DYNAMIC", "FP8", "FP8_BLOCK", "W4A16", "NVFP4A16", "MXFP4A16"]
)
def test_mixkerns_reader_gives_what_the_library_compressed(scheme, tmp_path):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    stock = tiny.build("llama", hidden_size=128, intermediate_size=256, head_dim=32).cpu()
    model = copy.deepcopy(stock)
    groups = {"group_0": quantization.preset_name_to_scheme(scheme, ["Linear"])}
    groups["group_0"].input_activations = None
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    args = groups["group_0"].weights
    for path, layer in model.named_modules():
        if not hasattr(layer, "weight_scale"):
            continue
        weight, scales, extra = layer.weight.data, layer.weight_scale.data, {}
        if hasattr(layer, "weight_global_scale"):
            extra["global_scale"] = generate_gparam(weight.min(), weight.max())
            layer.weight_global_scale.data.copy_(extra["global_scale"])
        rows, columns = (*scales.shape, 1)[:2]
        blocks = weight.view(rows, len(weight) // rows, columns, -1)
        found, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, **extra)
        scales.copy_(found.view(scales.shape))
        values = quantization.fake_quantize(weight, scales, zeros.view(scales.shape), args, **extra)
        stock.get_submodule(path).weight.data = values
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stock.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    compressor.update_config(tmp_path)

    ours = mixkern.from_pretrained(tmp_path, packed="all").to(DEVICE)
    assert is_packed(ours.model.layers[0].mlp.up_proj)
    check_same(ours, stock.to(DEVICE))


@pytest.mark.parametrize("name", ["compressed-fp8", "compressed-int4"])
def test_llama4_whose_experts_are_stored_one_by_one(name, tmp_path):
    config, rules, _ = published.CASES[name]
    quantize, ignore = rules[""], dict(ignore=["lm_head", r"re:(?!.*\.experts\.)"])
    stock = tiny_wrappers.build("llama4", intermediate_size=32)
    stock.save_pretrained(tmp_path)
    with editing(tmp_path) as tensors:
        for key in [x for x in tensors if ".experts." in x]:
            owner, _, leaf = key.rpartition(".")
            names, stack = leaf.split("_")[:-1], stock.get_parameter(key).data
            del tensors[key]
            for expert, matrices in enumerate(stack):
                for name, matrix in zip(names, matrices.T.chunk(len(names)), strict=True):
                    place = f"{owner}.{expert}.{name}_proj.weight"
                    stored, values = quantize(place, matrix.cpu().contiguous())
                    tensors |= stored
                    matrix.copy_(values)
    edit_config(tmp_path, quantization_config=config["quantization_config"] | ignore)
    model = mixkern.from_pretrained(tmp_path).to(DEVICE)
    media.check_packed(model, stock, "attention_mask")
    assert "Experts left stock" in str(mixkern.patch(model))

    with editing(tmp_path) as tensors:
        del tensors[f"{place}_scale"]
    with pytest.raises(ValueError, match=f"lacks {place}_scale"):
        mixkern.from_pretrained(tmp_path)
