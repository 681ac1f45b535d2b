"""What is particular to GLM-5 Next, whose indexer picks groups of tokens."""

import pytest
import torch

import mixkern
from mixkern._core.accuracy import relative_error
from tests.hf import rows, tiny
from tests.hf.adapters import test_submodules
from tests.hf.adapters.test_layers import calls
from tests.hf.inputs import test_masked_tokens

NAME = "glm5_next_text"


def test_training_and_generating():
    stock = tiny.build(NAME)
    model = tiny.patched(stock)
    tiny.check_pieces(model, stock, static=True)
    tiny.check_generation(model, stock, (21, 14, 2))
    rows.check_backward(model.train(), stock, rows.draw(5))


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_masked_tokens_in_a_cache(cache):
    test_masked_tokens.test_turns_on_one_cache(NAME, cache == "static")
    test_masked_tokens.test_generating(NAME, cache)


@pytest.mark.slow
def test_offloaded_weights():
    test_submodules.test_offloaded_weights(NAME, patch_first=False)


def test_what_runs_on_mixkern():
    model = tiny.build(NAME)
    report = mixkern.patch(model)
    assert len(tiny.on_mixkern(report, "hyper_mix")) == 4
    assert len(tiny.on_mixkern(report, "moe_experts")) == 1
    found = calls(model, tiny.batch(lengths=(20,))[0])
    assert (found["delta_rule"], found["sparse_attention"], found["indexer_topk"]) == (2, 2, 1)


@torch.no_grad()
def test_the_choice_of_groups_shows_in_the_logits():
    ids = tiny.batch(lengths=(33,))[0]
    few, every = (tiny.patched(tiny.build(NAME, index_topk=topk)) for topk in (8, 32))
    assert relative_error(few(ids).logits, every(ids).logits) > 0.01


@pytest.mark.parametrize(("size", "topk"), [(1, 5), (3, 6), (7, 7)])
@torch.no_grad()
def test_other_groups(size, topk):
    stock = tiny.build(NAME, index_kpool=size, index_topk=topk)
    model = tiny.patched(stock)
    rows.check_logits(model, stock, rows.draw(size, documents=2))
    for length in topk + size - 1, topk + size:  # the first at which there is a choice
        ids = tiny.batch(lengths=(length,) * 3)[0]
        tiny.assert_close(model(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("length", [11, 33])
@torch.no_grad()
def test_an_incomplete_group_may_be_left_out(length):
    """Tokens before the first complete group have no keys, and stock lets them see the future."""
    types = dict(layer_types=["linear_attention", "full_attention"], mlp_layer_types=["dense"] * 2)
    types |= dict(num_hidden_layers=2, indexer_types=["full"] * 2)
    stock = tiny.build(NAME, index_kpool_always_select_tail=False, **types)
    ids = tiny.batch(lengths=(length,) * 2)[0]
    tiny.assert_close(tiny.patched(stock)(ids).logits[:, 3:], stock(ids).logits[:, 3:])
