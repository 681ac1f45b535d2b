"""A graph decodes each kind of layer as the stock eager model does."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import mixkern
from mixkern._core.accuracy import relative_error
from mixkern.hf.architectures import ARCHITECTURES, WRAPPERS
from tests.hf import media, survey, tiny, tiny_wrappers
from tests.hf.checkpoints.written import write
from tests.hf.decoding import support
from tests.hf.decoding.support import assert_same, check_served, in_full, pair, prompt, served
from tests.support import DEVICE

QUICK = ["qwen3", "gpt_oss", "granitemoehybrid", "qwen3_5_text", "lfm2", "deepseek_v32"]
QUICK += ["deepseek_v4"]
NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK))
    for name in ["qwen3", *tiny.MODELS]
]
# Their experts read the routing on the host, or their chunks are no whole pages.
UNSERVED = {"dbrx", "jetmoe", "llama4_text"}
if tiny.CACHE != "cache":  # an old transformers
    UNSERVED |= {"aria_text", "longcat_flash"}


@pytest.mark.usefixtures("small_steps")
@pytest.mark.parametrize("name", NAMES)
def test_padded_rows_decode_while_the_cache_grows_and_windows_go_around(name):
    log = check_served(*pair(name), lengths=(13, 9, 2), steps=8)
    assert log.captured == ([16] if name == "mamba2" else [16, 32])


@pytest.mark.parametrize(
    "name",
    ["gpt_oss", "falcon_h1", "qwen3_5_text", pytest.param("deepseek_v4", marks=pytest.mark.slow)],
)
def test_a_returned_cache_is_that_of_the_loop_without_graphs(name):
    model, plain = pair(name)[0], pair(name, dict(graphs=False))[0]
    inputs = prompt((19, 19)) | dict(max_new_tokens=5)
    out, expected = served(in_full, model, **inputs), in_full(plain, **inputs)
    served(in_full, model, **prompt((19, 19)), max_new_tokens=3)  # this must not reach it
    assert_same(out, expected)
    assert type(out[tiny.CACHE]) is type(expected[tiny.CACHE])
    for ours, theirs in zip(out[tiny.CACHE].layers, expected[tiny.CACHE].layers, strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
        for key, value in vars(theirs).items():
            for x, y in zip(tree_leaves(vars(ours)[key]), tree_leaves(value), strict=True):
                if (
                    key == "compressed_states"
                ):  # the last entry is not complete, and nothing sees it
                    x, y = (z[:, : 23 // (4 if z.shape[1] > 4 else 8)] for z in (x, y))
                if isinstance(y, torch.Tensor) and y.is_floating_point():
                    assert x.shape == y.shape
                    tiny.assert_close(x, y, key)
                else:
                    assert x == y, key


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("qwen3", (3, 1)),
        ("gemma2", (3, 3)),
        ("granitemoehybrid", (3, 1)),
        pytest.param("deepseek_v32", (3, 1), marks=pytest.mark.slow),
        pytest.param("deepseek_v4", (3, 3), marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_later_turns_go_on_from_the_callers_cache(name, more):
    """Turns of different lengths leave masked tokens between real ones."""
    model, stock = pair(name)
    inputs, cache = prompt((14, 4)), {}
    for _ in range(3):
        out = served(in_full, model, **inputs, **cache, max_new_tokens=3)
        assert cache.get(tiny.CACHE, out[tiny.CACHE]) is out[tiny.CACHE]
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
        for row, real in enumerate(mask.bool()):
            expected = stock(out.sequences[row, real][None, :-1], use_cache=False).logits[0, -3:]
            tiny.assert_close(torch.stack(out.logits)[:, row], expected)
        cache, turn = {tiny.CACHE: out[tiny.CACHE]}, prompt(more)
        known = dict(input_ids=out.sequences, attention_mask=mask)
        inputs = {key: torch.cat([known[key], turn[key]], 1) for key in known}


@pytest.mark.usefixtures("small_steps")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma4_text", {}),  # shared keys
        ("deepseek_v3", {}),  # keys made from the whole cache
        ("gpt2", {}),
        ("llama4_text", dict(attention_chunk_size=16)),
    ],
)
def test_other_uses_of_the_cache(name, settings):
    stock = tiny.from_config(survey.small_config(name, **settings))
    check_served(tiny.patched(stock), stock, lengths=(15, 12), steps=8)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="it would compile kernels for minutes")
@pytest.mark.parametrize(
    "name", sorted(ARCHITECTURES.keys() - tiny.MODELS.keys() - WRAPPERS.keys())
)
def test_every_architecture(name):
    if name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        pytest.skip("it has no head of its own")
    stock = tiny.from_config(survey.small_config(name))
    model = tiny.patched(stock)
    with support.logged() as log:
        tiny.check_generation(model, stock, steps=3)
        model.bfloat16().generate(**prompt(), max_new_tokens=3)
    assert log.served == (0 if name in UNSERVED else 4)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("gemma3", "qwen3_vl")))
        for name in (sorted(WRAPPERS) if DEVICE == "cpu" else ["gemma3", "qwen3_vl"])
    ],
)
def test_multimodal_models(name):
    stock = tiny_wrappers.build(name)
    with support.logged() as log:
        media.check_generation(tiny.patched(stock), stock)
    is_served = stock.config.get_text_config().model_type not in UNSERVED
    assert (bool(log.served), bool(log.reasons)) == (is_served, not is_served), log.reasons


def test_a_config_or_a_call_that_asks_for_the_routers_loss():
    check_served(*pair("gpt_oss", output_router_logits=True), lengths=(9, 9), steps=3)
    check_served(*pair("gpt_oss"), lengths=(9, 9), steps=3, output_router_logits=True)


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe"])
def test_packed_experts(name, tmp_path):
    stock = write(name, tmp_path)
    check_served(mixkern.from_pretrained(tmp_path, dtype=torch.float32).to(DEVICE), stock, steps=3)


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss", "granitemoehybrid", "qwen3_5_text"])
@torch.no_grad()
def test_bfloat16_is_within_twice_the_stock_error(name):
    # With every expert chosen, rounding cannot change the routing.
    model, stock = pair(name, num_experts_per_tok=4)
    out = served(in_full, model.bfloat16(), **prompt((9, 9)), max_new_tokens=8)
    expected = stock(out.sequences[:, :-1]).logits[:, -8:]
    theirs = copy.deepcopy(stock).bfloat16()(out.sequences[:, :-1]).logits[:, -8:]
    bound = 2 * relative_error(theirs, expected)
    assert relative_error(torch.stack(out.logits, 1), expected) <= bound


@pytest.mark.skipif(DEVICE != "cpu", reason="it counts the calls in a recording")
@pytest.mark.parametrize(("name", "calls"), [("qwen3", 6), ("llama", 6), ("gpt_oss", 9)])
def test_a_layer_takes_few_calls(name, calls, monkeypatch):
    counts, undo = [], support.Recording.undo

    def count(recording):
        counts.append(sum(not op.is_view for op, _, _ in recording.calls))
        undo(recording)

    monkeypatch.setattr(support.Recording, "undo", count)
    for layers in 2, 4:
        model = pair(name, num_hidden_layers=layers)[0].bfloat16()
        served(model.generate, **prompt(), max_new_tokens=2)
    assert counts[1] - counts[0] == 2 * calls
