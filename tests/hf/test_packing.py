"""Packed documents give what each gives alone."""

import inspect

import pytest
import torch
from transformers import DataCollatorWithFlattening, DynamicCache

from tests.hf import tiny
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


@pytest.mark.parametrize("name", ["gemma2", "bamba"])
@torch.no_grad()
def test_several_rows_with_padding_around_and_between_documents(name):
    stock = tiny.build(name)
    ids, mask = tiny.batch("right", (14, 9, 1, 17))
    rows = torch.tensor([[1] * 23 + [0] * 10, [0] * 3 + [1] + [0] * 12 + [1] * 17], device=DEVICE)
    tokens = torch.zeros_like(rows).masked_scatter(rows.bool(), ids[mask.bool()])
    positions = torch.zeros_like(rows).masked_scatter(
        rows.bool(), tiny.positions(mask)[mask.bool()]
    )
    out = tiny.patched(stock)(tokens, attention_mask=rows, position_ids=positions).logits
    tiny.assert_close(out[rows.bool()], tiny.alone(stock, ids, mask))


@pytest.mark.compiles
@torch.no_grad()
def test_compiles_as_one_graph_given_offsets():
    stock = tiny.build("falcon_h1", num_hidden_layers=1)
    compiled = torch.compile(tiny.patched(stock), fullgraph=True, backend="aot_eager")
    tiny.check_packing(compiled, stock, ["position_ids", "cu_seq_lens_q"])


def test_a_model_that_hides_documents_from_its_attention_refuses_them():
    with pytest.raises(ValueError, match="stablelm passes no keywords"):
        tiny.patched(tiny.build("stablelm"))(**tiny.packed()[0])


def test_what_cannot_be_packed_is_refused():
    model, (inputs, _, _) = tiny.patched(tiny.build("llama")), tiny.packed()
    hole = torch.ones_like(inputs["input_ids"])
    hole[0, 5] = 0
    for extra, reason in [
        ({tiny.CACHE: DynamicCache()}, "together with a cache"),
        (dict(attention_mask=hole), "padding inside a packed document"),
        (dict(cu_seq_lens_q=torch.tensor([0, 9, 40])), "past the last token"),
    ]:
        with pytest.raises(ValueError, match=reason):
            model(**inputs, **extra)


def test_mamba2_keeps_documents_apart_when_forward_is_called_directly():
    stock = tiny.build("mamba2")
    model = tiny.patched(stock)
    tiny.check_packing(model.forward, stock)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
