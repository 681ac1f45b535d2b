"""What a graph cannot serve gets the same results without one."""

import copy
import functools
from types import MethodType
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3 import modeling_qwen3

import mixkern
from mixkern.hf.decoding import cache, fusing, graphs
from mixkern.hf.decoding.obstacles import watched
from mixkern.hf.decoding.step import Step
from mixkern.hf.refusals import Obstacle
from tests.hf import tiny
from tests.hf.decoding.support import assert_same, check_served, in_full, logged, pair, prompt
from tests.support import DEVICE


def check_unserved(model, stock, reason, inputs=None, **options):
    inputs = (inputs or prompt()) | dict(max_new_tokens=4) | options
    with logged() as log:
        out = in_full(model, **inputs)
    assert not log.served and reason in "".join(log.reasons)
    assert_same(out, in_full(stock, **inputs))
    return out


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(num_beams=2), ""),
        (dict(prompt_lookup_num_tokens=2), ""),
        (dict(use_cache=False), "no cache"),
        (dict(cache_implementation="static", disable_compile=True), "not a DynamicCache"),
        (dict(output_hidden_states=True), "what the layers compute"),
    ],
)
def test_other_ways_to_generate(options, reason):
    model, stock = pair("qwen3")
    check_unserved(model, stock, reason, prompt((9,)), **options)
    check_served(model, stock, steps=2)


def test_a_hook_that_comes_after_a_graph_sees_every_step():
    (model, stock), calls = pair("qwen3"), []
    check_served(model, stock, steps=2)
    with model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1)):
        check_unserved(model, stock, "has a hook")
    assert len(calls) == 4
    assert not check_served(model, stock, steps=2).captured


def test_a_wrapper_of_the_models_forward_sees_every_step():
    model, stock = pair("qwen3")
    model.forward = functools.wraps(model.forward)(mock.Mock(side_effect=model.forward))
    check_unserved(model, stock, "a forward of its own")
    assert model.forward.call_count == 4


def test_a_wrapper_from_before_patch_sees_every_step():
    model, stock = tiny.build("qwen3"), tiny.build("qwen3")
    decoder = model.model
    wrapper = mock.Mock(side_effect=decoder.forward)
    decoder.forward = functools.wraps(decoder.forward)(wrapper)
    mixkern.patch(model)
    check_unserved(model, stock, "its own forward")
    assert wrapper.call_count == 4


def test_a_layer_with_code_of_its_own():
    class Counting(torch.nn.Identity):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    model, stock = pair("qwen3")
    model.model.norm, stock.model.norm = Counting(), Counting()
    check_unserved(model, stock, "Counting runs code from outside")


@pytest.mark.parametrize("place", ["class", "module", "instance"])
def test_a_function_that_stands_in_for_one_of_transformers(place, monkeypatch):
    model, stock = pair("qwen3", hidden_act="gelu")
    owner, name = {
        "class": (modeling_qwen3.Qwen3DecoderLayer, "forward"),
        "module": (modeling_qwen3, "create_causal_mask"),
        "instance": (model.model.layers[0].mlp.act_fn, "act"),
    }[place]
    works = getattr(owner, name)
    check_served(model, stock, steps=2)
    monkeypatch.setattr(owner, name, functools.wraps(works)(lambda *x, **y: works(*x, **y)))
    check_unserved(model, stock, "runs code from outside")


def test_kernels_from_the_hub_and_transformers_own_hooks_are_no_obstacle():
    stock = tiny.build("qwen3")
    model = copy.deepcopy(stock)
    norm = model.model.layers[0].input_layernorm
    norm.forward = MethodType(lambda self, x: F.rms_norm(x, (64,), self.weight, 1e-6), norm)
    norm._kernel_repo = object()
    mixkern.patch(model)
    model.enable_input_require_grads()
    model(**prompt(), output_hidden_states=True)
    check_served(model, stock, steps=3)


