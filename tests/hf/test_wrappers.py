"""Multimodal models, patched whole, against their eager selves on each document alone."""

import copy
import io
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache, StaticCache

import mixkern
from mixkern._core.accuracy import relative_error
from mixkern._versions.transformers import attention_of
from mixkern.hf.adapters import attention
from mixkern.hf.architectures import WRAPPERS
from mixkern.hf.checkpoints.source import auto_class
from mixkern.hf.inputs import images
from mixkern.hf.patching.classes import is_replaced
from tests.hf import media, tiny, tiny_wrappers
from tests.hf.tiny_wrappers import CLOSING, MEDIA, OPENING, VIDEO
from tests.support import DEVICE

# Image tokens that see each other; positions that repeat; chunks, and a head inside the text model.
KINDS = ["gemma3", "qwen3_vl", "llama4"]
# They do more with their logits than hand them to the loss.
KEEPING_LOGITS = ["blip-2", "granite_speech", "granite_speech_plus", "instructblip", "qwen2_audio"]
KEEPING_LOGITS += ["nemotron_h_omni"]


def pair(name, **text):
    stock = tiny_wrappers.build(name, **text)
    return tiny.patched(stock), stock


def quick(names, chosen):
    return [pytest.param(x, marks=[pytest.mark.slow] * (x not in chosen)) for x in names]


@pytest.mark.parametrize("name", quick(sorted(WRAPPERS), [*KINDS, "gemma4"]))
def test_a_wrapper(name):
    model, stock = pair(name)
    for label, check in media.CHECKS.items():
        if label != "fused loss" or name not in KEEPING_LOGITS:
            check(copy.deepcopy(model), copy.deepcopy(stock))
    if name in KEEPING_LOGITS:
        assert "keeps its logits" in str(mixkern.patch(model, fused_loss=True))


@pytest.mark.parametrize("text", quick(["ministral3", "mistral4"], ["mistral4"]))
def test_mistral3_holds_other_text_models(text):
    model, stock = pair("mistral3", model_type=text)
    for check in media.CHECKS.values():
        check(copy.deepcopy(model), copy.deepcopy(stock))


@pytest.mark.slow
def test_gemma4_with_experts():
    model, stock = pair("gemma4", enable_moe_block=True, top_k_experts=2)
    assert len(tiny.on_mixkern(mixkern.patch(model), "moe_experts")) == 4
    media.check_gradients(model, stock)


def test_gemma4s_images_are_causal_unless_its_config_says_otherwise():
    media.check_padded(*pair("gemma4", use_bidirectional_attention=None), "left")


@pytest.mark.parametrize("name", KINDS)
def test_towers_stay_stock_and_unpatch_restores_the_rest(name):
    stock = tiny_wrappers.build(name, attention="sdpa")
    model = copy.deepcopy(stock)
    report = mixkern.patch(model)
    assert all("language_model." in x.name for x in report.replaced + report.left)
    assert len(tiny.on_mixkern(report, "mixkern.attention")) == 4
    assert attention_of(model.config.vision_config) == "sdpa"
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    media.check_packed(torch.load(file, weights_only=False), stock, "seq_idx")
    mixkern.unpatch(model)
    assert not any(map(is_replaced, model.modules()))
    configs = [x.config for x in model.modules() if hasattr(x, "config")]
    assert {attention_of(x) for x in (*configs, model.config.text_config)} == {"sdpa"}
    media.check_padded(model, stock, "right")


@pytest.mark.parametrize("how", ["loaded", "set", "built"])
def test_every_way_to_get_our_name(how, tmp_path):
    model, stock = pair("gemma3")
    if how == "loaded":
        stock.save_pretrained(tmp_path)
        model = auto_class(stock.config).from_pretrained(tmp_path, attn_implementation="mixkern")
    elif how == "set":
        (model := copy.deepcopy(stock)).set_attn_implementation("mixkern")
    else:
        (model := type(stock)(model.config)).load_state_dict(stock.state_dict())
    media.check_packed(model.to(DEVICE).eval(), stock, "attention_mask")
    mixkern.unpatch(model)
    media.check_padded(model, stock, "right")


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_a_wrapper_that_is_patched_without_its_head(name):
    stock = tiny_wrappers.build(name)
    model = copy.deepcopy(stock)
    mixkern.patch(model.model)
    media.check_packed(model, stock, "attention_mask")
    media.check_generation(model, stock, cache_implementation="static")


