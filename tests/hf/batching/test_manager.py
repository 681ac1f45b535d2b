"""What continuous batching refuses, and what it leaves of a model."""

import copy
import gc
import os
import weakref

import pytest
import torch
import transformers
from transformers import AutoTokenizer, ContinuousBatchingConfig

import mixkern
from mixkern.hf.batching import fit
from tests.hf import survey, tiny
from tests.hf.batching.support import SMALL, check, needs_engine, prompts, replies
from tests.hf.test_generate_command import PROMPT, write
from tests.support import DEVICE

DYNAMIC = dict(rope_type="dynamic", rope_theta=1e4, factor=2.0)


@pytest.mark.parametrize("method", ["generate_batch", "init_continuous_batching"])
def test_an_old_transformers_is_refused_with_the_version_to_install(method, monkeypatch):
    model = tiny.patched(tiny.build("llama"))
    monkeypatch.setattr(fit.transformers, "__version__", "5.17.0")
    with pytest.raises(ValueError, match=r"generate_batch.*install 'transformers>=5\.27'"):
        getattr(model, method)(*[[[3, 4, 5]]] * (method == "generate_batch"))


@needs_engine
@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("bamba", {}, "a recurrent state"),
        ("qwen3_5_text", {}, "a recurrent state"),
        ("deepseek_v32", {}, "sparse attention"),
        ("llama4_text", None, "attends in chunks"),
        ("gemma3n_text", None, "does not cache keys once in each layer"),
        ("stablelm", None, "does not hand the engine's arguments on"),
        ("mimo_v2_flash", None, "several sizes"),
        ("opt", None, "asks its cache for get_seq_length"),
        ("llama", {"rope_parameters": DYNAMIC}, "by the longest request"),
        ("llama", {"sliding_window": 4}, "no window in layer 0, .* a window of 4"),
    ],
)
def test_a_model_that_the_engine_cannot_hold_is_refused(name, settings, reason):
    config = survey.small_config(name) if settings is None else tiny.config(name, **settings)
    model = tiny.patched(tiny.from_config(config)).train()
    with pytest.raises(ValueError, match=f"cannot run this {name}, which .*{reason}"):
        replies(model, prompts())
    assert all(module.training for module in model.modules())


@needs_engine
def test_an_offloaded_model_is_refused():
    model = tiny.patched(tiny.build("llama"))
    model.model.layers[1].to("meta")
    with pytest.raises(ValueError, match="offloaded"):
        replies(model, prompts())


@needs_engine
def test_the_model_and_the_configs_are_as_they_were():
    stock = tiny.build("gemma2", attention_dropout=0.5)
    model, config = tiny.patched(stock).train(), ContinuousBatchingConfig(**SMALL)
    model.lm_head.eval()

    def state():
        modules = [(type(x), x.training, set(vars(x))) for x in model.modules()]
        return modules, model.config._attn_implementation, model.generation_config, config

    before = copy.deepcopy(state())
    check(model.generate_batch(prompts(), None, config, max_new_tokens=3).values(), stock)
    assert state() == before
    with pytest.raises(ValueError, match="positive number of blocks"):
        replies(model, prompts(), num_blocks=0)
    assert state() == before
    tiny.check_generation(model.eval(), stock)


@needs_engine
def test_a_kept_manager_lasts_until_the_model_is_patched_or_unpatched():
    stock, model, inputs = tiny.build("llama"), tiny.build("llama"), prompts((9, 4))
    managers = []
    for change in id, mixkern.patch, id, mixkern.patch, mixkern.unpatch:
        change(model)
        check(replies(model, inputs, steps=3, persistent=True), stock)
        managers.append(model._cached_continuous_batching_manager)
    assert managers[1] is managers[2] and len(set(map(id, managers))) == 4
    assert type(managers[-1]) is type(managers[0]) is transformers.ContinuousBatchingManager


