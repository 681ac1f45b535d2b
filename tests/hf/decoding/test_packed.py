"""Graphs serve packed models, in as few launches as plain ones."""

import pytest
import torch

from mixkern.hf import packed_linear, packed_weights
from mixkern.hf.decoding import fusing, pending
from tests.hf import tiny
from tests.hf.decoding.support import check_served
from tests.hf.packed import pair
from tests.ops.packed import packed

SHORT = dict(lengths=(5, 2), steps=3)


def launches(monkeypatch, model, stock):
    """What each call of `linear_step` takes in, while graphs serve a reply."""
    calls, linear_step = [], pending.linear_step

    def noting(x, weights, *args, **options):
        calls.append((len(weights) if type(weights) is list else 1, *sorted(options)))
        return linear_step(x, weights, *args, **options)

    with monkeypatch.context() as patcher:
        for module in fusing, pending:
            patcher.setattr(module, "linear_step", noting)
        check_served(model, stock, **SHORT)
    return calls


@pytest.mark.parametrize(
    ("name", "kind"),
    [("qwen3", "block_fp8"), ("phi3", "nvfp4-halves"), ("phi3", "nvfp4-divided")],
)
def test_packed_layers_are_fused_as_plain_ones(monkeypatch, name, kind):
    model, stock = pair(name, kind, num_hidden_layers=2)
    found = launches(monkeypatch, model, stock)
    assert found == launches(monkeypatch, tiny.patched(stock), stock)
    assert (2, "activation", "eps", "norm_weight", "offset") in found
    assert (1, "residual") in found or name == "phi3"  # which has dropout before its sums


@pytest.mark.parametrize("name", ["llama", "phi3"])  # the second's halves share a block's scale
def test_weights_that_cannot_share_a_launch(name):
    def kind(path):
        return "int4" if path.endswith(("k_proj", "gate_proj")) else "block_fp8"

    check_served(*pair(name, kind, num_hidden_layers=2), **SHORT)


@torch.no_grad()
def test_a_graph_follows_a_layer_that_is_packed_anew_or_expanded():
    model, stock = pair("llama", "fp8-rows")
    layer, twin = (x.model.layers[0].mlp.down_proj for x in (model, stock))
    check_served(model, stock, **SHORT)
    weight = packed("fp8-rows", *twin.weight.shape)
    layer.weight_codes = weight.codes
    twin.weight.copy_(packed_weights.weight(layer, "weight").dequantize())
    assert check_served(model, stock, **SHORT).captured
    packed_linear.restore(layer)
    assert check_served(model, stock, **SHORT).captured


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mamba2", "qwen3_5_text", "deepseek_v32", "deepseek_v4"])
def test_other_kinds_of_layer(name):
    check_served(*pair(name, "block_fp8", "mxfp4"), **SHORT)


@pytest.mark.parametrize(
    ("name", "lengths"),  # fewer rows than experts, and more
    [("gpt_oss", (5,)), ("gpt_oss", (5, 2, 3)), ("qwen3_moe", (5,))],
)
def test_lora_on_packed_experts(name, lengths):
    peft = pytest.importorskip("peft")
    sizes = dict(num_hidden_layers=2, num_local_experts=4, num_experts_per_tok=2)
    model, stock = pair(name, "block_fp8", "mxfp4", **sizes, moe_intermediate_size=32)
    targets = dict(target_modules="all-linear", target_parameters=["gate_up_proj", "down_proj"])
    model, stock = (
        peft.get_peft_model(x, peft.LoraConfig(r=2, init_lora_weights=False, **targets)).eval()
        for x in (model, stock)
    )
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(stock))
    check_served(model, stock, lengths, 3)
