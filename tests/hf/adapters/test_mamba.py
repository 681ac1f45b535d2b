"""What is particular to Mamba-2 mixers."""

import pytest
import torch

from tests.hf import tiny


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("falcon_h1", dict(mamba_rms_norm=True, mamba_norm_before_gate=False)),
        ("falcon_h1", dict(mamba_rms_norm=True, mamba_norm_before_gate=True)),
        # Stock lets the projection's bias at left padding into the convolution.
        ("mamba2", dict(use_bias=True, hidden_act="gelu")),
        # Stock does not clamp dt when it decodes.
        ("mamba2", dict(time_step_limit=(0.2, 0.3))),
    ],
)
def test_settings(name, settings):
    stock = tiny.build(name, **settings)
    tiny.check_generation(tiny.patched(stock), stock)


@pytest.mark.skipif(tiny.CACHE != "cache", reason="transformers 5.17 cannot roll a state back")
def test_assisted_generation_rolls_the_state_back():
    stock = tiny.build("bamba")
    ids = tiny.batch(lengths=(33,))[0] % 4 + 3
    assistant = tiny.build("llama")
    assistant.generation_config.assistant_confidence_threshold = 0.0
    assistant.generation_config.num_assistant_tokens = 3
    out = tiny.patched(stock).generate(ids, max_new_tokens=8, assistant_model=assistant)
    assert torch.equal(out, stock.generate(ids, max_new_tokens=8, use_cache=False))


def test_gradients_pass_through_a_cache():
    stock = tiny.build("mamba2")
    model, ids = tiny.patched(stock), tiny.batch(lengths=(33,))[0]
    first = model(ids[:, :-1], use_cache=True)
    last = model(ids[:, -1:], use_cache=True, cache=first.cache)
    last.logits.sum().backward()
    stock(ids, use_cache=False).logits[:, -1].sum().backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        tiny.assert_close(ours.grad, theirs.grad)
