"""`generate_batch` gives each request the tokens of the stock eager model."""

import functools
from types import SimpleNamespace

import pytest
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig

import mixkern
from mixkern.hf.architectures import ARCHITECTURES
from mixkern.hf.batching import step
from tests.hf import survey, tiny, tiny_wrappers
from tests.hf.batching.support import SMALL, check, needs_engine, prompts, replies

pytestmark = needs_engine


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of the two kinds of attention."""
    seen = SimpleNamespace(attention_paged=[], attention_varlen=[])

    def noting(name, function, *args, **kwargs):
        getattr(seen, name).append(args)
        return function(*args, **kwargs)

    for name in vars(seen):
        monkeypatch.setattr(step, name, functools.partial(noting, name, getattr(step, name)))
    return seen


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "mistral"])
def test_sinks_windows_and_softcap_decode_from_the_pages(name, calls):
    stock = tiny.build(name, **({"sliding_window": tiny.WINDOW} if name == "mistral" else {}))
    check(replies(tiny.patched(stock), prompts(), steps=15), stock)
    assert calls.attention_paged and calls.attention_varlen


@pytest.mark.parametrize("name", ["deepseek_v3", "diffllama"])
def test_a_layer_that_reshapes_its_cached_keys_gets_them_gathered(name, calls):
    stock = tiny.from_config(survey.small_config(name))
    check(replies(tiny.patched(stock), prompts()), stock)
    assert not calls.attention_paged


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl", "llava"])
def test_a_multimodal_model_takes_text(name):
    stock = tiny_wrappers.build(name)
    inputs = [[token % 40 + 3 for token in prompt] for prompt in prompts()]  # no placeholders
    check(replies(tiny.patched(stock), inputs, steps=3), stock)


def test_a_shared_prefix_is_computed_once(calls):
    stock, (start, *ends) = tiny.build("llama"), prompts((32, 3, 1, 9))
    model, one_by_one = tiny.patched(stock), dict(max_requests_per_batch=1, use_cuda_graph=False)
    check(replies(model, [start + end for end in ends], **one_by_one), stock)
    computed = sum(len(args[0]) for args in calls.attention_varlen)
    assert 0 < computed < 2 * len(start) * stock.config.num_hidden_layers


@pytest.mark.parametrize(
    "settings",
    [{"max_blocks_per_request": 3}, {"max_blocks_per_request": 0}, {"num_blocks": 7}],
    ids=["past the table", "no table", "evicted"],
)
def test_requests_that_outgrow_their_room(settings):
    stock = tiny.build("gemma2")
    check(replies(tiny.patched(stock), prompts((20, 9, 14, 15)), steps=12, **settings), stock)


def test_forked_samples_have_their_own_keys():
    stock, inputs = tiny.build("gpt_oss"), prompts((17, 6))
    model, sampling = tiny.patched(stock), dict(do_sample=True, top_k=0, num_return_sequences=3)
    results = replies(model, inputs, generation=sampling, seed=1)
    check(results, stock, greedy=False)
    assert len({tuple(x.generated_tokens) for x in results}) == 6


def test_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(tiny.build("qwen3"), config).eval()
    check(replies(tiny.patched(stock), prompts()), stock)


def test_generate_reaches_the_engine_too():
    stock, ids = tiny.build("gemma2"), tiny.batch(lengths=(14, 14))[0]
    config = GenerationConfig(max_new_tokens=4, do_sample=False)
    config.continuous_batching_config = ContinuousBatchingConfig(**SMALL)
    out = tiny.patched(stock).generate(ids, config, cache_implementation="paged")
    assert out[0].tolist() == stock.generate(ids, max_new_tokens=4, do_sample=False).tolist()


def test_padded_steps_replay_from_the_engines_warmup(monkeypatch):
    """A trace stands in for the CUDA graph: it keeps addresses and sizes, and reads no value."""
    from transformers.generation.continuous_batching.model_runner import ModelRunner

    replays, stock_init = [], ModelRunner.__init__

    def init(runner, *args, **kwargs):
        stock_init(runner, *args, **kwargs)
        runner.pad_inputs = runner.use_cuda_graph_decode = True

    def capture(runner, forward, _, *args):
        graph = make_fx(lambda: forward(*args))()
        replay = SimpleNamespace(replay=lambda: replays.append(graph()), reset=lambda: None)
        runner.inputs_and_outputs.set_graph(replay)

    stock = tiny.build("gpt_oss", num_hidden_layers=2)
    if stock.device.type != "cpu":
        pytest.skip("the other tests run real graphs")
    monkeypatch.setattr(ModelRunner, "__init__", init)
    monkeypatch.setattr(ModelRunner, "_capture_graph", capture)
    sizes = dict(max_requests_per_batch=4, q_padding_interval_size=16, kv_padding_interval_size=128)
    check(replies(tiny.patched(stock), prompts((13, 5, 11)), steps=10, **sizes), stock)
    assert len(replays) >= 8


def test_the_kernels_take_the_engines_pages(monkeypatch):
    for name in "append_paged", "attention_paged", "attention_varlen":
        monkeypatch.setattr(step, name, functools.partial(getattr(step, name), backend="triton"))
    stock = tiny.build("gpt_oss", num_hidden_layers=2)
    check(replies(tiny.patched(stock), prompts((27, 10)), steps=4), stock)


@pytest.mark.slow
@pytest.mark.compiles
def test_compiled_steps():
    stock, compiled = tiny.build("gemma2"), CompileConfig(backend="aot_eager", mode="default")
    check(replies(tiny.patched(stock), prompts((13, 5)), decode_compile_config=compiled), stock)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [None, True])
def test_on_a_gpu_steps_are_graphs_that_overlap_the_scheduler(graphs):
    stock = tiny.build("gpt_oss")
    model = tiny.patched(stock)
    check(replies(model, prompts(), steps=15, persistent=True, use_cuda_graph=graphs), stock)
    manager = model.init_continuous_batching()
    assert manager.continuous_batching_config.use_cuda_graph == (bool(graphs), True)
    for pair in manager.batch_processor.inputs_and_outputs.io_pairs:
        assert pair.device_io.graphs.get_graph((4, 1)) is not None


@pytest.mark.gpu
def test_stock_experts_that_wait_for_the_gpu_get_no_graphs():
    stock, model = tiny.build("gpt_oss"), tiny.build("gpt_oss")
    mixkern.patch(model, experts=False)
    check(replies(model, prompts()), stock)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x, row in ARCHITECTURES.items() if not row.classes])
def test_every_dense_architecture_is_right_or_refused(name):
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if type(config := survey.small_config(name)) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        pytest.skip("it has no head of its own")
    stock = tiny.from_config(config)
    if name in REFUSED:
        with pytest.raises(ValueError, match=f"cannot run this {name}"):
            replies(tiny.patched(stock), prompts())
    else:
        check(replies(tiny.patched(stock), prompts()), stock)


REFUSED = {"biogpt", "ctrl", "falcon", "gpt_neox", "hrm_text", "mimo_v2_flash", "nemotron", "opt"}
REFUSED |= {"gemma3n_text", "gemma4_text", "gemma4_unified_text", "stablelm"}