@pytest.mark.parametrize("name", quick(KINDS, ["gemma3"]))
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpointing_and_the_fused_loss(name, reentrant):
    config = LoraConfig(target_modules=".*language_model.*(q|down)_proj", init_lora_weights=False)
    stock = get_peft_model(tiny_wrappers.build(name), config).train()
    model, inner = copy.deepcopy(stock), stock.get_base_model()
    mixkern.patch(model, fused_loss=True)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    given = media.padded(inner, media.draw(inner), "right")
    labels = given["input_ids"].where(given["input_ids"] > MEDIA, -100)
    out, expected = (x(**given, labels=labels, use_cache=False) for x in (model, stock))
    assert out.logits is None
    tiny.compare_gradients(model, out.loss, stock, expected.loss)


def test_checkpointing_where_layers_share_keys():
    model, stock = pair("gemma4")
    model.train().gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(ValueError, match="use_reentrant=True"):
        media.check_gradients(model, stock)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    media.check_gradients(model, stock)


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_masked_tokens_inside_images_and_only_the_last_logits(name, use_cache):
    model, stock = pair(name)
    given = media.padded(stock, media.draw(stock, [(3, 2, 1), (9, 1)]))
    given["attention_mask"] *= torch.rand(given["input_ids"].shape, device=DEVICE) > 0.3
    given["position_ids"] = tiny.positions(given["attention_mask"])
    real = given["attention_mask"].bool()
    out = model(**given, use_cache=use_cache, logits_to_keep=9).logits
    tiny.assert_close(out[real[:, -9:]], stock(**given).logits[:, -9:][real[:, -9:]])


@torch.no_grad()
def test_images_that_touch_across_documents_stay_apart():
    model, stock = pair("gemma3")
    first, second = media.draw(stock, [(3, 0), (0, 3)])
    first.ids, second.ids = first.ids[:-1], second.ids[1:]
    out = media.real_logits(model, media.packed(stock, [first, second], "position_ids"))
    tiny.assert_close(out, media.alone(stock, [first, second]))


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_an_image_after_cached_tokens(static):
    model, stock = pair("gemma3")
    documents = media.draw(stock, [(20, 3), (15, 3)])
    given = media.padded(stock, documents)
    kept = {
        tiny.CACHE: StaticCache(model.config, 50) if static else DynamicCache(config=model.config)
    }
    ids, mask = given["input_ids"], given["attention_mask"]
    first = model(ids[:, :18], attention_mask=mask[:, :18], **kept).logits
    second = model(**given | {"input_ids": ids[:, 18:]}, **kept).logits
    tiny.assert_close(torch.cat([first, second], 1)[mask.bool()], media.alone(stock, documents))


@torch.no_grad()
def test_a_whole_prompts_token_types_with_its_first_piece():
    model, stock = pair("gemma3")
    given = media.padded(stock, documents := media.draw(stock, [(3, 12)]))
    out = model(**given | {"input_ids": given["input_ids"][:, :24]}).logits[0]
    tiny.assert_close(out, media.alone(stock, documents)[:24])


@torch.no_grad()
def test_assisted_decoding_whose_guesses_have_no_token_types():
    model, stock = pair("gemma4")
    (document,) = media.draw(stock, [(3, 9)])
    document.ids = torch.cat([document.ids, document.ids[-5:-2]])
    given = media.single(stock, document) | dict(max_new_tokens=5, suppress_tokens=[0, MEDIA])
    assert torch.equal(model.generate(**given, prompt_lookup_num_tokens=3), stock.generate(**given))


def test_an_image_past_the_window_is_refused_where_stock_has_two_answers():
    model, stock = pair("gemma4_unified", sliding_window=11)
    with pytest.raises(ValueError, match="more tokens than its sliding window, 11"):
        model(**media.padded(stock, media.draw(stock)))


@torch.no_grad()
def test_a_videos_repeated_positions_are_one_document():
    """It opens the row, so that two frames start at position 0 on all three axes."""
    model, stock = pair("qwen2_5_vl")
    ids = torch.tensor([[stock.config.video_token_id] * 12 + [5, 6, 7]], device=DEVICE)
    given = dict(
        input_ids=ids,
        mm_token_type_ids=2 * (ids == ids[0, 0]).long(),
        pixel_values_videos=torch.rand(48, 96, device=DEVICE),
        video_grid_thw=ids.new_tensor([[2, 4, 6]]),
        second_per_grid_ts=torch.tensor([0.1]),
    )
    tiny.assert_close(model(**given).logits, stock(**given).logits)


