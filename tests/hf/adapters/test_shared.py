"""Mistral Large 4's attention, in layers with and without RoPE, latents and indexers."""

import pytest
import torch

from tests.hf import rows, tiny, tiny_wrappers


@pytest.fixture(params=[12, pytest.param(64, marks=pytest.mark.slow)], ids=["choosing", "all"])
def pair(request):
    stock = tiny_wrappers.build("mistral_large4", index_topk=request.param)
    return tiny.patched(stock), stock


@pytest.mark.parametrize("static", [False, True])
def test_a_prompt_in_pieces(pair, static):
    tiny.check_pieces(*pair, static)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_documents_with_masked_tokens(pair, checkpointing):
    model, stock = pair
    if checkpointing:
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
    rows.check_backward(model, stock, rows.draw(0))


@torch.no_grad()
def test_beam_search(pair):
    ids = tiny.batch(lengths=(17,))[0]
    assert torch.equal(*(x.generate(ids, num_beams=3, max_new_tokens=5) for x in pair))