@needs_engine
def test_a_kept_managers_graphs_follow_the_model(monkeypatch):
    from mixkern.hf.batching import manager

    if DEVICE == "cpu":  # the engine captures nothing here, so only the decisions show
        monkeypatch.setattr(fit, "_has_kernels", lambda *_: True)
        monkeypatch.setattr(manager, "_with_defaults", lambda config, _: config)
    stock, renewals, renew = tiny.build("qwen3"), [], manager.Manager.renew_graphs
    model, calls = tiny.patched(stock), []

    def noting(self, allowed):
        renewals.append(allowed)
        renew(self, allowed)

    def run():
        renewals.clear()
        check(replies(model, prompts((9,)), steps=4, persistent=True), stock)
        return renewals

    monkeypatch.setattr(manager.Manager, "renew_graphs", noting)
    assert run() == [] and run() == []
    for part in model, stock:
        part.model.layers[1].self_attn.scaling = 0.9
    assert run() == [True]
    with model.lm_head.register_forward_hook(lambda *_: calls.append(1)):
        assert run() == [False] and len(calls) >= 4
        with torch.no_grad():
            assert not fit.fit(model).graphs
    assert run() == [True]


@needs_engine
def test_unpatching_under_a_running_manager_fails_its_requests():
    model, config = tiny.patched(tiny.build("llama")), ContinuousBatchingConfig(**SMALL)
    with model.continuous_batching_context_manager(continuous_batching_config=config) as manager:
        manager.add_request([3, 4, 5], max_new_tokens=2)
        assert manager.get_result(timeout=60).error is None
        mixkern.unpatch(model)
        manager.add_request([3, 4, 5], max_new_tokens=2)
        assert "unpatched while its manager was in use" in manager.get_result(timeout=60).error


@needs_engine
@pytest.mark.parametrize(
    ("capturable", "asked", "graphs", "overlaps"),
    [
        (True, {}, (False, True), True),
        (True, {"use_cuda_graph": False}, False, False),
        (True, {"use_cuda_graph": True, "use_async_batching": False}, True, False),
        (True, {"q_padding_interval_size": 32}, None, True),
        (False, {}, None, None),
    ],
)
def test_the_defaults_for_a_gpu_yield_to_the_callers(capturable, asked, graphs, overlaps):
    from mixkern.hf.batching.manager import _with_defaults

    config = _with_defaults(ContinuousBatchingConfig(**asked), capturable)
    assert (config.use_cuda_graph, config.use_async_batching) == (graphs, overlaps)


@needs_engine
@pytest.mark.slow
def test_grpo_samples_through_the_engine_and_trains(tmp_path, monkeypatch):
    from tests.hf.test_trl import SETTINGS, datasets, trl

    monkeypatch.setattr(os, "environ", os.environ.copy())  # Trainer leaves its settings there
    write(tmp_path, "gemma2")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, pad_token="w0", eos_token="w1")
    model = mixkern.from_pretrained(tmp_path)
    before, lengths = model.lm_head.weight.detach().clone(), []

    def reward(completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        return [float(sum(ids) % 7) for ids in completion_ids]

    config = trl.GRPOConfig(
        tmp_path,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=5,
        use_transformers_continuous_batching=True,
        transformers_continuous_batching_config=SMALL,
        **SETTINGS,
    )
    data = datasets.Dataset.from_dict({"prompt": [PROMPT, "w7"]})
    trl.GRPOTrainer(model, reward, config, data, processing_class=tokenizer).train()
    assert len(lengths) == 8 and min(lengths) > 0
    assert 0 < (model.lm_head.weight.cpu() - before).norm() < torch.inf


@needs_engine
@pytest.mark.parametrize(
    ("name", "experts"), [("qwen3", True), ("gemma2", True), ("gpt_oss", True), ("gpt_oss", False)]
)
@torch.no_grad()
def test_only_a_model_that_waits_for_the_device_is_denied_graphs(name, experts):
    model = tiny.build(name)
    mixkern.patch(model, experts=experts)
    assert fit.waits(model) != experts


@needs_engine
def test_an_earlier_engines_pool_is_not_collected_during_a_step(monkeypatch):
    """On a GPU that would abort the process."""
    from transformers.generation.continuous_batching.model_runner import ModelRunner

    stock, forward, kept = tiny.build("llama"), ModelRunner._forward_process_and_sample, []
    pools = [torch.cuda.MemPool()] if stock.device.type == "cuda" else []

    def littering(*args):
        garbage = torch.nn.Identity()
        garbage.held = [garbage, pools.copy()]
        pools.clear()
        garbage = weakref.ref(garbage)
        _ = [[] for _ in range(20_000)]  # enough to start a collection
        kept.append(garbage() is not None)
        forward(*args)

    monkeypatch.setattr(ModelRunner, "_forward_process_and_sample", littering)
    check(replies(tiny.patched(stock), prompts((5, 3))), stock)
    assert kept and all(kept) and gc.isenabled()