@pytest.mark.parametrize("name", quick(["qwen2_5_vl", "qwen3_5", "qwen3_vl"], ["qwen3_5"]))
def test_videos(name, monkeypatch):
    """Each has two frames. Qwen2.5-VL takes them as one run of tokens, the others as two."""
    model, stock = pair(name)
    frames = [[VIDEO] * 12] if name == "qwen2_5_vl" else [[VIDEO] * 6] * 2
    video = [x for frame in frames for x in (OPENING, *frame, CLOSING)]

    def draw(*_):
        grid, texts = torch.tensor([[2, 4, 6]]), [([5, 6, 7], [8, 9]), ([10], [11, 12, 13])]
        return [
            media.Document(
                torch.tensor(before + video + after),
                [dict(pixel_values_videos=torch.rand(48, 96), video_grid_thw=grid)],
            )
            for before, after in texts
        ]

    monkeypatch.setattr(media, "draw", draw)
    for check in "left", "dynamic", "static", "gradients":
        media.CHECKS[check](model, stock)


@torch.no_grad()
def test_embeddings_under_a_numbered_mask_after_an_image():
    """The stock code then sums the mask for its positions."""
    model, stock = pair("qwen3_vl")
    model(**media.padded(stock, media.draw(stock)))
    documents = media.draw(stock, [(9,), (14,)])
    given = media.packed(stock, documents, "attention_mask")
    embeds = model.get_input_embeddings()(given["input_ids"]).expand(3, -1, -1)
    out = model(inputs_embeds=embeds, attention_mask=given["attention_mask"].expand(3, -1))
    tiny.assert_close(out.logits[1], media.alone(stock, documents))


def test_a_sound_that_the_model_expands_itself_is_refused():
    """Its processor normally does that. Otherwise the decoder gets more tokens than were read."""
    model, stock = pair("qwen2_audio")
    (document,) = media.draw(stock, [(3, 4)])
    document.ids = torch.cat([document.ids[:5], document.ids[8:]])
    with pytest.raises(ValueError, match="expands itself"):
        model(**media.single(stock, document))


@torch.no_grad()
def test_beam_search():
    model, stock = pair("gemma3")
    given = media.padded(stock, media.draw(stock, [(3, 2), (3, 2)]))
    options = dict(num_beams=2, max_new_tokens=4, suppress_tokens=[0, MEDIA])
    assert torch.equal(*(x.generate(**given, **options) for x in (model, stock)))


@torch.no_grad()
def test_bfloat16_error_with_images_is_within_twice_stocks():
    model, stock = pair("gemma3")
    documents = media.draw(stock)
    expected, given = media.alone(stock, documents), media.padded(stock, documents)
    ours, theirs = (media.real_logits(x.bfloat16(), given) for x in (model, stock))
    assert relative_error(ours, expected) <= 2 * relative_error(theirs, expected)


@pytest.mark.parametrize("name", quick(KINDS, ["gemma3"]))
def test_no_tensor_is_tokens_by_tokens(name):
    class Squares(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            tensors = filter(torch.is_tensor, tree_leaves(out))
            self.count += sum(sum(n >= 600 for n in x.shape) > 1 for x in tensors)
            return out

    def squares(model, **options):
        given = media.padded(model, media.draw(model, [(300, 300), (500,)]))
        with Squares() as seen:
            model(**given, labels=given["input_ids"]).loss.backward()
            model.generate(**given, max_new_tokens=2, **options)
        return seen.count

    model, stock = pair(name)
    assert squares(model, cache_implementation="static", disable_compile=True) == 0 < squares(stock)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "llama4"])
@pytest.mark.parametrize("fixed_sizes", [False, True])
def test_images_and_chunks_on_the_kernels(name, fixed_sizes, monkeypatch):
    """In a graph, the tokens outside images are carried through as padding."""
    pytest.importorskip("triton")
    for function in mixkern.attention, mixkern.attention_varlen:
        monkeypatch.setattr(attention, function.__name__, partial(function, backend="triton"))
    monkeypatch.setattr(images, "is_tracing", lambda _: fixed_sizes)
    model, stock = pair(name)
    documents = media.draw(stock)
    out = media.real_logits(model, media.padded(stock, documents))
    tiny.compare_gradients(model, out, stock, media.alone(stock, documents))
    media.check_packed(model, stock, "position_ids")
    media.check_generation(model, stock, steps=2, cache_implementation="static")


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "llama4"])
def test_images_and_documents_compile_as_one_graph(name, monkeypatch):
    # PyTorch 2.11 cannot trace the stock wrappers' count of their placeholders.
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")
    model, stock = pair(name)
    documents = media.draw(stock)
    given = media.packed(stock, documents, "attention_mask")
    compiled = torch.compile(model.train(), fullgraph=True, backend="aot_eager")
    out = media.real_logits(partial(compiled, use_cache=False), given)
    tiny.compare_gradients(model, out, stock, media.alone(stock, documents))
    given = media.padded(stock, documents)
    tiny.assert_close(media.real_logits(compiled.eval(), given), media.alone(stock, documents))
