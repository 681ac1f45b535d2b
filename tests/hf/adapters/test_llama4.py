"""Attention in chunks, queries that grow with their place, and experts that scale their input."""

import pytest
import torch
from transformers import CompileConfig

import mixkern
from tests.hf import rows, tiny
from tests.hf.survey import small_config


def pair(**settings):
    stock = tiny.from_config(small_config("llama4_text", **dict(num_hidden_layers=2) | settings))
    return tiny.patched(stock), stock


@pytest.mark.parametrize("size", [2, 11, 64])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("lengths", [(33, 20, 5), (33,)])
def test_a_prompt_in_pieces(size, static, lengths):
    tiny.check_pieces(*pair(attention_chunk_size=size), static, lengths)


@pytest.mark.parametrize("seed", range(3))
def test_chunks_count_from_each_documents_start(seed):
    rows.check_backward(*pair(), rows.draw(seed))


@torch.no_grad()
def test_masked_tokens_between_cached_ones():
    (model, stock), drawn = pair(), rows.draw(1, documents=1)
    ids, mask, cache, pieces = drawn.ids, drawn.real.long(), None, []
    for start, end in (0, 17), (17, 18), (18, 44):
        out = model(ids[:, start:end], mask[:, :end], use_cache=True, **{tiny.CACHE: cache})
        cache = out[tiny.CACHE]
        pieces.append(out.logits)
    tiny.assert_close(torch.cat(pieces, 1)[drawn.real], rows.alone(stock, drawn, False))


@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize("k", [1, 2])
def test_experts(experts, k):
    model, stock = pair(num_experts_per_tok=k)
    report = mixkern.patch(model, experts=experts)
    assert len(tiny.on_mixkern(report, "moe_experts")) == 2 * experts
    assert not any("Experts" in x.layer for x in report.left)
    tiny.check_gradients(model, stock, "left")


@pytest.mark.compiles
@pytest.mark.slow
def test_compiled_steps_cross_a_chunks_edge():
    config = CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    options = dict(cache_implementation="static", disable_compile=False, compile_config=config)
    tiny.check_generation(*pair(), steps=9, **options)
