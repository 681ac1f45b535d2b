"""Projections that share an autograd node, and heads that are never transposed."""

import collections
from functools import partial

import pytest
import torch

from mixkern._core.accuracy import relative_error
from mixkern._core.checks import Arguments
from mixkern.hf.adapters import mlp, norm, residual, rotation, self_attention
from mixkern.hf.adapters.projections import operands_of, project
from tests.hf import tiny
from tests.hf.adapters.test_layers import build, doubling, doubling_gradients, qwen3, wrapping
from tests.support import DEVICE, assert_accurate, randn, replaying


def nodes(model, **options):
    ids = tiny.batch(lengths=(5,))[0]
    seen, waiting = set(), [model(ids, **{"use_cache": False} | options).logits.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return collections.Counter(node.name() for node in seen)


def gradients(model, ids):
    loss = model(ids, labels=ids, use_cache=False).loss
    return torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad])


def check(model, stock):
    ids = tiny.batch(lengths=(7, 7))[0]
    for got, expected in zip(gradients(model, ids), gradients(stock, ids), strict=True):
        assert relative_error(got, expected) < 1e-4


@pytest.mark.parametrize("name", ["qwen3", "llama", "qwen2", "gemma3_text", "gemma2", "cohere"])
def test_a_layer_has_two_nodes_of_projections_and_no_transpose(name):
    stock = build(name).train()
    model = tiny.patched(stock)
    found = nodes(model)
    assert found["_productsBackward"] == 2 * stock.config.num_hidden_layers
    assert found["TransposeBackward0"] == 0
    check(model, stock)


def test_heads_that_go_elsewhere_stay_tensors():
    assert nodes(tiny.patched(qwen3().train()), use_cache=True)["TransposeBackward0"]
    clipping = build("olmo").train()
    model = tiny.patched(clipping)
    model.config.clip_qkv = clipping.config.clip_qkv = 0.01
    assert nodes(model)["TransposeBackward0"]
    check(model, clipping)


@pytest.mark.parametrize("change", [doubling, doubling_gradients, wrapping])
@pytest.mark.parametrize(
    "path", ["self_attn.v_proj", "self_attn.q_norm", "self_attn.o_proj", "mlp.up_proj"]
)
def test_a_later_change_takes_effect(change, path):
    stock = qwen3().train()
    model = tiny.patched(stock)
    for one in model, stock:
        change(one.model.layers[0].get_submodule(path))
    check(model, stock)


def test_a_later_setting_takes_effect():
    stock = qwen3().train()
    model = tiny.patched(stock)
    for one in model, stock:
        one.model.layers[0].self_attn.scaling = 2.0
    check(model, stock)


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("mode", ["plain", "autocast", "checkpointing"])
def test_replayed_steps_on_the_kernels(mode, monkeypatch):
    pytest.importorskip("triton")
    for module in self_attention, mlp, norm, residual, rotation:
        for key in vars(module).keys() & {"attention", "glu", "rms_norm", "rotary"}:
            monkeypatch.setattr(module, key, partial(getattr(module, key), backend="triton"))
    model = tiny.patched(qwen3().train())
    if mode == "checkpointing":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    batches = [torch.randint(tiny.VOCAB, (2, 7), device=DEVICE) for _ in range(7)]
    with torch.autocast(DEVICE, torch.bfloat16, enabled=mode == "autocast"):
        expected = gradients(model, batches[-1])
        with replaying():
            for ids in batches[:-1]:
                gradients(model, ids)
            monkeypatch.setattr(Arguments, "__init__", None)  # so no call checks its arguments
            got = gradients(model, batches[-1])
    for ours, theirs in zip(got, expected, strict=True):
        assert relative_error(ours, theirs) < 1e-6


@pytest.mark.compiles  # poisoning a buffer is a torch call that no program repeats
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("frozen", [(), (0,), (0, 1)])
def test_against_float64(frozen, autocast):
    layers = [torch.nn.Linear(16, n, bias=n == 8, device=DEVICE) for n in (8, 12)]
    for i in frozen:
        layers[i].weight.requires_grad_(False)
    learning = [x for layer in layers for x in layer.parameters() if x.requires_grad]
    dtype = torch.bfloat16 if autocast else torch.float32
    with replaying():
        for _ in range(7):
            x, seeds = randn(3, 2, 16).transpose(0, 1).requires_grad_(), randn(2, 3, 5, 4)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                out = torch.cat(project(x, operands_of(x, layers), 4), 2)
            with torch.autocast(DEVICE, torch.float16):  # it must not reach the backward pass
                got = torch.autograd.grad(out, [x, *learning], seeds.to(dtype))
            exact = torch.cat([x.double() @ layer.weight.double().T for layer in layers], 2)
            exact = (exact + torch.nn.functional.pad(layers[0].bias, (0, 12))).view(out.shape)
            assert out.dtype == dtype
            assert_accurate(out, exact, dtype)
            expected = torch.autograd.grad(exact, [x, *learning], seeds.double())
            for ours, theirs in zip(got, expected, strict=True):
                assert_accurate(ours, theirs, dtype, gradient=True)
