"""Masked tokens between real ones: attention does not see them, and scans skip them."""

import itertools

import pytest
import torch
from transformers import StaticCache

from tests.hf import rows, tiny


@pytest.mark.parametrize("name", tiny.MODELS)
@pytest.mark.parametrize("positions", [False, True])
@torch.no_grad()
def test_one_pass(name, positions):
    stock, drawn = tiny.build(name), rows.draw(1, documents=1, rows=3)
    mark = "position_ids" if positions else "attention_mask"
    rows.check_logits(tiny.patched(stock), stock, drawn, mark)


@pytest.mark.parametrize("name", tiny.KINDS)
def test_gradients(name):
    stock = tiny.build(name)
    rows.check_backward(tiny.patched(stock).train(), stock, rows.draw(2, documents=1))


@pytest.mark.parametrize("name", [*tiny.KINDS, "mamba2", "falcon_h1"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@torch.no_grad()
def test_turns_on_one_cache(name, static):
    stock, drawn = tiny.build(name), rows.draw(3, documents=1, rows=3)
    model, pieces = tiny.patched(stock), []
    cache = StaticCache(model.config, max_cache_len=50) if static else None
    for start, end in itertools.pairwise([0, 2, 9, *range(10, 17), 38, 39, 44]):
        out = model(
            drawn.ids[:, start:end],
            attention_mask=drawn.real[:, :end],
            position_ids=drawn.positions[:, start:end],
            use_cache=True,
            **{tiny.CACHE: cache},
        )
        cache = out[tiny.CACHE]
        pieces.append(out.logits)
    tiny.assert_close(torch.cat(pieces, 1)[drawn.real], rows.alone(stock, drawn))


@pytest.mark.parametrize("name", [*tiny.KINDS, "mamba2"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_generating(name, cache):
    """From prompts with the padding token inside them, as when it is also the end of a turn."""
    stock, (ids, mask), steps = tiny.build(name), tiny.batch(lengths=(21, 14)), 4
    mask[0, 7:11] = mask[1, -2] = 0
    out = tiny.patched(stock).generate(
        ids,
        attention_mask=mask,
        max_new_tokens=steps,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    mask = torch.nn.functional.pad(mask, (0, steps - 1), value=1)
    for row in range(2):
        one = mask[row, None]
        drawn = rows.Rows(out.sequences[row, None, :-1], one, tiny.positions(one))
        tiny.assert_close(torch.stack(out.logits)[:, row], rows.alone(stock, drawn)[-steps:])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_after_right_padding_matches_stock(cache):
    stock, (ids, mask) = tiny.build("llama"), tiny.batch("right")
    options = dict(attention_mask=mask, max_new_tokens=4, disable_compile=True)
    out = tiny.patched(stock).generate(ids, cache_implementation=cache, **options)
    assert torch.equal(out, stock.generate(ids, **options))


@pytest.mark.skipif(tiny.CACHE != "cache", reason="this transformers cannot roll a state back")
def test_rolling_a_scan_back():
    stock = tiny.build("granitemoehybrid")
    ids = tiny.batch(lengths=(24,))[0] % 4 + 3
    mask = torch.ones_like(ids)
    mask[0, -3:-1] = 0
    options = dict(max_new_tokens=8)
    out = tiny.patched(stock).generate(
        ids, attention_mask=mask, prompt_lookup_num_tokens=3, **options
    )
    expected = stock.generate(ids[mask.bool()][None], use_cache=False, **options)
    assert torch.equal(out[0, -8:], expected[0, -8:])


@pytest.mark.parametrize(
    ("name", "columns"),
    [("llama", "all"), ("falcon_h1", "all"), ("mamba2", "all"), ("mamba2", "new")],
)
@torch.no_grad()
def test_masks_of_other_widths(name, columns):
    stock, drawn = tiny.build(name), rows.draw(3, documents=1)
    model, pieces, cache = tiny.patched(stock), [], None
    for piece in slice(0, 9), slice(9, 10), slice(10, 44):
        out = model(
            drawn.ids[:, piece],
            attention_mask=drawn.real if columns == "all" else drawn.real[:, piece],
            position_ids=drawn.positions[:, piece],
            use_cache=True,
            **{tiny.CACHE: cache},
        )
        cache = out[tiny.CACHE]
        pieces.append(out.logits)
    tiny.assert_close(torch.cat(pieces, 1)[drawn.real], rows.alone(stock, drawn))
