"""Hyper-connections: which are taken, and that they stay right whatever follows `patch`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import mixkern
from mixkern._core.accuracy import relative_error
from tests.hf import tiny
from tests.hf.adapters.test_layers import calls
from tests.support import DEVICE, assert_accurate, randn

v4 = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
BOTH = {"hyper_collapse": 2, "hyper_mix": 2}


def build(**settings):
    one = dict(num_hidden_layers=1, layer_types=["sliding_attention"], mlp_layer_types=["moe"])
    return tiny.build("deepseek_v4", **one | dict(hc_mult=4, hc_sinkhorn_iters=20) | settings)


def fused(model):
    return {name: count for name, count in calls(model).items() if name in BOTH}


def test_both_halves_are_fused_in_training_and_inference():
    stock = build()
    model = copy.deepcopy(stock)
    names = [f"model.layers.0{part}" for part in ("", ".attn_hc", ".ffn_hc")]
    assert tiny.on_mixkern(mixkern.patch(model), "hyper_") == names
    assert fused(model) == fused(model.train()) == fused(pickle.loads(pickle.dumps(model))) == BOTH
    tiny.check_gradients(model, stock, "packed")
    assert "hyper_" not in str(mixkern.patch(model, hyper_connections=False))
    assert not fused(model)
    mixkern.patch(model, norms=False)
    assert fused(model) == BOTH
    mixkern.unpatch(model)
    assert not fused(model)


def test_the_report_names_too_many_streams():
    assert "its number of streams is 5, and they take up to 4" in str(
        mixkern.patch(build(hc_mult=5))
    )


def hook(path, change):
    return lambda layer: layer.get_submodule(path).register_forward_hook(lambda _, __, x: change(x))


CHANGES = {
    "a hook": hook("attn_hc", lambda x: (2 * x[0], x[1].mT, x[2])),
    "a hook that broadcasts": hook("ffn_hc", lambda x: (x[0][..., :1], x[1], x[2])),
    "a hook on the norm": hook("attn_hc.input_norm", lambda x: 2 * x),
    "another norm": lambda layer: setattr(layer.ffn_hc, "input_norm", nn.Tanh()),
    "the norm's eps": lambda layer: setattr(layer.ffn_hc.input_norm, "variance_epsilon", 0.5),
    "other settings": lambda layer: vars(layer.ffn_hc).update(hc_eps=0.1, hc_sinkhorn_iters=2),
    "no iterations": lambda layer: setattr(layer.ffn_hc, "hc_sinkhorn_iters", 0),
    "a parametrization": lambda layer: nn.utils.parametrize.register_parametrization(
        layer.attn_hc, "fn", nn.Tanh()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_patch_takes_effect(change):
    stock = build().train()
    model = tiny.patched(stock)
    for one in model, stock:
        CHANGES[change](one.model.layers[0])
    tiny.check_gradients(model, stock, "right")


def test_a_connection_that_computes_something_else_is_left(monkeypatch):
    forward = v4.DeepseekV4HyperConnection.forward

    def transposing(self, streams):
        post, comb, collapsed = forward(self, streams)
        return post, comb.mT, collapsed

    monkeypatch.setattr(v4.DeepseekV4HyperConnection, "forward", transposing)
    stock = build()
    model = copy.deepcopy(stock)
    assert "2 x DeepseekV4HyperConnection left stock" in str(mixkern.patch(model))
    assert fused(model) == {"hyper_mix": 2}
    tiny.check_logits(model, stock, "left")


def test_a_layer_that_mixes_otherwise_is_left(monkeypatch):
    def untransposed(self, streams, **_):
        post, comb, branch = self.attn_hc(streams)
        post, comb = post.to(streams.dtype), comb.to(streams.dtype)
        return post.unsqueeze(-1) * branch.unsqueeze(-2) + torch.matmul(comb, streams)

    monkeypatch.setattr(v4.DeepseekV4DecoderLayer, "forward", untransposed)
    stock = build()
    model = copy.deepcopy(stock)
    assert "DeepseekV4DecoderLayer left stock: it does not mix" in str(mixkern.patch(model))
    tiny.check_logits(model, stock, "left")


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_stocks_dtypes(weights):
    exact, ids = build(), tiny.batch(lengths=(33,))[0]
    stock, dtypes, errors = copy.deepcopy(exact).to(weights), [], []
    model = tiny.patched(stock)
    for one in model, stock:
        one.model.layers[0].register_forward_hook(lambda _, __, out: dtypes.append(out.dtype))
        with torch.autocast(DEVICE, torch.bfloat16):
            out = one(ids).logits[0]
        # The median token's, since a few choose other experts.
        errors.append(torch.tensor([*map(relative_error, out, exact(ids).logits[0])]).median())
    assert dtypes == [weights, weights] and errors[0] <= 2 * errors[1]
    with torch.autocast(DEVICE, torch.bfloat16):
        assert fused(model) == BOTH


@pytest.mark.slow
def test_the_real_width_against_transformers():
    config = tiny.config("deepseek_v4", hidden_size=4096, hc_mult=4, hc_sinkhorn_iters=20)
    stock = v4.DeepseekV4HyperConnection(config).to(DEVICE)
    for weight, size in (stock.fn, 0.01), (stock.base, 1.0), (stock.scale, 1.0):
        weight.data = size * randn(*weight.shape)
    streams = randn(2, 150, 4, 4096, dtype=torch.bfloat16).requires_grad_()
    leaves = streams, stock.fn, stock.base, stock.scale
    got = mixkern.hyper_collapse(*leaves, eps=config.hc_eps, norm_eps=config.rms_norm_eps)
    expected = stock(streams)
    seeds = [torch.randn_like(x) for x in got]
    for out, want in zip(got, expected, strict=True):
        assert out.dtype == want.dtype
        assert_accurate(out, want, want.dtype)
    for grad, want in zip(
        *(torch.autograd.grad(x, leaves, seeds) for x in (got, expected)), strict=True
    ):
        assert_accurate(grad, want, want.dtype, gradient=True)
