"""Multimodal checkpoints load with their towers."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import mixkern
import mixkern.hf
from mixkern.hf import packed_weights
from mixkern.hf.architectures import WRAPPERS
from mixkern.hf.checkpoints.source import auto_class
from mixkern.hf.patching.models import models_in
from tests.hf import media, survey, tiny, tiny_wrappers
from tests.hf.checkpoints import published, written
from tests.hf.test_wrappers import quick
from tests.support import DEVICE


@pytest.mark.parametrize("name", quick(sorted(WRAPPERS), ["llama4", "qwen3_vl_moe"]))
def test_a_wrapper_loads_whole(name, tmp_path):
    stock = tiny_wrappers.build(name)
    stock.save_pretrained(tmp_path)
    by_name = type(stock).from_pretrained(tmp_path, attn_implementation="mixkern")
    for model in mixkern.from_pretrained(tmp_path), by_name:
        assert isinstance(model, type(stock))
        media.check_packed(model.to(DEVICE), stock, "attention_mask")


def test_a_missing_tensor_of_a_tower_is_named(tmp_path):
    tiny_wrappers.build("mistral3").save_pretrained(tmp_path)
    with written.editing(tmp_path) as tensors:
        del tensors[next(x for x in tensors if x.endswith("patch_conv.weight"))]
    with pytest.raises(ValueError, match=r"lacks .*patch_conv.weight"):
        mixkern.from_pretrained(tmp_path)


@pytest.mark.parametrize("inside", [False, True], ids=["FP8, outer config", "INT4, text config"])
def test_experts_stay_packed(inside, tmp_path):
    quantize = published.compressed_int if inside else written.fp8
    plain = tiny_wrappers.build("kimi_k25", moe_intermediate_size=128)
    plain.save_pretrained(tmp_path)
    stored = {}
    with written.editing(tmp_path) as values:
        for key, weight in values.items():
            tensors, value = (
                quantize(key, weight) if ".experts." in key else ({key: weight}, weight)
            )
            stored, values[key] = stored | tensors, value.to(weight.dtype)
    stock = copy.deepcopy(type(plain).from_pretrained(tmp_path, attn_implementation="eager"))
    with written.editing(tmp_path) as values:
        values.clear()
        values.update(stored)
    int4 = published.compressed("pack-quantized", published.INT4)
    settings = dict(quantization_config=int4 if inside else written.FP8)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    text["model_type"] = "kimi_k2"  # as published
    written.edit_config(tmp_path, **dict(text_config=text | settings) if inside else settings)

    model = mixkern.from_pretrained(tmp_path).to(DEVICE)
    assert sum(map(packed_weights.is_packed, model.modules())) == 3
    media.check_padded(model, stock.to(DEVICE), "left")
    model.save_pretrained(tmp_path / "again")
    written.check_same_experts(tmp_path, tmp_path / "again")
    media.check_padded(mixkern.from_pretrained(tmp_path / "again").to(DEVICE), stock, "left")
    mixkern.unpatch(model)
    assert "quantization_config" not in model.config.to_json_string()
    media.check_padded(model, stock, "right")


@pytest.mark.parametrize("name", ["llama4", "qwen3_5"])
@pytest.mark.parametrize("text_only", [False, True])
@torch.no_grad()
def test_an_adapter_loads_into_the_model_that_it_was_made_for(name, text_only, tmp_path):
    """AutoModelForCausalLM loads these two without their towers, and so under other names."""
    whole = tiny_wrappers.build(name)
    whole.save_pretrained(tmp_path / "base")
    base = (AutoModelForCausalLM if text_only else type(whole)).from_pretrained(tmp_path / "base")
    config = LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    stock = get_peft_model(base, config).to(DEVICE)
    stock.save_pretrained(tmp_path / "adapter")
    ids = tiny.batch(lengths=(9,))[0]
    model = mixkern.from_pretrained(tmp_path / "adapter").to(DEVICE)
    tiny.assert_close(model(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("name", quick(["gemma4", "llama4", "mistral_large4"], ["mistral_large4"]))
def test_an_offloaded_text_model(name, tmp_path):
    stock = tiny_wrappers.build(name)
    stock.save_pretrained(tmp_path)
    layers = next(x for x, part in stock.named_modules() if part is models_in(stock)[-1].layers)
    around = {layers.rsplit(".", depth)[0] for depth in range(1, 4)} | {""}
    paths = [x for x, _ in stock.named_modules() if x not in around]
    places = {x: str(DEVICE) for x in paths if x.rpartition(".")[0] in around} | {layers: "disk"}
    model = mixkern.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "disk")
    assert next(models_in(model)[-1].layers.parameters()).is_meta
    media.check_packed(model, stock, "attention_mask")
    media.check_generation(model, stock)


def test_mistral4_loads_though_transformers_lists_it_only_as_multimodal(tmp_path):
    config = survey.small_config("mistral4")
    stock = tiny.randomize(auto_class(config).from_config(config, attn_implementation="eager"))
    stock.save_pretrained(tmp_path)
    tiny.check_packing(mixkern.from_pretrained(tmp_path).to(DEVICE), stock)
