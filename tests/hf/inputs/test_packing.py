"""Packed documents give what each gives alone."""

import pytest
import torch
from transformers import DataCollatorWithFlattening, DynamicCache, GPT2DoubleHeadsModel

from mixkern.hf.inputs.batch import read_batch
from tests.hf import rows, tiny
from tests.hf.survey import small_config
from tests.support import DEVICE

NAMES = tiny.DENSE + tiny.RECURRENT


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_the_flattening_collator(name):
    stock = tiny.build(name)
    model, (_, ids, mask) = tiny.patched(stock), tiny.packed()
    features = [
        {"input_ids": row[real.bool()].tolist()} for row, real in zip(ids, mask, strict=True)
    ]
    expected = tiny.alone(stock, ids, mask)
    for everything, use_cache in [(False, True), (False, False), (True, None)]:
        collate = DataCollatorWithFlattening(
            return_seq_idx=everything, return_flash_attn_kwargs=everything
        )
        inputs = {
            k: x.to(DEVICE) if torch.is_tensor(x) else x for k, x in collate(features).items()
        }
        tiny.assert_close(model(**inputs, use_cache=use_cache).logits[0], expected)


@pytest.mark.parametrize("marks", [["seq_idx"], ["cu_seq_lens_q", "cu_seq_lens_k"]])
@pytest.mark.parametrize("name", ["mamba2", "bamba"])
def test_without_position_ids(name, marks):
    stock = tiny.build(name)
    tiny.check_packing(tiny.patched(stock), stock, marks)


@pytest.mark.parametrize("name", ["gpt_oss", "mamba2", "falcon_h1"])
def test_gradients_with_checkpointing(name):
    stock = tiny.build(name)
    model = tiny.patched(stock).train()
    model.gradient_checkpointing_enable()
    tiny.check_gradients(model, stock, "packed")


def test_what_cannot_be_packed_is_refused():
    model, (inputs, _, _) = tiny.patched(tiny.build("llama")), tiny.packed()
    for extra, reason in [
        ({tiny.CACHE: DynamicCache()}, "together with a cache"),
        (dict(seq_idx=torch.zeros(1, 5)), r"seq_idx has shape \(1, 5\)"),
        (dict(cu_seq_lens_q=torch.tensor([0, 9, 40])), "past the last token"),
    ]:
        with pytest.raises(ValueError, match=reason):
            model(**inputs, **extra)


@pytest.mark.parametrize("name", tiny.MODELS)
@torch.no_grad()
def test_every_mark_in_several_rows_with_padding_and_masked_tokens(name):
    stock = tiny.build(name)
    model = tiny.patched(stock)
    for seed, mark in enumerate(["position_ids", "seq_idx", "cu_seq_lens_q", "attention_mask"]):
        drawn = rows.draw(seed, holes=seed != 1)
        out = model(**drawn.marked_by(mark))
        assert out.logits.isfinite().all() and out.get(tiny.CACHE) is None
        tiny.assert_close(out.logits[drawn.real], rows.alone(stock, drawn, seed == 0), mark)


@pytest.mark.parametrize("name", tiny.KINDS)
def test_gradients_in_several_rows_with_masked_tokens(name):
    stock = tiny.build(name)
    rows.check_backward(tiny.patched(stock).train(), stock, rows.draw(5))


@pytest.mark.parametrize(
    ("name", "documents"),
    [
        ("gpt2", [range(30, 40), range(7)]),
        ("llama", [[0, 1, 2, 23, 24, 25], [0, 1, 22, 23]]),
        ("llama", [[0, 1, 2, 3, 3, 3, 4, 5]]),
        ("llama", [[0], [0], [0, 1, 2], [1, 2]]),
        ("deepseek_v4", [range(30, 51), range(5, 19)]),
    ],
    ids=["offset", "jump", "stall", "zeros", "compressed"],
)
@torch.no_grad()
def test_the_callers_positions_are_kept(name, documents):
    stock = tiny.build(name) if name in tiny.MODELS else tiny.from_config(small_config(name))
    numbers = [number for number, one in enumerate(documents, 1) for _ in one]
    positions = [position for one in documents for position in one]
    ids = tiny.batch(lengths=(len(numbers),))[0]
    drawn = rows.Rows(ids, ids.new_tensor([numbers]), ids.new_tensor([positions]))
    out = tiny.patched(stock)(ids, position_ids=drawn.positions).logits[0]
    tiny.assert_close(out, rows.alone(stock, drawn))


@pytest.mark.parametrize("text_row", [False, True])
def test_an_images_positions_start_no_document(text_row):
    # Two text tokens, an image of 2 x 2 and a text token; then a second document.
    axes = [[0, 1, 2, 2, 2, 2, 4, 0, 1], [0, 1, 2, 2, 3, 3, 4, 0, 1], [0, 1, 2, 3, 2, 3, 4, 0, 1]]
    positions = torch.tensor([[*range(7), 0, 1]] * text_row + axes)[:, None]
    batch = read_batch({"position_ids": positions}, torch.zeros(1, 9), None)
    assert batch.documents.cu_seqlens.tolist() == [0, 7, 9]


def test_offsets_that_repeat_or_stop_short():
    offsets = torch.tensor([0, 3, 3, 7, 7, 7], dtype=torch.int32)
    batch = read_batch({"cu_seq_lens_q": offsets}, torch.zeros(2, 5), None)
    assert batch.documents.cu_seqlens.tolist() == [0, 3, 5, 7, 10]


def test_attention_that_gets_no_keywords_keeps_documents_apart():
    stock = tiny.build("stablelm")
    tiny.check_packing(tiny.patched(stock), stock)


@torch.no_grad()
def test_layers_that_run_on_the_last_queries_only():
    stock, drawn = tiny.from_config(small_config("gemma4_text")), rows.draw(0, rows=1)
    out = tiny.patched(stock)(**drawn.marked_by("position_ids"), logits_to_keep=9).logits[0]
    real = drawn.real[0, -9:]
    tiny.assert_close(out[real], rows.alone(stock, drawn)[-real.sum() :])


@torch.no_grad()
def test_positions_without_a_row_axis():
    stock, (inputs, ids, mask) = tiny.from_config(small_config("gpt2")), tiny.packed()
    out = tiny.patched(stock)(inputs["input_ids"], position_ids=inputs["position_ids"][0]).logits
    tiny.assert_close(out[0], tiny.alone(stock, ids, mask))


@torch.no_grad()
def test_multiple_choices_are_rows():
    stock = tiny.randomize(GPT2DoubleHeadsModel(small_config("gpt2")))
    ids, mask = (x.view(2, 2, -1) for x in tiny.batch("right", (9, 4, 7, 6)))
    out, expected = (one(ids, attention_mask=mask).logits for one in (tiny.patched(stock), stock))
    tiny.assert_close(out[mask.bool()], expected[mask.bool()])


def test_the_routers_loss_is_stocks_or_refused():
    stock, drawn = tiny.build("gpt_oss", output_router_logits=True), rows.draw(0, holes=False)
    model, (inputs, ids, mask) = tiny.patched(stock), tiny.packed()
    tiny.assert_close(model(**inputs).aux_loss, stock(ids, attention_mask=mask).aux_loss)
    with pytest.raises(ValueError, match="numbers its documents together with output_router"):
        model(**drawn.marked_by("attention_mask"))
