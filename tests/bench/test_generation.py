import gc

import pytest
import torch

from mixkern.bench import published, replies
from mixkern.bench.cases import choose, generation
from mixkern.bench.run import run_case
from tests.bench.support import CPU
from tests.bench.test_cases import failing

tiny = pytest.importorskip("tests.hf.tiny")
needs_engine = pytest.importorskip("tests.hf.batching.support").needs_engine
QUICK = ("generate-qwen3-8b-top-p", "generate-gpt-oss-20b-mxfp4")
META = CPU._replace(device=torch.device("meta"), dtype=torch.bfloat16, reduced=None)


@pytest.fixture(autouse=True)
def _no_full_collections(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda *_: 0)  # each takes longer than a small case


def case(name):
    found = choose([name])[0]
    kind = published.MODELS[found.build.keywords["name"]]["model_type"]
    tiny.skip_if_too_old(tiny.config(kind))
    return found


def marked(name):
    marks = [pytest.mark.slow] * (name not in QUICK) + [needs_engine] * ("batch" in name)
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", [marked(x.name) for x in generation.CASES])
def test_a_case_and_its_peers_are_right(name):
    row = run_case(case(name), CPU, True, lambda _: None)
    for result in row.ours, *row.peers, *filter(None, [row.baseline]):
        assert result.status == "ok" and result.ms is not None, result
    assert row.ours.errors and (row.peers or "packed" in row.case.build.keywords)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_check_catches_a_wrong_layer_and_a_wrong_token(dtype):
    work = case("generate-qwen3-0.6b").prepare(CPU._replace(dtype=dtype))

    def last_token_changed(**options):
        out = work.call(**options)
        if not options:
            out[0, -1] ^= 1
        return out

    assert failing(work.check(work.call)) == []
    assert failing(work.check(last_token_changed)) == ["tokens"]
    work.call.args[0].model.layers[1].self_attn.scaling *= 1.5
    assert "logits" in failing(work.check(work.call))


@pytest.mark.slow
def test_gpt_oss_is_steady_enough_in_bfloat16_to_show_wrong_attention_or_experts(monkeypatch):
    narrow = {"hidden_size": 192, "intermediate_size": 192, "vocab_size": 2048}
    narrow |= {"num_attention_heads": 4, "num_key_value_heads": 1}
    narrow["initializer_range"] = 0.02 * (2880 / 192) ** 0.5  # each layer keeps its full gain
    monkeypatch.setitem(published.MODELS, "narrow", published.MODELS["gpt-oss-20b"] | narrow)
    setup = CPU._replace(dtype=torch.bfloat16, reduced=None)
    work = generation.step(setup, 8, 1, 64, 16, name="narrow")
    assert all(x.value <= x.bound < 0.05 for x in work.check(work.call))
    layers = work.call.args[0].model.layers
    for layer in layers:
        layer.self_attn.scaling *= 1.5
    assert "logits" in failing(work.check(work.call))
    for layer in layers:
        layer.self_attn.scaling /= 1.5
        weight = layer.mlp.experts.down_proj.detach().clone()  # stock shares the original
        weight[::4] = 0
        layer.mlp.experts.down_proj = torch.nn.Parameter(weight)
    assert "logits" in failing(work.check(work.call))


@pytest.mark.parametrize(
    "name",
    [
        "generate-qwen3-8b-nvfp4",
        pytest.param("generate-qwen3-8b-fp8", marks=pytest.mark.slow),
        "generate-gpt-oss-120b-mxfp4",
    ],
)
def test_a_packed_case_holds_no_values_and_its_check_catches_wrong_codes(name):
    work = case(name).prepare(CPU._replace(dtype=torch.bfloat16))
    layers = work.call.args[0].model.layers
    assert not any(key.endswith(("down_proj", "down_proj.weight")) for key in layers.state_dict())
    assert failing(work.check(work.call)) == []
    for key, codes in list(layers.named_buffers()):
        if "down_proj" in key and key.endswith(("codes", "blocks")):
            path, _, own = key.rpartition(".")
            setattr(layers.get_submodule(path), own, codes.flip(-1))  # the reference keeps its own
    assert "logits" in failing(work.check(work.call))


def test_a_long_row_is_checked_against_the_patched_models_own_pass(monkeypatch):
    monkeypatch.setattr(replies, "LONGEST", 20)
    work = case("generate-qwen3-8b").prepare(CPU)
    assert failing(work.check(work.call)) == []
    shifted = lambda **options: work.call(**options, position_ids=2 * torch.arange(40)[None])  # noqa: E731
    assert "logits" in failing(work.check(shifted))


def test_the_check_of_top_p_catches_no_filter_and_no_sampling():
    logits = 1.3 * torch.randn(128, 4096)
    chances, order = logits.softmax(1).sort(1, descending=True)
    kept = chances * (chances.cumsum(1) - chances < 0.9)
    right, unfiltered = (order.gather(1, x.multinomial(1))[:, 0] for x in (kept, chances))
    found = [
        failing(replies.top_p_errors(tokens, logits, 0.02, 0.9))
        for tokens in (right, unfiltered, order[:, 0])
    ]
    assert found == [[], ["tokens"], ["the draws' mean rank"]]


@needs_engine
def test_the_check_of_many_requests_catches_replies_that_are_swapped_or_short():
    work = case("generate-batch-qwen3-8b").prepare(CPU)
    right = work.call()
    assert failing(work.check(lambda: right)) == []
    assert failing(work.check(lambda: right[::-1])) == ["tokens"]
    assert "unfinished requests" in failing(work.check(lambda: [x[:-1] for x in right]))


@pytest.mark.parametrize(
    ("name", "layers", "gigabytes"), [("qwen3-8b", 36, 15.1), ("gpt-oss-20b", 24, 7.2)]
)
def test_a_step_reads_the_published_active_weights(name, layers, gigabytes):
    model = published.build(name, layers, META, training=False)
    assert round(generation._bytes_read(model) / 1e9, 1) == gigabytes
