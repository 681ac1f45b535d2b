"""A model is patched whole or refused, however it came by our name and however it is called."""

import copy
import functools
import types

import pytest
import torch
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

import mixkern
import mixkern.hf
from mixkern.hf.patching.classes import is_replaced
from tests.hf import rows, tiny
from tests.hf.survey import small_config
from tests.support import DEVICE


@torch.no_grad()
def check(call, stock):
    rows.check_logits(call, stock, rows.draw(0))


def from_a_patched_config(stock, _):
    model = type(stock)(tiny.patched(stock).config)
    model.load_state_dict(stock.state_dict())
    return model


def loaded_by_name(stock, folder):
    stock.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="mixkern")


def set_by_name(stock, _):
    model = copy.deepcopy(stock)
    model.set_attn_implementation("mixkern")
    return model


@pytest.mark.parametrize("make", [from_a_patched_config, loaded_by_name, set_by_name])
@pytest.mark.parametrize("name", [*tiny.KINDS, "mamba2"])
def test_every_way_to_get_our_name(name, make, tmp_path):
    stock = tiny.build(name)
    model = make(stock, tmp_path).to(DEVICE).eval()
    check(model, stock)
    tiny.check_generation(model, stock, steps=2, cache_implementation="static")
    mixkern.unpatch(model)
    tiny.check_logits(model, stock, "right")


@pytest.mark.parametrize("name", ["bert", "jamba"])
def test_other_models_cannot_take_our_name(name):
    with pytest.raises(ValueError, match=f"{name} is not among the supported"):
        AutoModel.from_config(small_config(name), attn_implementation="mixkern")


@pytest.mark.parametrize("name", ["llama", "falcon_h1", "deepseek_v32"])
def test_our_name_written_into_a_config_is_refused(name):
    model = tiny.build(name)
    model.config._attn_implementation = "mixkern"
    with pytest.raises(ValueError, match=r"Call mixkern.patch\(model\)"):
        model(tiny.batch()[0])


@pytest.mark.parametrize("name", ["llama", "mamba2", "falcon_h1"])
@torch.no_grad()
def test_calling_forward_directly(name):
    stock, (inputs, ids, mask) = tiny.build(name), tiny.packed()
    model = tiny.patched(stock)
    check(model.forward, stock)
    out = model.base_model.forward(inputs["input_ids"], position_ids=inputs["position_ids"])
    tiny.assert_close(model.lm_head(out.last_hidden_state[0]), tiny.alone(stock, ids, mask))


def test_a_mixer_that_is_called_by_itself_refuses():
    mixer = tiny.patched(tiny.build("falcon_h1")).model.layers[0].mamba
    with pytest.raises(ValueError, match="through a patched decoder"):
        mixer(torch.zeros(1, 4, 64, device=DEVICE))


def subclass(module, **members):
    module.__class__ = type("Mine", (type(module),), members)


def test_a_trivial_subclass_is_patched():
    stock = tiny.build("falcon_h1")
    model = copy.deepcopy(stock)
    for layer in model.model.layers:
        subclass(layer.mamba), subclass(layer.self_attn), subclass(layer.mamba.conv1d)
    assert len(tiny.on_mixkern(mixkern.patch(model), "attention", "ssd")) == 4
    check(model, stock)


def own_forward(self, *args, **kwargs):
    raise NotImplementedError


@pytest.mark.parametrize("how", ["subclass", "instance", "stranger"])
@pytest.mark.parametrize(
    ("name", "part"),
    [("falcon_h1", "mamba"), ("falcon_h1", "self_attn"), ("deepseek_v32", "self_attn")],
)
def test_one_layer_that_cannot_be_taken_refuses_the_model(name, part, how):
    model = tiny.build(name)
    layer, config = getattr(model.model.layers[1], part), model.config
    if how == "subclass":
        subclass(layer, forward=own_forward)
    elif how == "instance":
        layer.forward = types.MethodType(own_forward, layer)
    else:
        setattr(model.model.layers[1], part, nn.Identity())
    with pytest.raises(ValueError, match=f"model.layers.1.{part}.*use the stock layer"):
        mixkern.patch(model)
    assert model.config is config and not any(map(is_replaced, model.modules()))


@pytest.mark.parametrize("how", ["copied", "subclassed", "constructed"])
def test_a_mixer_that_is_added_later_is_refused_until_patched(how):
    stock = tiny.build("granitemoehybrid")
    model = tiny.patched(stock)
    layer, mixer = model.model.layers[2], copy.deepcopy(stock.model.layers[2].mamba)
    if how == "subclassed":
        subclass(mixer)
    elif how == "constructed":
        mixer = type(layer.mamba)(model.config, 2).to(DEVICE).eval()
        mixer.load_state_dict(layer.mamba.state_dict())
    layer.mamba = mixer
    with pytest.raises(ValueError, match="added after patch"):
        check(model, stock)
    mixkern.patch(model)
    check(model, stock)


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_wrapper_around_the_decoder_chains(patch_first):
    stock, calls = tiny.build("falcon_h1"), []
    model = tiny.patched(stock) if patch_first else copy.deepcopy(stock)
    inner = model.model.forward

    @functools.wraps(inner)
    def wrapper(*args, **kwargs):
        calls.append(1)
        return inner(*args, **kwargs)

    model.model.forward = wrapper
    mixkern.patch(model)
    check(model, stock)
    mixkern.unpatch(model)
    tiny.check_logits(model, stock, "right")
    assert model.model.forward is wrapper and len(calls) == 2


def test_layers_with_kernels_from_the_hub():
    """`kernelize` binds a forward to every layer that it knows, its class's own if it has none."""
    stock = tiny.build("gpt_oss")
    model = copy.deepcopy(stock)
    for module in model.modules():
        module.forward = types.MethodType(type(module).forward, module)
    norm = model.model.norm
    norm.forward = functools.partial(type(norm).forward, norm)
    mixkern.patch(model)
    check(model, stock)
    mlp = model.model.layers[0].mlp
    mlp.kernel_layer_name, mlp.forward = "MegaBlocksMoeMLP", types.MethodType(own_forward, mlp)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp runs a kernel from the hub"):
        mixkern.patch(model)


@pytest.mark.compiles
def test_a_compiled_pass_refuses_a_mixer_that_was_added_later():
    stock = tiny.build("falcon_h1", num_hidden_layers=1)
    model = tiny.patched(stock)
    model.model.layers[0].mamba = stock.model.layers[0].mamba
    with pytest.raises(Exception, match="added after patch"):
        check(torch.compile(model, fullgraph=True, backend="eager"), stock)


def test_a_patched_decoders_class_builds_a_new_one():
    stock = tiny.build("falcon_h1")
    model = tiny.patched(stock)
    assert type(type(model.model)(stock.config)) is type(stock.model)
    model.model = type(model.model)(model.config).to(DEVICE).eval()
    model.load_state_dict(stock.state_dict())
    check(model, stock)
