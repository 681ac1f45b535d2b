"""The text decoder inside a multimodal model, whose wrapper makes the masks."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

import mixkern
import mixkern.hf
from mixkern.hf.architectures import WRAPPERS
from mixkern.hf.patching.classes import is_replaced
from tests.hf import media, rows, tiny, tiny_wrappers
from tests.hf.survey import small_config
from tests.support import DEVICE

IMAGE = 2


@pytest.fixture(params=["eager", "sdpa"])
def pair(request):
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    config = Gemma3Config(
        text_config=small_config("gemma3_text", attn_logit_softcapping=None).to_dict(),
        vision_config=vision | dict(image_size=8, patch_size=4),
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
        attn_implementation=request.param,
    )
    stock = tiny.randomize(Gemma3ForConditionalGeneration(config))
    model = copy.deepcopy(stock)
    assert len(tiny.on_mixkern(mixkern.patch(model.model.language_model), "attention")) == 4
    return model, stock


@torch.no_grad()
def test_text(pair):
    model, stock = pair
    for side in ("left", "right"):
        tiny.check_logits(model, stock, side)
    tiny.check_packing(model, stock)
    rows.check_logits(model, stock, rows.draw(0))


@pytest.mark.parametrize("how", ["decoder", "adapted decoder", "name"])
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_a_numbered_mask_reaches_a_decoder_that_is_patched_alone(name, how, tmp_path):
    stock = tiny_wrappers.build(name)
    if how == "name":
        stock.save_pretrained(tmp_path)
        names = {"text_config": "mixkern"}
        model = type(stock).from_pretrained(tmp_path, attn_implementation=names).to(DEVICE)
    else:
        inner = (model := copy.deepcopy(stock)).model
        if how == "adapted decoder":
            config = LoraConfig(target_modules=["q_proj"])
            inner.language_model = get_peft_model(inner.language_model, config)
        mixkern.patch(inner.language_model)
    for mark in "attention_mask", "position_ids":
        media.check_packed(model, stock, mark)
    for cache in "dynamic", "static":
        media.check_generation(model, stock, cache_implementation=cache)
    mixkern.unpatch(model if how == "name" else model.model.language_model)
    assert not any(map(is_replaced, model.modules()))
    media.check_padded(model, stock, "right")


def test_an_unlisted_wrapper_keeps_its_masks_and_is_refused_a_numbered_one(monkeypatch):
    stock = tiny_wrappers.build("gemma3")
    model, documents = copy.deepcopy(stock), media.draw(stock)
    monkeypatch.delitem(WRAPPERS, "gemma3")
    mixkern.patch(model.model.language_model)
    out = media.real_logits(model, media.padded(stock, documents, "right"))
    tiny.compare_gradients(model, out, stock, media.alone(stock, documents))
    tiny.check_packing(model, stock)
    tiny.check_generation(model, stock, cache_implementation="static")
    with pytest.raises(ValueError, match="numbers its documents through Gemma3Model"):
        model(**media.packed(stock, documents, "attention_mask"))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("lengths", [(17, 9), (5,)], ids=["padded", "unpadded"])
def test_generation(pair, cache, lengths):
    tiny.check_generation(*pair, lengths, cache_implementation=cache)


def test_an_images_tokens_see_each_other(pair):
    ids, mask = tiny.batch(lengths=(20, 15))
    ids[:, 8:12] = IMAGE
    inputs = dict(
        input_ids=ids,
        attention_mask=mask,
        token_type_ids=(ids == IMAGE).long(),
        pixel_values=torch.randn(2, 3, 8, 8, device=DEVICE),
    )
    out, expected = (one(**inputs).logits[mask.bool()] for one in pair)
    tiny.assert_close(out, expected)
    tiny.compare_gradients(pair[0], out, pair[1], expected)


@torch.no_grad()
def test_the_wrapper_can_be_patched_afterwards_or_unpatched(pair):
    model, stock = pair
    mixkern.unpatch(plain := copy.deepcopy(model))
    tiny.check_logits(plain, stock, "right")
    mixkern.patch(model)
    rows.check_logits(model, stock, rows.draw(0), "attention_mask")


@pytest.mark.parametrize("name", ["llama", "mamba2", "falcon_h1"])
def test_a_decoder_that_is_patched_without_its_head(name):
    stock = tiny.build(name)
    model = copy.deepcopy(stock)
    mixkern.patch(model.base_model)
    tiny.check_packing(model, stock)
    tiny.check_generation(model, stock)
    if name == "falcon_h1":  # its scans cannot read a prepared mask
        with pytest.raises(ValueError, match="prepared elsewhere"):
            tiny.check_generation(model, stock, cache_implementation="static")
    else:
        tiny.check_generation(model, stock, cache_implementation="static")


@torch.no_grad()
def test_documents_under_one_prepared_mask():
    stock, (inputs, ids, mask) = tiny.build("llama").model, tiny.packed()
    causal = torch.ones(1, 1, 33, 33, dtype=torch.bool, device=DEVICE).tril()
    out = tiny.patched(stock)(**inputs, attention_mask=causal).last_hidden_state[0]
    tiny.assert_close(out, stock(ids, attention_mask=mask).last_hidden_state[mask.bool()])
