"""Graphs are never stale, are few, and take the memory that their tokens need."""

import copy
import gc
import pickle
import weakref
from types import MethodType

import pytest
import torch

import mixkern
from mixkern._core.accuracy import relative_error
from mixkern.hf.decoding import engine, passes
from tests.hf import tiny
from tests.hf.decoding.support import check_served, in_full, logged, pair, prompt, served
from tests.support import DEVICE


def idle_steps(model):
    return [*engine._engines[model].idle.values()]


def check(model, stock):
    """Returns how many graphs it took."""
    return len(check_served(model, stock, (6, 3), 3).captured)


def train(model):
    torch.manual_seed(3)
    ids = tiny.batch()[0][:1]
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def replace_weights(model):
    state = {name: 1.1 * x for name, x in model.state_dict().items()}
    model.load_state_dict(state, assign=True)


CHANGES = {
    "an optimizer's step": (train, 0),
    "new weights": (replace_weights, 1),
    "a cast and back": (lambda model: model.bfloat16().float(), 1),
    "a setting": (lambda model: setattr(model.model.layers[1].self_attn, "scaling", 0.9), 1),
    "the config": (lambda model: setattr(model.config, "num_hidden_layers", 2), 1),
    "a layer": (lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()), 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_graph_follows_the_model(change):
    (model, stock), (apply, captures) = pair("qwen3"), CHANGES[change]
    assert (check(model, stock), check(model, stock)) == (1, 0)
    apply(model), apply(stock)
    assert check(model, stock) == captures


@pytest.mark.parametrize("name", ["granitemoehybrid", "qwen3_5_text"])
def test_decays_follow_their_weights(name):
    model, stock = pair(name)
    check(model, stock)
    for part in model, stock:
        for key, weight in part.named_parameters():
            weight.data.add_(key.endswith("A_log"))
    assert check(model, stock) == 0


def test_autocast_keeps_no_copy_of_the_weights():
    model, stock = pair("qwen3")
    for _ in range(2):
        with torch.autocast(DEVICE, torch.bfloat16), torch.no_grad():
            out = served(in_full, model, **prompt((6,)), max_new_tokens=4)
            theirs = stock(out.sequences[:, :-1]).logits[0, -4:]
        expected = stock(out.sequences[:, :-1]).logits[0, -4:]
        bound = 2 * relative_error(theirs, expected)
        assert relative_error(torch.cat(out.logits), expected) <= bound
        train(model), train(stock)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_in_training_that_accelerate_has_wrapped(dtype):
    operations = pytest.importorskip("accelerate.utils.operations")
    model, stock = pair("qwen3")
    casting = torch.autocast(DEVICE, torch.bfloat16)(type(model).forward)
    model.forward = MethodType(operations.convert_outputs_to_fp32(casting), model.to(dtype).train())
    out = served(in_full, model, **prompt((6,)), max_new_tokens=4)
    assert idle_steps(model)[0].cache.layers[0].pools[0].dtype == torch.bfloat16
    expected = stock(out.sequences[:, :-1]).logits[0, -4:]
    theirs = stock.bfloat16()(out.sequences[:, :-1]).logits[0, -4:]
    assert relative_error(torch.cat(out.logits), expected) <= 2 * relative_error(theirs, expected)


def test_adapters_that_are_switched_disabled_and_merged():
    peft, models = pytest.importorskip("peft"), []
    for model in pair("qwen3"):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        models.append(peft.get_peft_model(model, config))
        models[-1].add_adapter("other", copy.deepcopy(config))
        models[-1].eval()
    check(*models)
    with models[0].disable_adapter(), models[1].disable_adapter():
        check(*models)
    for change in (lambda x: x.set_adapter("other")), (lambda x: x.merge_adapter()):
        for model in models:
            change(model)
        check(*models)
    check(*(model.merge_and_unload() for model in models))


def test_copies_have_their_own_graphs_and_unpatch_leaves_none():
    model, stock = pair("qwen3")
    check(model, stock)
    assert check(pickle.loads(pickle.dumps(model)), stock) == 1
    step = weakref.ref(idle_steps(model)[0])
    mixkern.unpatch(model)
    with logged() as log:
        tiny.check_generation(model, stock)
    assert step() is None and not log.served


@pytest.mark.parametrize("leaves", ["memory", "device"])
def test_graphs_go_with_the_model(leaves):
    model = pair("granitemoehybrid")[0]
    gc.disable()
    try:
        served(model.generate, **prompt(), max_new_tokens=3)
        step = weakref.ref(idle_steps(model)[0])
        if leaves == "memory":
            del model
        else:
            model.to("meta" if DEVICE == "cpu" else "cpu")
        assert step() is None
    finally:
        gc.enable()


def test_graphs_are_few_and_serve_other_lengths():
    model = pair("qwen3", num_hidden_layers=1)[0]
    with logged() as log:
        for length, steps in (5, 2), (30, 4), (9, 3):
            model.generate(**prompt((length,)), max_new_tokens=steps)
        assert len(log.captured) == 1
        for rows in range(2, engine.MAX_IDLE + 3):
            model.generate(**prompt((3,) * rows), max_new_tokens=2)
    assert len(idle_steps(model)) == engine.MAX_IDLE


@pytest.mark.usefixtures("small_steps")
def test_one_graph_of_deepseek_v4_serves_nearby_lengths():
    model, stock = pair("deepseek_v4")
    captured = [check_served(model, stock, (n,), 3).captured for n in (150, 171, 150, 20)]
    # A short prompt takes no larger graph, whose rounding would depend on the calls before it.
    assert captured == [[176], [], [], [32]]


@pytest.mark.parametrize("length", [16384, 32768, 65536, 131072])
def test_coarse_capacities_span_round_lengths_and_add_little(length):
    near = {passes.coarse_capacity(length + x, 1024) for x in (-1000, 0, 1000)}
    assert len(near) == 1
    for wanted in range(length, 2 * length, 500):
        assert wanted <= passes.coarse_capacity(wanted, 1024) <= wanted * 9 / 8 + 1024


def test_a_large_cache_is_not_kept(monkeypatch):
    model, stock = pair("qwen3")
    monkeypatch.setattr(passes.graphs.capturer_for(model.device), "idle_bytes", 1000)
    assert (check(model, stock), check(model, stock)) == (1, 1)
    assert not idle_steps(model)


@pytest.mark.usefixtures("small_steps")
def test_memory_follows_the_tokens_made_and_a_window_keeps_its_window():
    model = pair("gemma2")[0]
    stop = [lambda ids, *_, **__: ids.new_full((1,), ids.shape[1]) > 35]
    served(model.generate, **prompt((30,)), max_new_tokens=10**6, stopping_criteria=stop)
    (step,) = idle_steps(model)
    assert [layer.pools[0].shape[1] for layer in step.cache.layers] == [16, 48, 16]


@pytest.mark.usefixtures("small_steps")
@pytest.mark.parametrize("gain", [1e-4, 1e4])
@torch.no_grad()
def test_an_fp8_cache_takes_values_of_any_size(gain):
    model, stock = pair("gemma2", dict(fp8_cache=True))
    for layer in *model.model.layers, *stock.model.layers:
        layer.self_attn.v_proj.weight.mul_(gain)
        layer.self_attn.o_proj.weight.div_(gain)
    out = served(in_full, model, **prompt((14, 14)), max_new_tokens=6)
    assert idle_steps(model)[0].cache.layers[0].pools[0].dtype == torch.float8_e4m3fn
    expected = stock(out.sequences[:, :-1], use_cache=True)
    # FP8 rounds to 1 part in 16 at worst.
    assert 1e-3 < relative_error(torch.stack(out.logits, 1), expected.logits[:, -6:]) < 1 / 16
    values = [x[tiny.CACHE].layers[0].values for x in (out, expected)]
    assert relative_error(*values) < 1 / 16


def test_an_fp8_cache_is_refused_where_it_would_have_no_effect():
    for name, options in ("deepseek_v32", {}), ("qwen3", dict(graphs=False)):
        with pytest.raises(ValueError, match="fp8_cache=True needs"):
            pair(name, options | dict(fp8_cache=True))
