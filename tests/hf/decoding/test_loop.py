"""`generate`'s arguments mean what they mean to the stock loop."""

import copy
import threading

import pytest
import torch
import transformers
from transformers import DynamicCache

from tests.hf import tiny
from tests.hf.decoding.support import assert_same, in_full, logged, pair, prompt, served


@pytest.fixture(scope="module")
def models():
    return pair("qwen3")


class Spy(transformers.LogitsProcessor):
    """A processor, a criterion and a streamer, which notes all calls in one list."""

    def __init__(self):
        self.calls = []

    def __call__(self, input_ids, scores):
        self.calls.append(("process", input_ids.tolist()))
        scores[:, input_ids.shape[1]] += 1
        return scores

    def stops(self, input_ids, scores, **_):
        self.calls.append(("stop", input_ids.tolist(), scores and len(scores)))
        return input_ids.new_tensor([24, 22, 20]) <= input_ids.shape[1]

    def put(self, tokens):
        self.calls.append(("put", tokens.tolist(), tokens.device.type))

    def end(self):
        self.calls.append("end")

    def arguments(self):
        return dict(logits_processor=[self], stopping_criteria=[self.stops], streamer=self)


@pytest.mark.parametrize("returns", [{}, dict(return_dict_in_generate=True, output_scores=True)])
@pytest.mark.parametrize("samples", [False, True])
def test_processors_criteria_and_streamers_get_the_stock_calls(models, samples, returns):
    inputs = prompt() | dict(max_new_tokens=50, eos_token_id=95, do_sample=samples) | returns
    results, spies = [], [Spy(), Spy()]
    with logged() as log:
        for model, spy in zip(models, spies, strict=True):
            torch.manual_seed(1)
            out = model.generate(**inputs, **spy.arguments(), repetition_penalty=1.3)
            results.append((out, torch.rand(1, device=model.device)))
    assert spies[0].calls == spies[1].calls
    (out, draw), (expected, next_draw) = results
    assert draw == next_draw
    assert log.served == (6 if returns else 7)  # one step runs ahead, unless its cache would show
    if returns:
        scores = [torch.stack(x.scores).softmax(-1) for x in (out, expected)]
        tiny.assert_close(*scores)
        assert out[tiny.CACHE].get_seq_length() == 23
        out, expected = out.sequences, expected.sequences
    assert torch.equal(out, expected)


def test_rows_that_end_are_padded(models):
    model, stock = models
    inputs = prompt() | dict(max_new_tokens=12)
    tokens = stock.generate(**inputs)[:, 17:]
    inputs["eos_token_id"] = [int(tokens[0, 1]), int(tokens[1, 3]), int(tokens[2, 5])]
    expected = stock.generate(**inputs)
    assert expected.shape[1] < 29 and (expected[0, 19:] == 0).all()
    assert torch.equal(served(model.generate, **inputs), expected)


@pytest.mark.parametrize(
    "options",
    [
        dict(top_p=0.8, temperature=0.7, top_k=0),
        dict(top_k=5, min_p=0.2, num_return_sequences=2),
        dict(typical_p=0.7, top_p=0.9),
        dict(top_k=0),
    ],
)
def test_a_seed_gives_the_stock_text(models, options):
    inputs, texts = prompt() | dict(max_new_tokens=6, do_sample=True) | options, []
    with logged() as log:
        for model in *models, models[0]:
            torch.manual_seed(2)
            texts.append(model.generate(**inputs).tolist())
    assert texts[0] == texts[1] == texts[2] and log.served == 10


def test_embeddings_positions_and_a_cache_with_no_config():
    model, stock = pair("gemma2")
    inputs = prompt()
    inputs["inputs_embeds"] = stock.get_input_embeddings()(inputs.pop("input_ids"))
    inputs["position_ids"] = 2 * tiny.positions(inputs["attention_mask"])
    expected = in_full(stock, **inputs, max_new_tokens=4)
    cache = {tiny.CACHE: DynamicCache()}
    assert_same(served(in_full, model, **inputs, **cache, max_new_tokens=4), expected)


