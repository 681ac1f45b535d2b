"""compressed-tensors checkpoints, which that library decodes."""

import re

import pytest
import torch
import transformers
from packaging.version import Version

import mixkern
from tests.hf import media, tiny_wrappers
from tests.hf.checkpoints.written import check_same, edit_config, editing, write
from tests.support import DEVICE

pytest.importorskip("compressed_tensors")

EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"
DENSE = "model.layers.1.self_attn.o_proj.weight"


def rows_of_fp8(key, weight):
    if not key.endswith("proj.weight"):
        return {key: weight}, weight
    scales = weight.abs().amax(1, keepdim=True) / 448
    data = (weight / scales).to(torch.float8_e4m3fn)
    return {key: data, f"{key}_scale": scales}, data.double() * scales


def int4(key, weight):
    if not key.endswith("proj.weight"):
        return {key: weight}, weight
    groups = weight.unflatten(1, (-1, 32))
    scales = groups.abs().amax(2) / 7
    codes = (groups / scales[..., None]).round()
    nibbles = (codes + 8).byte().flatten(1)
    packed = (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).view(torch.int32)
    stored = {"_packed": packed, "_scale": scales, "_shape": torch.tensor(weight.shape)}
    values = (codes.double() * scales[..., None]).flatten(1)
    return {key + end: tensor for end, tensor in stored.items()}, values


def settings(quantize, ignore=()):
    if quantize is int4:
        format, weights = "pack-quantized", dict(num_bits=4, strategy="group", group_size=32)
    else:
        format, weights = "float-quantized", dict(num_bits=8, type="float", strategy="channel")
    return dict(
        quant_method="compressed-tensors",
        quantization_status="compressed",
        format=format,
        config_groups={"group_0": dict(targets=["Linear"], weights=weights)},
        ignore=["lm_head", *ignore],
    )


@pytest.mark.parametrize("quantize", [rows_of_fp8, int4])
def test_a_mixture_of_experts(quantize, tmp_path):
    stock = write("qwen3_moe", tmp_path, quantize, settings(quantize))
    if quantize is rows_of_fp8 and Version(transformers.__version__) < Version("5.18"):
        with pytest.raises(ValueError, match=r"install transformers 5\.27"):
            mixkern.from_pretrained(tmp_path)
    else:
        check_same(mixkern.from_pretrained(tmp_path).to(DEVICE), stock)


@pytest.mark.parametrize(
    "quantize, key, replacement",
    [
        (rows_of_fp8, EXPERT, None),
        (rows_of_fp8, EXPERT + "_scale", None),
        (rows_of_fp8, DENSE + "_scale", torch.ones(1)),
        (rows_of_fp8, DENSE + "_global_scale", torch.ones(1)),
        (int4, EXPERT + "_scale", torch.ones(128, 1)),
        (int4, DENSE + "_packed", torch.ones(160, 4).int()),
    ],
)
def test_damage_is_named(quantize, key, replacement, tmp_path):
    write("qwen3_moe", tmp_path, quantize, settings(quantize))
    with editing(tmp_path) as tensors:
        tensors.pop(key, None)
        tensors |= {} if replacement is None else {key: replacement}
    with pytest.raises(ValueError, match=re.escape(key)):
        mixkern.from_pretrained(tmp_path)


def test_a_config_that_leaves_out_a_quantized_layer(tmp_path):
    write("llama", tmp_path, rows_of_fp8, settings(rows_of_fp8))
    edit_config(tmp_path, quantization_config=settings(rows_of_fp8, ["re:.*1.self_attn.o_proj"]))
    with pytest.raises(ValueError, match=f"{DENSE}_scale was not used"):
        mixkern.from_pretrained(tmp_path)


@pytest.mark.parametrize("quantize", [rows_of_fp8, int4])
def test_llama4_whose_experts_are_stored_one_by_one(quantize, tmp_path):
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
    edit_config(tmp_path, quantization_config=settings(quantize, [r"re:(?!.*\.experts\.)"]))
    model = mixkern.from_pretrained(tmp_path).to(DEVICE)
    media.check_packed(model, stock, "attention_mask")
    assert "Experts left stock" in str(mixkern.patch(model))

    with editing(tmp_path) as tensors:
        del tensors[f"{place}_scale"]
    with pytest.raises(ValueError, match=f"lacks {place}_scale"):
        mixkern.from_pretrained(tmp_path)