def test_frequencies_that_follow_the_length():
    rope = dict(rope_type="dynamic", factor=2.0, rope_theta=100.0)
    models = pair("llama", rope_parameters=rope, max_position_embeddings=18)
    check_unserved(*models, "wait for each other")


def test_a_model_that_starts_again_under_other_frequencies():
    factors = dict(short_factor=[1.0] * 8, long_factor=[3.0] * 8)
    rope = dict(rope_type="longrope", rope_theta=100.0, **factors)
    settings = dict(original_max_position_embeddings=12, max_position_embeddings=48)
    model = pair("phi3", rope_parameters=rope, **settings)[0]
    inputs = prompt((9,)) | dict(max_new_tokens=8)
    plain = pair("phi3", dict(graphs=False), rope_parameters=rope, **settings)[0]
    assert_same(in_full(model, **inputs), in_full(plain, **inputs))


@pytest.mark.parametrize("layers", [{}, dict(layer_types=["sliding_attention"] * 3)])
def test_a_window_over_masked_tokens(layers):
    inputs = prompt((17, 17))
    inputs["attention_mask"][0, 12] = 0
    check_unserved(*pair("gemma2", **layers), "a window would have to count", inputs)


def test_dropout_in_training():
    model = pair("gpt2")[0].train()
    with logged() as log:
        model.generate(**prompt(), max_new_tokens=3)
    assert not log.served and "random numbers" in log.reasons[0]


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x[[0, 1]],
        lambda x: torch.tensor([1.0], device=x.device),
        lambda x: torch.rand_like(x),
    ],
)
def test_a_rehearsal_finds_what_a_graph_cannot_hold(read):
    x = torch.ones(3, device=DEVICE)
    with pytest.raises(Obstacle), watched(x.device):
        read(x)


@pytest.mark.usefixtures("small_steps")
@pytest.mark.parametrize(
    ("place", "name", "call"),
    [
        (cache.KeysLayer, "take_keys", 2),
        (Step, "run", 1),  # the rehearsal
        (Step, "run", 3),  # the capture
        (cache.KeysLayer, "widen", 4),
        (Step, "run", 4),  # the capture for a larger cache
    ],
)
def test_a_failure_at_any_point_loses_nothing(place, name, call, monkeypatch):
    (model, stock), works, calls = pair("falcon_h1"), getattr(place, name), []

    def fails(*args):
        calls.append(name)
        if len(calls) != call or name == "run":
            works(*args)
        if len(calls) == call:
            raise RuntimeError("no room")

    monkeypatch.setattr(place, name, fails)
    with pytest.warns(UserWarning, match="without a CUDA graph, after RuntimeError: no room"):
        tiny.check_generation(model, stock, (14, 5), 6)
    tiny.check_generation(model, stock, (14, 5), 2)


def test_a_failure_to_fuse_leaves_a_plain_graph(monkeypatch):
    monkeypatch.setattr(fusing, "project", None)
    with pytest.warns(UserWarning, match="fuses no layers"):
        check_served(*pair("granitemoehybrid"), steps=3)


@pytest.mark.gpu
def test_a_capture_that_cuda_refuses_leaves_the_process_usable(monkeypatch):
    (model, stock), works = pair("qwen3"), Step.run

    def waits(step, model):
        works(step, model)
        if torch.cuda.is_current_stream_capturing():
            step.logits.sum().item()

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="without a CUDA graph"):
        patch.setattr(Step, "run", waits)
        tiny.check_generation(model, stock)
    assert torch.rand(9, device="cuda").sum() > 0
    torch.cuda.empty_cache()
    check_served(*pair("qwen3"))


@pytest.mark.gpu
def test_graphs_outlive_each_other_and_serve_any_stream():
    (first, stock), second = pair("qwen3"), pair("qwen3")[0]
    for model in first, second:
        check_served(model, stock)
    del first, model
    torch.cuda.empty_cache()
    assert not check_served(second, stock).captured
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert check_served(second, stock).captured
        assert graphs.capturer_for(second.device).latest is not None