def test_the_tokenizer_of_stop_strings_is_no_obstacle(models):
    inputs = prompt() | dict(max_new_tokens=3, tokenizer=object())
    assert torch.equal(served(models[0].generate, **inputs), models[1].generate(**inputs))


def test_an_error_in_a_processor_leaves_the_callers_cache_whole(models):
    def fail(input_ids, scores):
        if input_ids.shape[1] == 20:
            raise KeyboardInterrupt
        return scores

    inputs, caches = prompt((17, 17)), [DynamicCache(), DynamicCache()]
    for model, cache in zip(models, caches, strict=True):
        with pytest.raises(KeyboardInterrupt):
            model.generate(**inputs, **{tiny.CACHE: cache}, logits_processor=[fail], max_length=30)
    tiny.assert_close(*(torch.stack([x.keys for x in cache.layers]) for cache in caches))


@pytest.mark.parametrize(
    ("name", "hidden"), [("qwen3", slice(3)), ("qwen3", slice(3, 6)), ("gemma2", slice(14))]
)
@torch.no_grad()
def test_the_callers_cache_keeps_the_tokens_that_a_call_masks(name, hidden):
    inputs, found = prompt((20, 20)), []
    inputs["attention_mask"][0, hidden] = 0
    with logged() as log:
        for model in pair(name):
            cache = model(inputs["input_ids"][:, :18], use_cache=True)[tiny.CACHE]
            model.generate(**inputs, **{tiny.CACHE: cache}, max_new_tokens=3)
            found.append(torch.cat([y for x in cache.layers for y in (x.keys, x.values)], 2))
    assert log.served == 2
    tiny.assert_close(*found)


@pytest.mark.parametrize("name", ["gemma2", "granitemoehybrid"])
@pytest.mark.parametrize("read", [lambda cache: cache, copy.deepcopy])
def test_a_criterion_may_read_the_callers_cache(name, read):
    inputs, results = prompt() | dict(max_new_tokens=9), []

    def is_full(input_ids, *_, **__):
        is_over = input_ids.shape[1] > 19 and read(cache).get_seq_length() == 21
        return input_ids.new_full((3,), is_over, dtype=torch.bool)

    with logged() as log:
        for model in pair(name, dict(graphs=False))[0], pair(name)[0]:
            cache = DynamicCache(config=model.config)
            options = {tiny.CACHE: cache, "stopping_criteria": [is_full]}
            results.append(in_full(model, **inputs, **options))
    assert_same(*results)
    assert (log.served, len(results[1].logits), type(cache.layers)) == (2, 5, list)


@pytest.mark.parametrize("first", [0, 3])
def test_no_step_runs_ahead_of_a_table_of_positions(first):
    model, stock = pair("gpt2", n_positions=8 + first)
    stop = [lambda ids, *_, **__: ids.new_full((1,), ids.shape[1]) > 8]
    inputs = prompt((5,)) | dict(max_new_tokens=20, stopping_criteria=stop)
    inputs["position_ids"] = first + tiny.positions(inputs["attention_mask"])
    assert torch.equal(served(model.generate, **inputs), stock.generate(**inputs))


def test_two_threads_share_a_model(models):
    (model, stock), barrier, results = models, threading.Barrier(2, timeout=60), {}
    inputs = [prompt((8, 3)) | dict(max_new_tokens=6) for _ in range(2)]

    def in_turn(_, scores):
        barrier.wait()
        return scores

    def run(i):
        results[i] = in_full(model, **inputs[i], logits_processor=[in_turn])

    threads = [threading.Thread(target=run, args=(i,)) for i in range(2)]
    with logged() as log:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert log.served == 10
    for i in range(2):
        assert_same(results[i], in_full(stock, **inputs[i]))


def test_a_graph_from_inference_mode_serves_outside_it():
    (model, stock), inputs = pair("granitemoehybrid"), prompt() | dict(max_new_tokens=3)
    expected = in_full(stock, **inputs)
    with logged() as log:
        for mode in True, False, True:
            with torch.inference_mode(mode):
                assert_same(in_full(model, **inputs), expected)
    assert (log.served, len(log.captured)) == (6, 1)
